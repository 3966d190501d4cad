"""Run a program on tensors, below autograd: on the CPU kernels, or as ATen operations."""

import ctypes
import functools
import itertools
import math
import mmap
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sigmatower.backends.torch.memory import start, stored
from sigmatower.kernels import portable
from sigmatower.kernels.cpu import threads
from sigmatower.kernels.cpu.elementwise import Launch
from sigmatower.kernels.cpu.vectors import STORAGE
from sigmatower.kernels.layout import Operand, Shape
from sigmatower.program.programs import program_for

threads.share_openmp(torch._C.__file__)

_CPU = torch.device("cpu")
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


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


@functools.lru_cache(1024)
def _plan(
    key: str, *described: tuple[torch.Size, torch.dtype, Shape, bool]
) -> Callable[[Sequence[Tensor]], list[Tensor]]:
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
    launch = Launch(program, [*map(tuple, shapes)], [*map(dtype_name, dtypes)], interleaved)
    copied = [
        (i, placed)
        for i, placed in enumerate(launch.layout.operands)
        if i not in launch.interleaved
        and (placed.repeat or negated[i] or not _is_dense(shapes[i], strides[i]))
    ]
    results = [
        (placed.kind == "full", placed.stored, dtypes[result.like or 0])
        for placed, result in zip(launch.layout.results, program.results, strict=True)
    ]
    in_full = [(shape, dtype) for full, shape, dtype in results if full]
    counts = [math.prod(placed.stored) for placed in launch.layout.operands]

    repeated = [
        (i, placed)
        for i, placed in enumerate(launch.layout.results)
        if placed.kind == "full" and placed.repeat
    ]

    def general(operands: Sequence[Tensor]) -> list[Tensor]:
        arrays = list(operands)
        for i, placed in copied:
            arrays[i] = arrange(stored(arrays[i]), placed)
        outputs = list(itertools.starmap(empty, in_full))
        if sums := launch(*map(start, arrays, counts), *map(Tensor.data_ptr, outputs)):
            filled, summed = iter(outputs), map(torch.from_numpy, sums)
            outputs = [
                next(filled) if full else next(summed).type(dtype) for full, _, dtype in results
            ]
        for i, placed in repeated:
            outputs[i] = collect(outputs[i], placed)
        return outputs

    def like_the_first(operands: Sequence[Tensor]) -> list[Tensor]:
        result = torch.empty_like(operands[0])
        launch(*map(start, operands, counts), result.data_ptr())
        return [result]

    size = math.prod(shapes[0]) * dtypes[0].itemsize
    same = results == [(True, shapes[0], dtypes[0])] and 0 not in launch.interleaved
    return like_the_first if same and not (copied or repeated) and size < _LARGE else general


def on_cpu(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    return _plan(key, *[(x.shape, x.dtype, x.stride(), x.is_neg()) for x in operands])(operands)


def as_aten(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    """The portable path, and the decomposition of `sigmatower::run` for exported graphs."""
    program, first = program_for(key, operands), operands[0]
    double = first.dtype == torch.float64 or program.needs_double
    dtype = torch.float64 if double else torch.float32

    # A copy from the host makes it wait for the device, and cannot go into a CUDA graph. A fill,
    # and a product with a scalar on the CPU, pass the number to their kernel by value.
    def constant(number: float) -> Tensor:
        rounded = number if double else ctypes.c_float(number).value
        return torch.full((), rounded, dtype=dtype, device=first.device)

    working = [
        constant(1) * x.to(dtype)
        if x.is_cpu and not (x.ndim or first.is_cpu)
        else x.to(dtype).to(first.device)
        for x in operands
    ]

    results = []
    computed = portable.run(program, working, double, torch, constant)
    for result, tensor in zip(program.results, computed, strict=True):
        like = operands[result.like or 0]
        if result.like is not None:
            padding = (1,) * (tensor.ndim - like.ndim)
            shape = (*like.shape[: result.stacked], *padding, *like.shape[result.stacked :])
            tensor = tensor.sum_to_size(shape).reshape(like.shape)
        # A copy, because a result may be an operand unchanged, and the operator promises no alias.
        results.append(tensor.to(like, memory_format=torch.contiguous_format, copy=True))
    return results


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
