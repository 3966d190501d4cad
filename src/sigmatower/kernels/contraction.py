"""A step that sums products of two large matrices, as one batched matrix product.

A fused kernel adds each term as it makes it. Step by step, every term would be written to memory.
The step's program already holds the product of jets, and is only parted into its two sides here.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from sigmatower.kernels.chain import Apply
from sigmatower.kernels.layout import Shape
from sigmatower.program.programs import Program, Result, operand
from sigmatower.program.recipes import recipe
from sigmatower.program.values import ZERO, Value, in_order, node

#: A sum of products: each factor of the left side, with its partner on the right.
Pairs: TypeAlias = dict[Value, Value]


class Side(NamedTuple):
    #: The stack of this side's factors, from these inputs of the step.
    program: Program
    inputs: tuple[int, ...]
    #: The order of its features that makes them a batch of matrices of this shape.
    order: Shape
    shape: Shape


class Contraction(NamedTuple):
    left: Side
    right: Side
    #: From the stack of products to the step's result.
    total: Program
    #: The features of a product, and the order that the step has them in.
    shape: Shape
    order: Shape


@functools.lru_cache(256)
def contraction(op: Apply) -> Contraction | None:
    """None if the step is no such sum, or if this way would write no less."""
    spans = [frozenset(i for i, n in enumerate(shape) if n != 1) for shape in op.shapes]
    widest = [span for span in dict.fromkeys(spans) if not any(span < other for other in spans)]
    if op.reduction != "sum" or len(widest) != 2 or not op.terms:
        return None
    a, b = widest
    inner = sorted((a | b) & set(op.axes))
    left, right = (tuple(i for i, span in enumerate(spans) if span <= own) for own in widest)
    pairs = _pairs(op.program, left, right) if inner and set(inner) <= a & b else None
    if pairs is None:
        return None
    batch, rows, columns = sorted((a & b) - set(inner)), sorted(a - b), sorted(b - a)
    rest = [i for i in range(len(op.shape)) if i not in a | b]

    def size(*axes: int) -> int:
        return math.prod(op.shape[i] for i in axes)

    counts, kept = tuple(map(len, pairs)), batch + rows + columns
    if not 0 < sum(counts) * (size(*a) + size(*b) + size(*kept)) < len(pairs) * op.terms:
        return None

    def side(which: int, *groups: list[int]) -> Side:
        order = tuple(i for group in (*groups, rest, (columns, rows)[which]) for i in group)
        shape = tuple(size(*group) for group in groups)
        return Side(factors(op.program, left, right, which), (left, right)[which], order, shape)

    return Contraction(
        side(0, batch, rows, inner),
        side(1, batch, inner, columns),
        totals(counts, op.program.results[0].stacked),
        tuple(op.shape[i] for i in kept),
        tuple(map(kept.index, sorted(kept))),
    )


def _pairs(program: Program, left: Sequence[int], right: Sequence[int]) -> list[Pairs] | None:
    """Each value as a sum of products. No difference is multiplied out, which would lose digits."""
    reads: dict[Value, set[int]] = {}
    found: dict[Value, Pairs | None] = {ZERO: {}}

    def product(x: Value, y: Value) -> Pairs | None:
        for one, other in (x, y), (y, x):
            on_left, on_right = (reads[one].issubset(side) for side in (left, right))
            if (pairs := found.get(other)) is not None and (on_left or on_right):
                return {
                    (p if on_right else one * p): (one * q if on_right else q)
                    for p, q in pairs.items()
                }
        for one, other in (x, y), (y, x):
            if reads[one].issubset(left) and reads[other].issubset(right):
                return {one: other}
        return None

    def added(x: Pairs | None, y: Pairs | None) -> Pairs | None:
        if x is None or y is None:
            return None
        return x | {p: x.get(p, ZERO) + q for p, q in y.items()}

    for value in in_order(program.values):
        args = value.args
        reads[value] = (
            {value.data[0]} if value.op == "operand" else {i for x in args for i in reads[x]}
        )
        if reads[value].issubset(left) or reads[value].issubset(right):
            continue
        match value.op:
            case "mul":
                found[value] = product(*args)
            case "fma":
                found[value] = added(product(*args[:2]), found.get(args[2]))
            case "add":
                found[value] = added(*map(found.get, args))
            case "neg" if pairs := found.get(args[0]):
                found[value] = {p: -q for p, q in pairs.items()}
    results = [pairs for value in program.values if (pairs := found.get(value)) is not None]
    return results if len(results) == len(program.values) else None


@recipe
def factors(program: Program, left: tuple[int, ...], right: tuple[int, ...], side: int) -> Program:
    """The operands of side 0 or 1, to the stack of its factors in all the program's products."""
    inputs = (left, right)[side]
    wanted = [pair[side] for pairs in _pairs(program, left, right) or () for pair in pairs.items()]
    new: dict[Value, Value] = {}
    for value in in_order(wanted):
        data = (inputs.index(value.data[0]), value.data[1]) if value.op == "operand" else value.data
        new[value] = node(value.op, *map(new.__getitem__, value.args), data=data)
    sizes = tuple(program.sizes[i] for i in inputs)
    return Program(sizes, (Result(tuple(map(new.__getitem__, wanted)), stacked=True),))


@recipe
def totals(counts: tuple[int, ...], stacked: bool) -> Program:
    """A stack, to the sums of its runs of these lengths."""
    terms = iter(stack := operand(0, sum(counts)))
    if len(stack) != sum(counts) or min(counts) < 0 or not (stacked or len(counts) == 1):
        raise ValueError(f"no stack has runs of {counts}")
    values = tuple(sum((next(terms) for _ in range(count)), ZERO) for count in counts)
    return Program((len(stack),), (Result(values, stacked),))
