"""Numbers, lists and NumPy arrays, all on the CPU kernels."""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sigmatower.kernels.cpu.elementwise import Launch
from sigmatower.kernels.cpu.memory import address_of
from sigmatower.kernels.layout import Shape
from sigmatower.program.recipes import build

_FLOATS = {np.dtype(name): name for name in ("float16", "float32", "float64")}
_NUMPY = np.ndarray, np.generic
_describe = operator.attrgetter("shape", "dtype")


def _as_floats(x: Any) -> NDArray[Any]:
    """A contiguous array in the dtype that NumPy's own `exp` would return."""
    try:
        array = np.asarray(x, order="C")
    except (RuntimeError, TypeError) as error:
        raise TypeError(
            "a number, list or NumPy array cannot carry a torch or JAX gradient or device; make z "
            f"one array of that framework. The cause: {error}"
        ) from error
    if array.dtype in _FLOATS:
        return array
    if array.dtype.kind == "O" and all(isinstance(item, Real) for item in array.flat):
        return array.astype(np.float64)  # integers past 64 bits, fractions
    if array.dtype.kind not in "biuf":
        what = {"c": "complex values", "U": "text", "S": "text"}.get(array.dtype.kind)
        what = what or f"{type(x).__name__} holding {array.dtype}"
        raise TypeError(f"an activation takes real numbers, got {what}")
    dtype = np.result_type(array.dtype, np.float16)
    if dtype not in _FLOATS:
        raise TypeError(f"{array.dtype} would lose digits here; convert it to float64 first")
    return array.astype(dtype)


@functools.lru_cache(1024)
def _plan(key: str, *described: tuple[Shape, np.dtype[Any]]) -> Launch:
    shapes, dtypes = zip(*described, strict=True)
    return Launch(build(key), shapes, [_FLOATS[dtype] for dtype in dtypes])


@functools.lru_cache(1024)
def _on_numbers(key: str) -> Callable[..., Any]:
    """Making arrays of single numbers would take most of the call."""
    program = build(key)
    count, size = len(program.sizes), program.results[0].size
    launch = Launch(program, [()] * count, ["float64"] * count)
    row = ctypes.c_double * (count + (size or 1))

    def call(*numbers: float) -> Any:
        cells = row(*numbers)
        start = ctypes.addressof(cells)
        launch(*range(start, start + 8 * count + 8, 8))
        return cells[count:] if size else cells[count]

    return call


def evaluate(key: str, z: Any, parameters: Sequence[Any]) -> Any:
    """The one result of a program of (z, *parameters), in the type of z."""
    if type(z) is float and (not parameters or all(type(p) is float for p in parameters)):
        return _on_numbers(key)(z, *parameters)
    if type(z) is np.ndarray and z.ndim > 1 and z.flags.fnc and not any(map(np.ndim, parameters)):
        turned = evaluate(key, z.T, parameters)  # column-major data needs no copy
        return turned.transpose(*range(turned.ndim - z.ndim), *range(-1, -z.ndim - 1, -1))
    arrays = [_as_floats(z), *map(_as_floats, parameters)]
    if not isinstance(z, _NUMPY):
        arrays[0] = arrays[0].astype(np.float64, copy=False)
    launch = _plan(key, *map(_describe, arrays))
    for i, placed in enumerate(launch.layout.operands):
        if placed.repeat:
            view, spread = placed.repeat
            arrays[i] = np.broadcast_to(arrays[i].reshape(view), spread).copy()
    result = np.empty(launch.layout.results[0].shape, arrays[0].dtype)
    launch(*map(address_of, arrays), address_of(result))
    if type(z) is np.ndarray:
        return result
    if isinstance(z, np.ndarray) and isinstance(z, np.ma.MaskedArray):  # np.ma is slow to import
        return np.ma.array(result, mask=np.broadcast_to(z.mask, result.shape).copy())
    if isinstance(z, np.generic):
        return result[()]
    if isinstance(z, tuple):
        return tuple(result.tolist())
    return result.tolist() if isinstance(z, list | float | int | Real) else result


def stack(arrays: Sequence[Any]) -> Any:
    return np.stack(arrays) if isinstance(arrays[0], _NUMPY) else list(arrays)


def is_readable(x: Any) -> bool:
    return True
