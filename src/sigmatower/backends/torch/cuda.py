"""Run a program on CUDA tensors, below autograd: on Triton kernels that have passed a probe."""

import contextlib
import functools
import importlib.util
import struct
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sigmatower.backends.torch.aten import as_aten
from sigmatower.backends.torch.launch import arrange, collect, dtype_name, on_cpu
from sigmatower.kernels.cuda.elementwise import Launch, Source
from sigmatower.kernels.layout import Operand
from sigmatower.program.programs import program_for

enabled = importlib.util.find_spec("triton") is not None

if enabled and torch.backends.cuda.is_built():
    with contextlib.suppress(ImportError):  # the first probe then fails, and says so
        from sigmatower.kernels.cuda import machine

# The range of a probe's values, and its columns: with vector loads, and without.
_PROBES = (0.1, 0.9, 64), (-3.0, 3.0, 67)
#: A CUDA graph runs these without holding them.
_CAPTURED: set[Any] = set()


def use_triton(enable: bool = True) -> None:
    """Choose between generated Triton kernels and ordinary torch operations for CUDA tensors.

    It holds for the whole process, from the next call on. The kernels are the default wherever
    Triton is installed.
    """
    global enabled
    if enable and importlib.util.find_spec("triton") is None:
        raise ModuleNotFoundError(
            'the GPU kernels need Triton: run `pip install triton`, or `pip install ".[cuda]"` in '
            "a clone of sigmatower",
            name="triton",
        )
    enabled = bool(enable)


def has_kernels(x: Tensor) -> bool:
    return enabled and x.is_cuda


def on_cuda(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    if not has_kernels(operands[0]):
        return as_aten(key, operands)
    with torch.cuda.device(operands[0].get_device()):
        return on_triton(key, operands)


def on_triton(key: str, operands: Sequence[Tensor]) -> list[Tensor]:
    first = operands[0]
    launch = _plan(key, *map(_describe, operands))
    kernels = _verdicts(launch.source)
    capturing = first.is_cuda and torch.cuda.is_current_stream_capturing()
    if first.device not in kernels and launch.layout.total and not capturing:
        kernels[first.device] = _probed(key, launch, operands)
    if (kernel := kernels.get(first.device)) is None or not launch.layout.total:
        return as_aten(key, operands)
    if capturing:
        _CAPTURED.add(kernel)
    return _run(kernel, launch, operands)


def _describe(x: Tensor) -> tuple[torch.Size, torch.dtype, bool]:
    """A number travels with the launch, so nothing is copied."""
    return x.shape, x.dtype, x.is_cpu and not x.ndim


@functools.lru_cache(256)
def _plan(key: str, *described: tuple[torch.Size, torch.dtype, bool], lanes: int = 0) -> Launch:
    shapes, dtypes, by_value = zip(*described, strict=True)
    program = program_for(key, described)
    return Launch(program, [*map(tuple, shapes)], [*map(dtype_name, dtypes)], by_value, lanes)


@functools.lru_cache(256)
def _verdicts(source: Source) -> dict[torch.device, Any]:
    """The kernel on each device where it has been probed, or None if it failed there."""
    return {}


def _kernel(source: Source) -> Any:
    return machine.build(source)


def _probed(key: str, launch: Launch, operands: Sequence[Tensor]) -> Any:
    """The kernel, if it compiles and gives the portable path's results on small arrays."""
    try:
        kernel = _kernel(launch.source)
        for probe in _PROBES:
            arrays = _arrays_like(launch, operands, *probe)
            # Few lanes, so that a kernel that sums goes round its loop.
            found = _run(kernel, _plan(key, *map(_describe, arrays), lanes=128), arrays)
            # Where a formula magnifies rounding, the CPU's kernels round as this one should.
            if not (_agree(found, as_aten, key, arrays) or _agree(found, _on_host, key, arrays)):
                raise ArithmeticError("its results differ from those of torch operations")
    except torch.OutOfMemoryError:  # no fault of the kernel's, which is probed again later
        raise
    except Exception as error:  # Triton's compiler, assembler and driver each raise their own
        warnings.warn(
            "a Triton kernel of sigmatower failed its check, so slower torch operations take its "
            f"place; use_triton(False) turns all the kernels off. The cause: {error!r}",
            RuntimeWarning,
            stacklevel=1,
        )
        return None
    return kernel


def _arrays_like(
    launch: Launch, operands: Sequence[Tensor], low: float, high: float, columns: int
) -> list[Tensor]:
    """Small operands that take the same kernel."""
    generator, arrays = np.random.default_rng(0), []
    shapes = {"full": (3, 3, columns), "row": (columns,), "column": (3, 1), "scalar": (1,)}
    for x, size, placed in zip(operands, launch.program.sizes, launch.layout.operands, strict=True):
        own = launch.layout.total == 1 or not x.ndim
        shape = x.shape if own else (size,) * bool(size) + shapes[placed.kind]
        values = torch.from_numpy(generator.uniform(low, high, shape)).to(x.dtype)
        arrays.append(values.to(x.device))
    return arrays


def _on_host(key: str, arrays: Sequence[Tensor]) -> list[Tensor]:
    return on_cpu(key, [x.cpu() for x in arrays])


def _agree(
    found: list[Tensor], reference: Callable[..., list[Tensor]], key: str, arrays: list[Tensor]
) -> bool:
    """Whether each value is within some roundings of the reference's, or of a typical one."""
    for x, y in zip(found, reference(key, arrays), strict=True):
        epsilon = max(torch.finfo(z.dtype).eps for z in (x, arrays[0]))
        tolerance = max(2 * epsilon, 64 * min(epsilon, 2.0**-23))
        x, y = x.cpu().double(), y.cpu().double()
        typical = y[y.isfinite() & (y != 0)].abs().median().nan_to_num().item()
        if not torch.allclose(x, y, tolerance, tolerance * typical, equal_nan=True):
            return False
    return True


def _run(kernel: Any, launch: Launch, operands: Sequence[Tensor]) -> list[Tensor]:
    """Launch on the current stream."""
    first, layout, results = operands[0], launch.layout, launch.program.results
    likes = [operands[result.like or 0] for result in results]
    arguments = [
        _bits(x.item()) if by_value else arrange(x.to(first.device), placed)
        for x, by_value, placed in zip(operands, launch.by_value, layout.operands, strict=True)
    ]
    outputs = [
        first.new_empty(placed.stored, dtype=like.dtype)
        if placed.kind == "full"
        else first.new_empty((len(result.values), launch.written), dtype=torch.float64)
        for like, placed, result in zip(likes, layout.results, results, strict=True)
    ]
    aligned = launch.aligned and not any(
        type(x) is not int and x.data_ptr() % 16 for x in arguments
    )
    kernel[launch.grid](*arguments, *outputs, *launch.sizes, int(aligned))
    return [
        collect(output if placed.kind == "full" else _fold(output, launch, placed), placed).to(like)
        for output, like, placed in zip(outputs, likes, layout.results, strict=True)
    ]


def _bits(number: float) -> Any:
    return struct.unpack("q", struct.pack("d", number))[0]


def _fold(partial_sums: Tensor, launch: Launch, placed: Operand) -> Tensor:
    counted = partial_sums[:, : launch.counted]
    return counted.view(len(counted), *launch.partial_sums(placed)).sum((1, 3))
