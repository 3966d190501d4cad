"""`derivatives`, and the usual operators as thin wrappers."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sigmatower.algebra.operators import Operator, Terms
from sigmatower.jax import calls
from sigmatower.jax.recording import is_float
from sigmatower.jets import requests
from sigmatower.jets.explanation import Explanation

Function: TypeAlias = Callable[..., Any]
Points: TypeAlias = ArrayLike | Sequence[ArrayLike]
Operators: TypeAlias = Iterable[Any] | Mapping[Any, Any]


class _Inputs:
    """The points as one array of shape (..., D), and f as a function of one row of that."""

    def __init__(
        self, f: Function, x: Any, point_axes: int | None, almost_everywhere: bool
    ) -> None:
        self._f, self._strict, self._several = f, not almost_everywhere, isinstance(x, tuple | list)
        given = x if self._several else [x]
        numbers = () if isinstance(x, list) else (float, int)
        if not all(hasattr(array, "shape") or isinstance(array, numbers) for array in given):
            found = ", ".join(type(array).__name__ for array in given)
            raise TypeError(
                f"x must be an array, or a tuple of arrays for f's arguments; got {found}"
            )
        arrays = [jnp.asarray(array) for array in given]
        shapes = {array.shape for array in arrays}
        if point_axes is None and len(arrays) > 1 and [*map(len, shapes)] == [1]:
            raise ValueError(
                f"arrays of shape {arrays[0].shape} may be many points or one; pass point_axes=1 "
                "if f takes a number from each, or point_axes=0 if it takes them whole"
            )
        if not arrays or not all(is_float(array.dtype) for array in arrays):
            found = ", ".join(str(array.dtype) for array in arrays) or "none"
            raise TypeError(f"x must be real floating-point arrays, got {found}")
        axes = max(1, *(array.ndim for array in arrays)) - 1 if point_axes is None else point_axes
        if not isinstance(axes, int) or axes < 0:
            raise ValueError(f"point_axes must be a whole number from 0 up, got {point_axes!r}")
        self.front = arrays[0].shape[:axes]
        self.shapes = [array.shape[axes:] for array in arrays]
        self.dimension = sum(map(math.prod, self.shapes))
        if not self.dimension or any(a.ndim < axes or a.shape[:axes] != self.front for a in arrays):
            raise ValueError(
                f"x must have {axes} leading axes of points, alike in every array, and at least "
                f"one column; got {', '.join(str(array.shape) for array in arrays)}"
            )
        pairs = zip(arrays, self.shapes, strict=True)
        self._x = jnp.concatenate([a.reshape(*self.front, math.prod(own)) for a, own in pairs], -1)

    def _parts(self, x: jax.Array) -> list[jax.Array]:
        ends = [*itertools.accumulate(map(math.prod, self.shapes))][:-1]
        parts = jnp.split(x, ends, -1) if ends else [x]
        return [p.reshape(x.shape[:-1] + own) for p, own in zip(parts, self.shapes, strict=True)]

    def shaped(self, columns: jax.Array) -> Any:
        """An array of shape (..., D) in the form of x."""
        parts = self._parts(columns)
        return tuple(parts) if self._several else parts[0]

    def traced(self, polynomials: Sequence[Terms]) -> tuple[calls.Call, list[Any], Any]:
        return calls.traced(lambda x: self._f(*self._parts(x)), self._x, polynomials, self._strict)

    def stacked(self, polynomials: Sequence[Terms], finish: Function = lambda y: y) -> Any:
        """`finish` of each output's derivatives, which lie along a new last axis."""
        call, operands, tree = self.traced(polynomials)
        return tree.unflatten([finish(y) for y in calls.run(call, operands)])


def _polynomials(requested: Sequence[Operator]) -> list[Terms]:
    return [*dict.fromkeys(terms for o in requested for _, terms in o.frozen)] or [()]


def _applied(inputs: _Inputs, operators: Any) -> Any:
    requested = requests.checked(operators, inputs.dimension)
    polynomials = _polynomials(requested)

    def apply(operator: Operator, y: jax.Array) -> jax.Array:
        terms = [
            math.prod((f.reshape(()) for f in factors), start=y[..., polynomials.index(terms)])
            for factors, terms in operator.frozen
        ]
        return functools.reduce(jnp.add, terms or [jnp.zeros_like(y[..., 0])])

    stacks = inputs.stacked(polynomials)
    found = [jax.tree.map(functools.partial(apply, operator), stacks) for operator in requested]
    named = isinstance(operators, Mapping)
    return dict(zip(operators, found, strict=True)) if named else tuple(found)


def derivatives(
    f: Function,
    x: Points,
    operators: Operators,
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Any:
    """Apply each operator to `f` at the points `x`, in one forward pass.

    `f` takes one point. `x` is one point (D,) or many (..., D), or a tuple of arrays that `f` takes
    as its arguments. With `point_axes`, that many leading axes number the points. A list of
    operators gives a tuple, and a dict gives a dict.

    Each result is shaped like `f`'s, after the axes of points. An activation with a kink is refused
    at the orders that it lacks, unless `almost_everywhere` is true.

    >>> import sigmatower as st
    >>> dt, dx = st.partials(2)
    >>> [y.tolist() for y in derivatives(lambda tx: tx**3, jnp.array([2.0, 3.0]), [1, dt - dx**2])]
    [[8.0, 27.0], [12.0, -18.0]]
    """
    return _applied(_Inputs(f, x, point_axes, almost_everywhere), operators)


def gradient(
    f: Function, x: Points, *, point_axes: int | None = None, almost_everywhere: bool = False
) -> Any:
    """Of a function with one output, in the shape of x."""
    inputs = _Inputs(f, x, point_axes, almost_everywhere)

    def finish(slopes: jax.Array) -> Any:
        if math.prod(shape := slopes.shape[len(inputs.front) : -1]) != 1:
            raise ValueError(
                f"gradient needs one output per point, got shape {shape}; use jacobian for several"
            )
        return inputs.shaped(slopes.reshape(*inputs.front, inputs.dimension))

    return inputs.stacked(requests.first_partials(inputs.dimension), finish)


def jacobian(
    f: Function, x: Points, *, point_axes: int | None = None, almost_everywhere: bool = False
) -> Any:
    """Of shape (*points, *output, D)."""
    inputs = _Inputs(f, x, point_axes, almost_everywhere)
    return inputs.stacked(requests.first_partials(inputs.dimension))


def divergence(
    f: Function, x: Points, *, point_axes: int | None = None, almost_everywhere: bool = False
) -> Any:
    """Over the last axis of the output, which has D entries, or over the axes of one point of x."""
    inputs = _Inputs(f, x, point_axes, almost_everywhere)
    size, (own, *others) = inputs.dimension, inputs.shapes

    def finish(slopes: jax.Array) -> jax.Array:
        shape = slopes.shape[len(inputs.front) : -1]
        rank = len(own) if not others and shape[len(shape) - len(own) :] == own else 1
        if rank > len(shape) or math.prod(shape[len(shape) - rank :]) != size:
            raise ValueError(
                f"divergence needs {size} outputs per point, one per input column, on the last "
                f"axis; got shape {shape}"
            )
        square = slopes.reshape(*slopes.shape[: -1 - rank], size * size)
        return square[..., :: size + 1].sum(-1)

    return inputs.stacked(requests.first_partials(size), finish)


def hessian(
    f: Function, x: Points, *, point_axes: int | None = None, almost_everywhere: bool = False
) -> Any:
    """Of shape (*points, *output, D, D)."""
    inputs = _Inputs(f, x, point_axes, almost_everywhere)
    size = inputs.dimension
    return inputs.stacked(
        requests.second_partials(size), lambda y: y.reshape(*y.shape[:-1], size, size)
    )


def laplacian(
    f: Function,
    x: Points,
    power: int = 1,
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Any:
    """Δ to this power (2 is the biharmonic operator), shaped like `f`'s result."""
    inputs = _Inputs(f, x, point_axes, almost_everywhere)
    return _applied(inputs, [requests.laplacian(inputs.dimension, power)])[0]


def explain(
    f: Function,
    x: Points,
    operators: Operators,
    *,
    point_axes: int | None = None,
    almost_everywhere: bool = False,
) -> Explanation:
    """Tell which channels `derivatives` would carry, and what it would fuse."""
    inputs = _Inputs(f, x, point_axes, almost_everywhere)
    call, operands, _ = inputs.traced(_polynomials(requests.checked(operators, inputs.dimension)))
    return calls.explanation(call, operands)
