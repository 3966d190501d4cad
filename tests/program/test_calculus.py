"""Seeded random expressions: both modes of differentiation against torch's."""

import pickle
import random

import pytest
import torch
from torch.testing import assert_close

from sigmatower.backends.torch.op import run
from sigmatower.dictionary.proximal import huber
from sigmatower.formulas.smooth import tanh
from sigmatower.program.programs import Program, Result, derivative, operands
from sigmatower.program.recipes import build, recipe
from sigmatower.program.values import Value, select, sqrt

# Each step, over symbolic values and over tensors.
STEPS = [
    2 * (lambda a, b: a * b - a,),
    2 * (lambda a, b: a / (2 + b * b),),
    2 * (lambda a, b: 0.5 - abs(a) + b**3,),
    (lambda a, b: sqrt(1 + a * a), lambda a, b: (1 + a * a).sqrt()),
    (lambda a, b: select(a > 0.1, -a, b), lambda a, b: torch.where(a > 0.1, -a, b)),
    (lambda a, b: tanh(a, 1), lambda a, b: 1 / a.cosh() ** 2),
    (lambda a, b: huber(a, 1, 0.1 + b * b), lambda a, b: a.clamp(-0.1 - b * b, 0.1 + b * b)),
]


def expression(seed, x, y):
    pick, values = random.Random(seed), [x, y]
    for _ in range(6):
        step = pick.choice(STEPS)[not isinstance(x, Value)]
        values.append(step(values[-1], pick.choice(values)))
    return values[-1] + x * y


@recipe
def random_program(seed):
    return Program((0, 0), (Result((expression(seed, *operands((0, 0))),)),))


@pytest.mark.parametrize("seed", range(8))
def test_second_derivatives_match_torch(seed):
    def ours(point):
        return run(random_program(seed).key, list(point))[0].sum()

    point = (
        torch.rand(2, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) - 0.5
    )
    expected = torch.func.hessian(lambda p: expression(seed, *p).sum())(point)
    assert_close(torch.func.hessian(ours)(point), expected)
    assert_close(torch.func.jacrev(torch.func.jacfwd(ours))(point), expected)


def test_a_key_rebuilds_its_object_and_runs_no_other_code():
    program = derivative(tanh, 3)
    assert program.key == "derivative(tanh, 3)"
    assert build("derivative(tanh,3)") is program is pickle.loads(pickle.dumps(program))
    with pytest.raises(LookupError, match="print"):
        build("print(1)")
