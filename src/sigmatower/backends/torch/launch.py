"""Run a program on tensors, below autograd, on the CPU kernels."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from operator import call
from typing import TypeAlias

import torch
from torch import Tensor

from sigmatower.backends.torch.memory import starts, stored
from sigmatower.kernels.cpu import threads
from sigmatower.kernels.cpu.elementwise import Launch
from sigmatower.kernels.cpu.vectors import STORAGE
from sigmatower.kernels.layout import Operand, Shape, dense_strides
from sigmatower.program.programs import program_for

threads.share_openmp(torch._C.__file__)

Plan: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]
#: The operands that are passed transposed, as their gradients are then returned.
Turned: TypeAlias = tuple[int, ...]

_CPU = torch.device("cpu")
#: (shape, strides, dtype) to a new tensor, with none of torch's parsing and dispatching.
empty_strided: Callable[..., Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_LARGE = 1 << 25  # bytes from which malloc maps fresh memory every time


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in STORAGE:
        raise TypeError(f"an activation takes {', '.join(STORAGE)} or integers, got {name}")
    return name


def arrange(tensor: Tensor, placed: Operand) -> Tensor:
    """An operand as the kernel reads it."""
    if placed.repeat:
        tensor = tensor.reshape(placed.repeat[0]).expand(placed.repeat[1])
    return tensor.resolve_neg().contiguous()


def collect(gradient: Tensor, placed: Operand) -> Tensor:
    """The reverse of `arrange`: sum a gradient over the copies of its operand."""
    if placed.repeat:
        gradient = gradient.reshape(placed.repeat[1]).sum_to_size(placed.repeat[0])
    return gradient.reshape(placed.shape)


def empty(shape: Shape, dtype: torch.dtype) -> Tensor:
    """A CPU tensor, on huge pages if it is large, as NumPy's arrays are.

    Touching fresh memory 4 KiB at a time costs several times what a kernel does.
    """
    tensor = torch.empty(shape, dtype=dtype, device=_CPU)
    if sys.platform == "linux" and (size := tensor.nbytes) >= _LARGE:
        page = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        _libc().madvise(ctypes.c_void_p(page), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def maker(shape: Shape, dtype: torch.dtype) -> Callable[[], Tensor]:
    """`empty`, for a caller who needs many."""
    if math.prod(shape) * dtype.itemsize >= _LARGE:
        return functools.partial(empty, shape, dtype)
    return functools.partial(empty_strided, tuple(shape), dense_strides(shape), dtype)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


@functools.lru_cache(1024)
def _plan(key: str, turned: Turned, *described: tuple[Shape, torch.dtype, Shape, bool]) -> Plan:
    """All that follows from shapes, dtypes and strides. On small tensors the rest is the cost."""
    program = program_for(key, described)
    shapes, dtypes, strides, negated = zip(*described, strict=True)
    # The gradient of a sum is one number, expanded to the shape of the first operand.
    if described[-1] == (shapes[0], dtypes[0], (0,) * len(shapes[0]), False):
        last = len(described) - 1
        kept = {0, *(result.like for result in program.results)}
        if last not in kept and not (program.sizes[0] or program.sizes[last] or 0 in shapes[0]):
            shapes = (*shapes[:-1], ())
    # A parameter of shape (channels, K) arrives transposed.
    interleaved = [
        i
        for i, (shape, _, steps, negative) in enumerate(described)
        if program.sizes[i] > 1
        and not negative
        and _is_dense((*shape[1:], shape[0]), (*steps[1:], steps[0]))
    ]
    names = [*map(dtype_name, dtypes)]
    launch = Launch(program, [*map(tuple, shapes)], names, interleaved, turned)
    copied = [
        (i, placed)
        for i, placed in enumerate(launch.layout.operands)
        if i not in launch.interleaved
        and (placed.repeat or negated[i] or not _is_dense(shapes[i], strides[i]))
    ]
    sizes = [
        math.prod(placed.stored) * dtype.itemsize
        for placed, dtype in zip(launch.layout.operands, dtypes, strict=True)
    ]
    makers: list[Callable[[], Tensor]] = []
    unfinished: list[tuple[int, Operand, torch.dtype, bool]] = []
    for i, (placed, result) in enumerate(zip(launch.layout.results, program.results, strict=True)):
        dtype, turn = dtypes[result.like or 0], result.like in turned
        shape, written = placed.stored, getattr(torch, launch.dtypes[i])
        if turn and placed.kind != "full" and not placed.repeat:
            shape, turn = shape[::-1], False
        makers.append(maker(shape, written))
        if placed.repeat or turn or written is not dtype:
            unfinished.append((i, placed, dtype, turn))

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        if copied:
            operands = list(operands)
            for i, placed in copied:
                operands[i] = arrange(stored(operands[i].T if i in turned else operands[i]), placed)
        outputs = [*map(call, makers)]
        launch(*starts(operands, sizes), *map(Tensor.data_ptr, outputs))
        for i, placed, dtype, turn in unfinished:
            output = (collect(outputs[i], placed) if placed.repeat else outputs[i]).to(dtype)
            outputs[i] = output.T if turn else output
        return outputs

    return run


def plan_for(key: str, operands: Sequence[Tensor], turned: Turned = ()) -> Plan:
    views = (x.T if i in turned else x for i, x in enumerate(operands))
    return _plan(key, turned, *[(x.shape, x.dtype, x.stride(), x.is_neg()) for x in views])


def on_cpu(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    return plan_for(key, operands)(operands)


def shapes_only(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    program = program_for(key, operands)
    own = (x.shape[bool(size) :] for x, size in zip(operands, program.sizes, strict=True))
    shape = torch.broadcast_shapes(*own)
    return [
        operands[0].new_empty((result.size,) * result.stacked + tuple(shape))
        if result.like is None
        else operands[result.like].new_empty(operands[result.like].shape)
        for result in program.results
    ]
