"""Chains made by hand and at random, each beside the same steps in plain torch operations."""

import math
import random

import numpy as np
import torch
from torch.testing import assert_close

from sigmatower.backends.torch import fused
from sigmatower.kernels.chain import Apply, Gather, Linear, Slot, Step, Unstack, keyed
from sigmatower.kernels.stepwise import shape_of
from sigmatower.program.programs import Program, Result, operand
from sigmatower.program.recipes import recipe
from sigmatower.program.values import as_value, sqrt

# Component k of a result, from the components of two operands: for symbols and tensors alike.
FORMS = {
    "product": lambda k, a, b, root: a[k % len(a)] * b[0] + a[0] * b[k % len(b)],
    "bounded": lambda k, a, b, root: (a[k % len(a)] + b[-1]) / root(1 + a[0] * a[0]),
    "second": lambda k, a, b, root: b[-1] if k % 2 == 0 else 0.5,
    "root": lambda k, a, b, root: root(a[0]) * b[0] if k == 0 else b[0] / root(a[0]),
}


@recipe
def sample_program(form: str, first: int, second: int, size: int) -> Program:
    a, b = operand(0, first), operand(1, second)
    values = tuple(as_value(FORMS[form](k, a, b, sqrt)) for k in range(size or 1))
    return Program((first, second), (Result(values, size > 0),))


class Builder:
    """Writes a chain, and beside it the same steps on float64 tensors of (size, rows, width)."""

    def __init__(self, dtype="float64"):
        self.dtype, self.inputs, self.made, self.steps, self.functions = dtype, [], [], [], []

    def slot(self, name):
        return self.inputs[name] if name >= 0 else self.made[~name]

    def input(self, size, width, per_row, dtype=None):
        self.inputs.append(Slot(size, width, per_row, dtype or self.dtype))
        return len(self.inputs) - 1

    def step(self, op, inputs, size, width, function):
        self.made.append(Slot(size, width, any(self.slot(i).per_row for i in inputs), self.dtype))
        self.steps.append((op, inputs))
        self.functions.append(function)
        return -len(self.made)

    def linear(self, x, weight, inputs, outputs, transposed=False):
        def function(x, w):
            w = w.reshape(inputs, outputs) if transposed else w.reshape(outputs, inputs).T
            return (x.unflatten(2, (-1, inputs)) @ w).flatten(2)

        size, width, _, _ = self.slot(x)
        op = Linear(inputs, outputs, transposed)
        return self.step(op, (x, weight), size, width // inputs * outputs, function)

    def apply(self, form, inputs, shapes, size, axes=(), reduction="sum"):
        def function(*given):
            pairs = zip(given, shapes, strict=True)
            a, b = (x.reshape(*x.shape[:2], *shape) for x, shape in pairs)
            zero = a.new_zeros(torch.broadcast_shapes(a.shape[1:], b.shape[1:]))
            y = torch.stack([zero + FORMS[form](k, a, b, torch.sqrt) for k in range(size or 1)])
            if dims := [2 + axis for axis in axes]:
                y = y.sum(dims, True) if reduction == "sum" else y.detach().amax(dims, True)
            return y.flatten(2)

        program = sample_program(form, *(self.slot(i).size for i in inputs), size)
        width = math.prod(n for i, n in enumerate(np.broadcast_shapes(*shapes)) if i not in axes)
        return self.step(Apply(program, shapes, axes, reduction), inputs, size, width, function)

    def gather(self, inputs, index):
        def function(*given):
            return torch.cat([*given, torch.zeros_like(given[0][..., :1])], 2)[..., index]

        return self.step(
            Gather(tuple(index)), inputs, self.slot(inputs[0]).size, len(index), function
        )

    def unstack(self, x):
        size, width, _, _ = self.slot(x)
        return self.step(
            Unstack(), (x,), 0, (size or 1) * width, lambda x: x.permute(1, 2, 0).flatten(1)[None]
        )

    def finish(self, outputs, singular=False):
        def number(name):
            return name if name >= 0 else len(self.inputs) + ~name

        listed = [
            Step(op, tuple(map(number, given)), number(~i))
            for i, (op, given) in enumerate(self.steps)
        ]
        chain = keyed(self.inputs + self.made, listed, list(map(number, outputs)), singular)

        def reference(arrays, rows):
            pairs = zip(arrays, self.inputs, strict=True)
            values = [x.double().reshape(slot.size or 1, -1, slot.width) for x, slot in pairs]
            for step, function in zip(listed, self.functions, strict=True):
                values.append(function(*(values[i] for i in step.inputs)))
            return [values[i].reshape(shape_of(chain.slots[i], rows)) for i in chain.outputs]

        return chain, reference


def random_chain(seed):
    pick = random.Random(seed)
    b, size = Builder(pick.choice(["float32", "float64"])), pick.choice([0, 1, 3])
    names = [b.input(size, pick.choice([1, 2, 6, 12]), per_row) for per_row in (False, True)]

    def divisor(n):
        return pick.choice([d for d in range(1, n + 1) if n % d == 0] + [n])

    def having(width, fits=lambda slot: True):
        return [i for i in names if b.slot(i).width == width and fits(b.slot(i))]

    for _ in range(pick.randint(3, 9)):
        x = pick.choice(names + names[-1:] * 3)
        own, kind = b.slot(x), pick.choice("lllaaaggu")
        if kind == "l":
            inputs = divisor(own.width)
            outputs = pick.choice([1, 2, 3] if inputs < own.width else [1, 5, 12, 18, 40])
            count = inputs * outputs
            weight = b.input(0, count + 2, False)
            order = pick.choice(
                [range(count), range(2, count + 2), pick.sample(range(count), count)]
            )
            known = having(count, lambda slot: not (slot.size or slot.per_row))
            weight = pick.choice(known) if known else b.gather((weight,), list(order))
            names += weight, b.linear(x, weight, inputs, outputs, pick.random() < 0.3)
        elif kind == "a":
            n = divisor(own.width)
            shape = n, own.width // n, 1
            other = tuple(pick.choice([1, k, k]) for k in (*shape[:2], 3 if own.width < 20 else 1))
            known = having(math.prod(other))
            fresh = pick.choice([0, size]), math.prod(other), pick.random() < 0.3
            y = (
                pick.choice(known)
                if known
                else b.input(*fresh, None if fresh[2] else pick.choice([None, "float64"]))
            )
            pairs = pick.sample([(x, shape), (y, other)], 2)
            axes = tuple(i for i in range(3) if pick.random() < 0.2)
            form, reduction = (
                pick.choice(["product", "bounded", "bounded", "second"]),
                pick.choice(["sum"] * 3 + ["max"]),
            )
            names.append(
                b.apply(
                    form, *zip(*pairs, strict=True), pick.choice([0, size, size]), axes, reduction
                )
            )
        elif kind == "g":
            alike = [i for i in names if b.slot(i)[::2] == own[::2]]
            inputs = (x, *pick.choices(alike, k=pick.choice([0, 0, 1, 2])))
            total = sum(b.slot(i).width for i in inputs)
            grid = np.arange(total).reshape(divisor(total), -1)
            scattered = pick.choices(range(-1, total), k=pick.choice([4, 9, 24]))
            index = pick.choice([grid, grid.T, grid[:, ::2], grid[-2:, -2:].T, np.array(scattered)])
            names.append(b.gather(inputs, index.ravel().tolist()[:60]))
        else:
            names.append(b.unstack(x))
    names.append(
        b.apply(
            "bounded",
            (names[-1], 1),
            ((b.slot(names[-1]).width, 1), (1, b.slot(1).width)),
            size,
            (1,),
        )
    )
    outputs = {names[-1], *pick.choices([i for i in names if i < 0], k=2)}
    return b.finish(sorted(outputs), pick.random() < 0.3)


def random_arrays(chain, rows, seed=0):
    torch.manual_seed(seed)
    return [
        (0.5 * torch.randn(shape_of(slot, rows), dtype=getattr(torch, slot.dtype))).requires_grad_(
            bool(torch.rand(()) < 0.8)
        )
        for slot in chain.slots[: len(chain.inputs)]
    ]


def gradients(outputs, arrays, seeds, **options):
    wanted = [x for x in arrays if x.requires_grad]
    terms = [(y * g).sum() for y, g in zip(outputs, seeds, strict=True) if g is not None]
    total = sum(terms) + sum(0 * x.sum() for x in wanted)
    return torch.autograd.grad(total, wanted, **options) if wanted else ()


def run_fused(chain, arrays, rows):
    return fused.run(chain, arrays, rows, tuple(i for i, x in enumerate(arrays) if x.requires_grad))


def assert_near(found, expected, chain):
    eps = max(np.finfo(slot.dtype).eps for slot in chain.slots)
    for ours, theirs in zip(found, expected, strict=True):
        bound = 500 * eps * max(theirs.abs().max().item(), 1)
        assert_close(ours.double(), theirs.double(), rtol=0, atol=bound)


def network(width=12, singular=False, form="bounded"):
    """Inputs: points, slopes that the first layer maps too, and two weights."""
    b = Builder()
    x, slopes = b.input(0, 2, True), b.input(2, 2, False)
    first, second = b.input(0, 2 * width, False), b.input(0, 3 * width, False)
    mapped = b.linear(x, first, 2, width), b.linear(slopes, first, 2, width)
    y = b.linear(b.apply(form, mapped, ((width,), (width,)), 2), second, width, 3)
    return b.finish([b.gather((b.unstack(y),), [5, 0, 3, -1, 3, 1, 2]), y, mapped[1]], singular)
