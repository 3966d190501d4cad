"""Run a compiled pass from inside an XLA executable, on XLA's threads and with no Python.

XLA never forgets a handler, so there is only one, and a call names its pass by a digest. No address
enters an executable: one from the compilation cache works, and one whose pass is gone is an error.
"""

import ctypes
import functools
import hashlib
import struct
import threading
import time
import weakref
from collections.abc import Sequence

import jax
import numpy as np

from sigmatower.backends.jax.primitives import Arrays
from sigmatower.kernels.cpu.calls import Table
from sigmatower.kernels.cpu.ir import Function, Integer
from sigmatower.kernels.cpu.machine import Kernel
from sigmatower.kernels.cpu.memory import address_of

_TARGET = "sigmatower_pass"

# The places of 64-bit words in the structures of xla/ffi/api/c_api.h, version 0.3.
_VERSION = 3 << 32
_EXTENSION, _API, _CONTEXT, _ATTRIBUTES, _FUTURE = 1, 2, 3, 20, 21  # XLA_FFI_CallFrame
_OPERAND_COUNT, _OPERANDS, _RESULT_COUNT, _RESULTS = 7, 9, 12, 14
_CREATE_ERROR, _DESTROY_ERROR, _SCHEDULE, _CREATE_FUTURE, _FINISH = 6, 8, 17, 19, 20  # XLA_FFI_Api
_BUFFER_DATA, _ARRAY_DATA, _METADATA = 3, 2, 3
_NOT_FOUND = 5

# A job is these words, then the arguments of the pass.
_JOB_API, _JOB_FUTURE, _JOB_CALLS, _CLAIMED, _FINISHED, _ENTRY, _PARTS, _ARGUMENTS = range(8)

#: For each pass: its digest, the address of its job's length and words, and its calls in progress.
_PASSES = np.zeros((1 << 16, 3), np.int64)
_DIGEST, _WORDS, _CALLS = range(3)
_HELD: dict[int, object] = {}
_CLAIMING = threading.Lock()
_GONE = np.frombuffer(b"this executable calls a sigmatower kernel of another process\0", np.uint8)


class Pass:
    """A table on this many rows and threads. It can be called for as long as it is held.

    `order` has, for each of the table's arguments, its place among the operands and then results.
    """

    def __init__(
        self, name: str, table: Table, rows: int, threads: int, order: Sequence[int]
    ) -> None:
        parts, size = table.shares(rows, threads)
        # The word -1 - i stands for the address of buffer i. The last two are memory and the job.
        words = table.arguments(rows, parts, -1 - len(order), size, *(-1 - i for i in order))
        job = struct.pack("7q", 0, 0, 0, 0, 0, table.entry.address, parts) + words
        record = np.frombuffer(struct.pack("q", len(job) // 8) + job, np.int64)
        self._sizes = parts * size, len(job)
        text = hashlib.sha256(f"{name}, {rows}, {parts}, {size}".encode())
        digest = int.from_bytes(text.digest()[:7]) + 1
        with _CLAIMING:
            _register()
            places = (i % len(_PASSES) for i in range(digest, digest + len(_PASSES)))
            place = next(i for i in places if i not in _HELD)
            _HELD[place] = record, table
        _PASSES[place, _WORDS], _PASSES[place, _DIGEST] = address_of(record), digest
        weakref.finalize(self, _release, place).atexit = False
        self._name = np.array([place, digest])

    def __call__(self, operands: Arrays, results: Sequence[jax.ShapeDtypeStruct]) -> Arrays:
        memory = [jax.ShapeDtypeStruct((size,), np.uint8) for size in self._sizes]
        return jax.ffi.ffi_call(_TARGET, [*results, *memory])(*operands, name=self._name)[:-2]


def _release(place: int) -> None:
    """XLA runs ahead of Python, so a call may outlive the executable that held its pass."""
    _PASSES[place, _DIGEST] = 0
    time.sleep(0)  # so that a call either sees this, or is seen below
    while _PASSES[place, _CALLS]:
        time.sleep(1e-3)
    del _HELD[place]


def _count(f: Function, word: str, step: int) -> str:
    return f(f"atomicrmw add ptr {word}, i64 {step} seq_cst")


def _ask(f: Function, api: str, function: int, *fields: Integer) -> tuple[str, str]:
    """Call a function of XLA's on a structure of these fields: (its error, the structure)."""
    structure = f(f"alloca i64, i64 {len(fields) + 2}")
    for i, field in enumerate([8 * (len(fields) + 2), 0, *fields]):
        _store(f, structure, i, field)
    return f(f"call i64 {f.word(function, 'ptr', api)}(ptr {structure})"), structure


def _store(f: Function, base: str, index: Integer, word: Integer) -> None:
    f.do(f"store i64 {word}, ptr {f.offset(base, index, 'i64')}")


def _pointer(f: Function, address: Integer) -> str:
    return f(f"inttoptr i64 {address} to ptr")


def _task() -> Function:
    """Run the next part of a job. The last to finish tells XLA, if XLA is waiting."""
    f = Function()

    def count(index: int) -> str:
        return _count(f, f.offset("%arguments", index, "i64"), 1)

    # XLA may free the job as soon as every part has been counted.
    api, future, parts = f.word(_JOB_API, "ptr"), f.word(_JOB_FUTURE), f.word(_PARTS)
    calls, arguments = f.word(_JOB_CALLS, "ptr"), f.offset("%arguments", _ARGUMENTS, "i64")
    f.do(f"call void {f.word(_ENTRY, 'ptr')}(ptr {arguments}, i64 {count(_CLAIMED)})")
    with f.when(f.less(f.sub(parts, 2), count(_FINISHED))):
        _count(f, calls, -1)
        with f.when(f.less(1, parts)):
            _ask(f, api, _FINISH, future)
    return f


class _Handler(Function):
    """It takes a call frame, and returns an error or null."""

    def __str__(self) -> str:
        return (
            super().__str__().replace("define void", "define i64").replace("ret void", "ret i64 0")
        )

    def leave(self, error: Integer = 0) -> None:
        self.do(f"ret i64 {error}\n{self._label()}:")


def _handler(task: Kernel) -> Function:
    f = _Handler()
    with f.when(f(f"icmp ne i64 {f.word(_EXTENSION)}, 0")):
        extension = f.word(_EXTENSION, "ptr")
        with f.when(f(f"icmp eq i32 {f.word(1, 'i32', extension)}, 1")):  # XLA asks who we are
            metadata = f.word(_METADATA, "ptr", extension)
            for place, field in enumerate([24, 0, _VERSION, 0, 0], 1):  # no traits, and no state
                _store(f, metadata, place, field)
            f.leave()
    api = f.word(_API, "ptr")
    name = f.word(_ARRAY_DATA, "ptr", f.word(0, "ptr", f.word(_ATTRIBUTES, "ptr")))
    entry = f.offset(_pointer(f, address_of(_PASSES)), f.mul(f.word(0, base=name), 3), "i64")
    _count(f, calls := f.offset(entry, _CALLS, "i64"), 1)
    with f.when(f(f"icmp ne i64 {f.word(_DIGEST, base=entry)}, {f.word(1, base=name)}")):
        _count(f, calls, -1)
        f.leave(_ask(f, api, _CREATE_ERROR, address_of(_GONE), _NOT_FOUND)[0])

    def data(buffers: int, index: Integer) -> str:
        return f.word(_BUFFER_DATA, base=f.word(index, "ptr", f.word(buffers, "ptr")))

    job_address = data(_RESULTS, f.sub(f.word(_RESULT_COUNT), 1))
    job, words = _pointer(f, job_address), f.word(_WORDS, "ptr", entry)
    with f.loop(0, f.word(0, base=words)) as i:
        _store(f, job, i, word := f.word(f.add(i, 1), base=words))
        with f.when(f.less(word, 0)):
            index = f.sub(-1, word)
            result = f.sub(index, f.word(_OPERAND_COUNT))
            with f.when(f.less(result, 0)):
                _store(f, job, i, data(_OPERANDS, index))
            with f.when(f.less(-1, result)):
                _store(f, job, i, data(_RESULTS, result))
    run, parts = (
        f"call void {_pointer(f, task.address)}(ptr {job}, i64 0)",
        f.word(_PARTS, base=job),
    )
    _store(f, job, _JOB_CALLS, f(f"ptrtoint ptr {calls} to i64"))
    with f.when(f.less(1, parts)):
        future = f.word(2, base=_ask(f, api, _CREATE_FUTURE, 0)[1])
        _store(f, job, _JOB_API, f.word(_API))
        _store(f, job, _JOB_FUTURE, future)
        _store(f, "%arguments", _FUTURE, future)
    with f.loop(1, parts):
        error, _ = _ask(f, api, _SCHEDULE, f.word(_CONTEXT), task.address, job_address)
        with f.when(f(f"icmp ne i64 {error}, 0")):  # this executable has no pool of threads
            _ask(f, api, _DESTROY_ERROR, error)
            f.do(run)
    f.do(run)
    return f


@functools.cache
def _register() -> None:
    task = Kernel(_task())
    handler = Kernel(_handler(task))
    function = ctypes.CFUNCTYPE(ctypes.c_void_p)(handler.address)
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(function), platform="cpu")
    # XLA may still be at work while the interpreter shuts down, so none of this is ever freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((task, handler, _PASSES, _HELD, _GONE)))
