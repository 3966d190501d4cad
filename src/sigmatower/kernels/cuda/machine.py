"""Compile generated source with Triton, for the current GPU or for a named one."""

import hashlib
import linecache
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sigmatower.kernels.cuda.elementwise import WARPS, Source

# The programs say where a product is fused, and tails reach into the subnormal numbers.
_OPTIONS = {"num_warps": WARPS, "enable_fp_fusion": False, "enable_reflect_ftz": False}


def define(source: Source) -> Callable[..., None]:
    """The source as a Python function."""
    lines = [f"def sigmatower({', '.join(source.signature)}):\n"]
    lines += [f"    {line}\n" for line in source.body]
    text = "".join(lines)
    # Triton reads a function's text through `inspect`, which looks in this cache.
    name = f"sigmatower-{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
    linecache.cache[name] = len(text), None, lines, name
    namespace: dict[str, Any] = {"__name__": __name__, "tl": tl}
    exec(compile(text, name, "exec"), namespace)
    return namespace["sigmatower"]  # type: ignore[no-any-return]


def build(source: Source, capability: int | None = None) -> Any:
    """The kernel, to call as `kernel[grid](*arguments)`. It stays on the device of its first call.

    `triton.jit` would inspect the arguments at every call, and compile again for a new size.
    """
    function = define(source)
    tree = ASTSource(triton.JITFunction(function), source.signature)
    linecache.cache.pop(function.__code__.co_filename, None)  # Triton has its own copy by now
    target = None if capability is None else GPUTarget("cuda", capability, 32)
    return triton.compile(tree, target, _OPTIONS)
