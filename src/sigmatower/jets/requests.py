"""The operators that a front end is asked for, checked before the network runs."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sigmatower.algebra.channels import check_channels
from sigmatower.algebra.operators import Operator, Terms, as_operator


def checked(operators: Any, dimension: int) -> list[Operator]:
    if type(operators) is not list:  # asking an abstract class is slow
        if not isinstance(operators, Iterable):
            raise TypeError(f"operators must be a list or a dict, such as [{operators}]")
        operators = operators.values() if isinstance(operators, Mapping) else operators
    requested = [as_operator(operator) for operator in operators]
    for operator in requested:
        if operator.dimension not in (None, dimension):
            raise ValueError(
                f"the operator {operator} is in {operator.dimension} variables, but x has "
                f"{dimension} columns; build it from st.partials({dimension})"
            )
    return requested


@functools.lru_cache(16)
def first_partials(dimension: int) -> tuple[Terms, ...]:
    check_channels(dimension + 1)
    return tuple((((d,), 1.0),) for d in range(dimension))


@functools.lru_cache(16)
def second_partials(dimension: int) -> tuple[Terms, ...]:
    """Row by row, both triangles."""
    check_channels((dimension + 1) * (dimension + 2) // 2)
    pairs = ((min(i, j), max(i, j)) for i in range(dimension) for j in range(dimension))
    return tuple(((pair, 1.0),) for pair in pairs)


@functools.lru_cache(16)
def laplacian(dimension: int, power: int) -> Operator:
    check_channels(dimension + 2)
    return Operator(dimension, (((), {(d, d): 1.0 for d in range(dimension)}),)) ** power


def shifted(polynomials: Sequence[Terms], first: int) -> tuple[Terms, ...]:
    """In the variables of a nested call, which are numbered from `first`."""
    return tuple(tuple((tuple(v + first for v in m), c) for m, c in p) for p in polynomials)
