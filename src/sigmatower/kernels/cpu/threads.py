"""Run the parts of a kernel on several threads.

Threads claim parts from a shared counter, so the caller starts at once and a late helper only
finds less to do. What a part computes never depends on the thread that runs it.

Every part starts and ends within one native call of the caller's. No exception or Ctrl-C can come
in between, so whatever the caller holds outlives the work on it.
"""

import ctypes
import functools
import os
import struct
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from sigmatower.kernels.cpu.ir import Function
from sigmatower.kernels.cpu.machine import Kernel

# A job is these words, then the kernel's own arguments.
_HEADER = struct.Struct("5q")
_KERNEL, _PARTS, _OPEN, _CLAIMED, _FINISHED, _ARGUMENTS = range(6)
# About 100 µs: as long as it takes to go to sleep and be woken.
_SPINS = 300_000

if sys.platform == "win32":
    _give_way = ctypes.windll.kernel32.SwitchToThread
else:
    _give_way = ctypes.CDLL(None).sched_yield

_openmp: "ctypes._NamedFuncPointer | None" = None
_forked = False
_jobs: SimpleQueue[tuple[Kernel, Any]] = SimpleQueue()
_helpers: list[threading.Thread] = []


def share_openmp(library: str) -> None:
    """Use the OpenMP pool of this library, if it has one, instead of competing with its threads."""
    global _openmp
    launch = getattr(ctypes.CDLL(library), "GOMP_parallel", None)
    if launch is not None and not _forked:
        launch.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
        launch.restype = None
        _openmp = launch


def _after_fork() -> None:
    """Threads do not survive a fork, and OpenMP would wait for them for ever."""
    global _openmp, _forked, _jobs, _helpers
    _openmp, _forked, _jobs, _helpers = None, True, SimpleQueue(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def count() -> int:
    """torch's thread count once torch is imported; before, OMP_NUM_THREADS or every usable core."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    if not (setting := os.environ.get("OMP_NUM_THREADS", "").strip()):
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
        return usable or os.cpu_count() or 1
    first = setting.partition(",")[0].strip()
    if not (first.isdecimal() and int(first)):
        raise ValueError(f"OMP_NUM_THREADS must be a whole number of 1 or more, got {setting!r}")
    return int(first)


def parts_per_thread() -> int:
    """OpenMP's threads are awake. The plain pool's start late, so they get smaller pieces."""
    return 1 if _openmp else 8


def _read(f: Function, index: int) -> str:
    return f(f"load atomic i64, ptr {f.offset('%arguments', index, 'i64')} acquire, align 8")


def _increase(f: Function, index: int) -> str:
    return f(f"atomicrmw add ptr {f.offset('%arguments', index, 'i64')}, i64 1 acq_rel")


def _spin(f: Function, index: int, target: str | int) -> None:
    """Wait a short while for a word of the job to reach the target."""
    spun = f.variable("i64", 0)
    with f.below(spun, _SPINS) as turn:
        waiting = f.less(_read(f, index), target)
        spun.set(f(f"select i1 {waiting}, i64 {f.add(turn, 1)}, i64 {_SPINS}"))


def _claim(f: Function) -> None:
    """Run parts until none is left."""
    mine = f.variable("i64", _increase(f, _CLAIMED))
    with f.below(mine, f.word(_PARTS)) as part:
        arguments = f.offset("%arguments", _ARGUMENTS, "i64")
        f.do(f"call void {f.word(_KERNEL, 'ptr')}(ptr {arguments}, i64 {part})")
        _increase(f, _FINISHED)
        mine.set(_increase(f, _CLAIMED))


@functools.cache
def _helper() -> Kernel:
    """It leaves alone a job that is not open, since its caller may have been interrupted."""
    f = Function()
    _spin(f, _OPEN, 1)
    with f.when(f.less(0, _read(f, _OPEN))):
        _claim(f)
    return Kernel(f)


@functools.cache
def _leader() -> Kernel:
    """Opens the job, and stays until it is finished. Its second argument is `_give_way`."""
    f = Function()
    parts = f.word(_PARTS)
    _increase(f, _OPEN)
    _claim(f)
    _spin(f, _FINISHED, parts)
    finished = f.variable("i64", _read(f, _FINISHED))
    with f.below(finished, parts):
        f(f"call i32 {f('inttoptr i64 %part to ptr')}()")
        finished.set(_read(f, _FINISHED))
    return Kernel(f)


def _help(jobs: SimpleQueue[tuple[Kernel, Any]]) -> None:
    while True:
        helper, job = jobs.get()
        helper.call(job, 0)


def run(kernel: Kernel, arguments: bytes, parts: int, threads: int) -> None:
    """Call `kernel(arguments, part)` for every part, and return when all have finished.

    The caller holds whatever the arguments point to, other kernels included.
    """
    if parts == 1:
        kernel.call(arguments, 0)
        return
    words = _HEADER.pack(kernel.address, parts, bool(_openmp), 0, 0) + arguments
    job, helper = ctypes.create_string_buffer(words), _helper()
    if _openmp:
        # 0 is the whole team, as torch asks. Any other size makes OpenMP end and start threads.
        _openmp(helper.address, job, 0, 0)
        return
    leader, wanted = _leader(), min(threads, parts) - 1
    with suppress(RuntimeError):  # no thread can start while the interpreter shuts down
        while len(_helpers) < wanted:
            thread = threading.Thread(target=_help, args=[_jobs], name="sigmatower", daemon=True)
            thread.start()
            _helpers.append(thread)
    for _ in _helpers[:wanted]:
        _jobs.put((helper, job))
    leader.call(job, ctypes.c_void_p.from_buffer(_give_way).value)
