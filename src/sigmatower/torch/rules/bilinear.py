"""Products: of a jet and a constant, or of two jets."""

import functools
from collections.abc import Callable, Sequence
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sigmatower.jets import functions, graph
from sigmatower.torch.jet.building import (
    apart,
    axes_of,
    check_dtypes,
    contract,
    elementwise,
    total,
)
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet

rule = Section(__name__)


@rule(functional.linear)
def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if type(input) is not Jet or type(weight) is Jet or weight.ndim != 2:
        product = matmul(input, weight.t(), "linear")
        return product if bias is None else product + bias
    node = _layer("linear", input, weight, False)
    if type(bias) is Jet or (bias is not None and bias.shape != weight.shape[:1]):
        return input.like(node) + bias
    return input.like(
        node if bias is None else functions.add(node, input.call.operand(bias, input.dtype))
    )


def _layer(name: str, x: Jet, weight: Tensor, transposed: bool) -> graph.Node:
    apart(name, x, (-1,))
    check_dtypes(name, x, weight)
    if x.shape[-1:] != (weight.shape[not transposed],):
        raise RuntimeError(
            f"{name} cannot multiply an input of shape {tuple(x.shape)} by a weight for "
            f"{weight.shape[not transposed]} features"
        )
    return graph.linear(x.node, x.call.operand(weight, x.dtype), transposed)


def matmul(a: Any, b: Any, name: str = "matmul") -> Any:
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise RuntimeError(f"{name} cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if type(a) is Jet and type(b) is not Jet and b.ndim == 2:
        return a.like(_layer(name, a, b, True))
    batch = ascii_letters[26 : 26 + max(a.ndim, b.ndim, 2) - 2]
    left, right = (batch + "ij")[-a.ndim :], (batch + "jk")[-b.ndim :] if b.ndim > 1 else "j"
    return contract(name, a, left, b, right, batch + "i" * (a.ndim > 1) + "k" * (b.ndim > 1))


def _of_rank(name: str, *ranks: int) -> Any:
    def apply(input: Any, other: Any, /) -> Any:
        if (input.ndim, other.ndim) != ranks:
            raise RuntimeError(f"{name} takes arrays of {ranks[0]} and {ranks[1]} dimensions")
        return matmul(input, other, name)

    return apply


def _added(product: Callable[[Any, Any], Any]) -> Any:
    def apply(input: Any, a: Any, b: Any, /, *, beta: Any = 1, alpha: Any = 1) -> Any:
        result = product(a, b) if alpha == 1 else alpha * product(a, b)
        return result if beta == 0 else result + (input if beta == 1 else beta * input)

    return apply


rule("matmul")(lambda input, other: matmul(input, other))
rule("mm")(_of_rank("mm", 2, 2))
rule("bmm")(_of_rank("bmm", 3, 3))
rule("mv")(_of_rank("mv", 2, 1))
rule("dot", "vdot")(_of_rank("dot", 1, 1))
rule("outer", "ger")(lambda input, vec2: contract("outer", input, "i", vec2, "j", "ij"))
rule("addmm")(_added(torch.mm))
rule("baddbmm")(_added(torch.bmm))
rule("addbmm")(_added(lambda a, b: torch.einsum("bij,bjk->ik", a, b)))
rule("multi_dot")(lambda tensors: functools.reduce(torch.matmul, tensors))


@rule("vecdot")
def vecdot(x: Any, y: Any, *, dim: int = -1) -> Any:
    return total("vecdot", elementwise("vecdot", functions.multiply, x, y), dim)


@rule("einsum")
def einsum(equation: str, *operands: Any, name: str = "einsum") -> Any:
    if isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    inputs, out = _subscripts(equation, [x.ndim for x in operands])
    reduced = []
    for i, (x, letters) in enumerate(zip(operands, inputs, strict=True)):
        elsewhere = out + "".join(inputs[:i] + inputs[i + 1 :])
        reduced.append(_alone(name, x, letters, elsewhere))
    result, letters = reduced[0]
    for i, (x, right) in enumerate(reduced[1:], 2):
        later = out + "".join(inputs[i:])
        kept = "".join(c for c in dict.fromkeys(later) if c in letters + right)
        result, letters = contract(name, result, letters, x, right, kept), kept
    return result.permute([letters.index(c) for c in out])


def _subscripts(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with letters in place of any ellipsis."""
    given, arrow, out = equation.replace(" ", "").partition("->")
    inputs = given.split(",")
    # torch checks the equation, on arrays of one element.
    torch.einsum(equation, *[torch.empty((1,) * n, device="cpu") for n in ranks])
    spare = "".join(c for c in ascii_letters if c not in equation)
    hidden = [n - len(s.replace("...", "")) for s, n in zip(inputs, ranks, strict=True)]
    if not arrow:
        out = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    inputs = [s.replace("...", spare[:n][::-1]) for s, n in zip(inputs, hidden, strict=True)]
    return inputs, out.replace("...", spare[: max(hidden)][::-1])


def _alone(name: str, x: Any, letters: str, elsewhere: str) -> tuple[Any, str]:
    """The diagonals and sums that concern one operand only."""
    kept = "".join(c for c in dict.fromkeys(letters) if c in elsewhere)
    if not isinstance(x, Jet):
        return x if kept == letters else torch.einsum(f"{letters}->{kept}", x), kept
    while twice := [c for c in letters if letters.count(c) > 1]:
        x = x.diagonal(0, *[i for i, c in enumerate(letters) if c == twice[0]][:2])
        letters = letters.replace(twice[0], "", 2) + twice[0]
    if len(kept) < len(letters):
        x = total(name, x, [i for i, c in enumerate(letters) if c not in kept])
    return x, "".join(c for c in letters if c in kept)


@rule("tensordot")
def tensordot(a: Any, b: Any, dims: Any = 2, *, name: str = "tensordot") -> Any:
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    first, second = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = ascii_letters[: a.ndim], list(ascii_letters[26 : 26 + b.ndim])
    for i, j in zip(first, second, strict=True):
        right[j] = left[i]
    out = [c for c in (*left, *right) if (c in left) != (c in right)]
    return contract(name, a, left, b, "".join(right), "".join(out))


@rule(functional.bilinear)
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Any:
    result = einsum("...i,oij,...j->...o", input1, weight, input2, name="bilinear")
    return result if bias is None else result + bias


@rule(torch.linalg.cross)
def cross(input: Any, other: Any, dim: int | None = -1) -> Any:
    dim = input.shape.index(3) if dim is None else dim
    for x in (input, other):
        apart("cross", x, axes_of(x.ndim, dim))
        if x.shape[dim] != 3:
            raise RuntimeError(f"cross needs vectors of 3 elements, got shape {tuple(x.shape)}")
    return (input * other.roll(-1, dim) - input.roll(-1, dim) * other).roll(-1, dim)


rule(torch.cross, Tensor.cross)(lambda input, other, dim=None: cross(input, other, dim))
