"""The processor to generate code for, and compiling IR for it."""

import ctypes
import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from sigmatower.kernels.cpu.ir import Function

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# A fork waits for any call into LLVM to return, or the child would inherit its lock held.
if hasattr(os, "register_at_fork"):
    _lock = llvm.ffi.lib._lock._lock
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

_ARCHITECTURE, _, _SYSTEM = llvm.get_process_triple().partition("-")


class Target(NamedTuple):
    architecture: str
    cpu: str
    #: LLVM's list, as in "+avx,-fma".
    features: str
    vector_bytes: int
    registers: int
    #: Whether it has an instruction for a fused multiply-add, and one to convert float16.
    fma: bool
    float16: bool

    def lanes(self, double: bool) -> int:
        return self.vector_bytes // (8 if double else 4)


def _target(architecture: str, cpu: str, features: str) -> Target:
    if not architecture.startswith("x86"):
        return Target(architecture, cpu, features, 16, 32, fma=True, float16=True)
    has = features.split(",")
    vectors = (64, 32) if "+avx512dq" in has else (32, 16) if "+avx" in has else (16, 16)
    return Target(architecture, cpu, features, *vectors, "+fma" in has, "+f16c" in has)


TARGETS = {
    "avx512": _target("x86_64", "skylake-avx512", "+avx512dq,+avx512bw,+avx512vl,+fma,+f16c"),
    "avx2": _target("x86_64", "haswell", "+avx,+avx2,+bmi2,+fma,+f16c"),
    "sse4": _target("x86_64", "nehalem", "+sse4.2"),
    "neon": _target(_ARCHITECTURE if _ARCHITECTURE == "arm64" else "aarch64", "generic", ""),
}


def _host() -> Target:
    """This processor, or with SIGMATOWER_TARGET a narrower one that it can run."""
    features = llvm.get_host_cpu_features().flatten()
    if not (wanted := os.environ.get("SIGMATOWER_TARGET")):
        return _target(_ARCHITECTURE, llvm.get_host_cpu_name(), features)
    usable = {
        name: target
        for name, target in TARGETS.items()
        if target.architecture == _ARCHITECTURE
        and all(feature in features for feature in target.features.split(","))
    }
    if (name := wanted.strip().lower()) not in usable:
        raise ValueError(
            f"SIGMATOWER_TARGET is {wanted!r}, but this processor runs only: {', '.join(usable)}"
        )
    return usable[name]


HOST = _host()

# LLVM fills in either all of a kernel's outside addresses or none, and reports nothing. So every
# kernel holds one more, which shows what happened.
llvm.add_symbol("sigmatower_linked", 1)
_LINKED = "declare void @sigmatower_linked()\n@linked = global ptr @sigmatower_linked\n"


def _new_machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(f"{target.architecture}-{_SYSTEM}").create_target_machine(
        target.cpu, target.features, jit=True
    )


# A machine that has compiled anything holds most of a megabyte, so all kernels share one.
_machine = functools.cache(_new_machine)


def _compile(function: Function, target: Target, as_text: bool = False) -> bytes | str:
    # A context keeps every constant that it has seen, so each kernel has its own.
    machine, context = _machine(target), llvm.create_context()
    context._owned = True  # after an interrupt it is left alone: it must outlive its module
    with llvm.parse_assembly(_LINKED + str(function), context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        # The IR is vectorised and shares its terms already: the rest of -O2 only costs time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        if as_text:
            module.verify()
        code: bytes | str = (machine.emit_assembly if as_text else machine.emit_object)(module)
    context._owned = False
    return code


def assembly(function: Function, target: Target) -> str:
    return str(_compile(function, target, as_text=True))


class Kernel:
    """Machine code for the host, freed with this object. `call(arguments, part)` drops the GIL."""

    def __init__(self, function: Function) -> None:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine(HOST))
        engine.add_object_file(llvm.ObjectFileRef.from_data(_compile(function, HOST)))
        engine.finalize_object()
        if not ctypes.c_size_t.from_address(engine.get_global_value_address("linked")).value:
            raise RuntimeError(
                f"a kernel for the processor {HOST.cpu!r} needs a function of the C library that "
                "this process does not have"
            )
        self.address: int = engine.get_function_address("kernel")
        self.call = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(self.address)
        self.call.held = engine, function.tables  # type: ignore[attr-defined]
        self.scratch = function.scratch
