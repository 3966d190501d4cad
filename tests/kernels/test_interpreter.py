import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sigmatower as st
from sigmatower.backends.torch.op import run
from sigmatower.dictionary.windows import window
from sigmatower.kernels.cpu import elementwise, evaluation
from sigmatower.program.programs import Program, Result, derivative, operand, tower, vjp
from sigmatower.program.recipes import build, recipe

WIDTH = evaluation.WIDEST // 2 + 1


def results(program, arrays):
    launch = elementwise.Launch(program, [x.shape for x in arrays], [x.dtype.name for x in arrays])
    outputs = [np.empty(placed.shape, arrays[0].dtype) for placed in launch.layout.results]
    launch(*(x.ctypes.data for x in (*arrays, *outputs)))
    return launch._kernel.scratch, outputs


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: tower(build("sin"), 2),
        lambda: tower(build("softplus"), 4),
        lambda: derivative(window(build("gelu")), 1),
        lambda: vjp(derivative(window(build("cos")), 0), (0, 1), (0,)),
        lambda: vjp(derivative(build("power"), 1), (0, 1), (0,)),
    ],
)
def test_a_table_gives_the_bits_of_unrolled_code(make, dtype, monkeypatch):
    program, random = make(), np.random.default_rng(0)
    arrays = [random.normal(size=1003) * 10.0 ** random.integers(-4, 2) for _ in program.sizes]
    arrays[0][::97] = 1e14, -3e6, np.inf, -np.inf, np.nan, 0.0, -0.0, 1e-40, 40, -40, 1
    arrays = [x.astype(dtype) for x in arrays]
    monkeypatch.setattr(elementwise, "_compile", elementwise._compile.__wrapped__)
    none, unrolled = results(program, arrays)
    monkeypatch.setattr(evaluation, "LONGEST", 0)
    some, interpreted = results(program, arrays)
    assert some > none == 0
    np.testing.assert_array_equal(interpreted, unrolled)


@recipe
def wide_program():
    (z,), stack = operand(0), operand(1, WIDTH)
    return Program((0, WIDTH), (Result(tuple(st.tanh_act(z) * c * c for c in stack), True),))


@pytest.mark.parametrize("shape", [(), (45,), (3, 1), (3, 45)])
def test_a_wide_program_and_its_gradients_stay_inside_their_buffers(shape, guarded, set_threads):
    set_threads(2)
    torch.manual_seed(0)
    z, stack = (torch.randn(s).double().requires_grad_() for s in ((3, 45), (WIDTH, *shape)))
    inputs = guarded(z), guarded(stack)
    (ours,) = run(wide_program().key, inputs)
    theirs = z.tanh() * stack.reshape(WIDTH, *[1] * (2 - len(shape)), *shape) ** 2
    assert_close(ours, theirs)
    gradients = torch.autograd.grad(ours.sin().sum(), inputs)
    assert_close(gradients, torch.autograd.grad(theirs.sin().sum(), (z, stack)))
