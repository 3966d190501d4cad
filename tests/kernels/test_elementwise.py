import random

import pytest
import torch
from torch.testing import assert_close

import sigmatower as st
from sigmatower.backends.torch import aten, launch
from sigmatower.backends.torch.op import run
from sigmatower.program.programs import Program, Result, operands
from sigmatower.program.recipes import recipe


@recipe
def sample_program():
    z, a, b, c = operands((0, 2, 0))
    return Program((0, 2, 0), (Result((z * a + b * c * z * z,)), Result((a, z * c), stacked=True)))


def sample_in_torch(z, stack, c):
    z, a, b, c = torch.broadcast_tensors(z, *stack, c)
    return z * a + b * c * z * z, torch.stack([a, z * c])


def random_operands(seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    shape = [pick.choice([1, 2, 3, 17, 40, 67]) for _ in range(pick.randint(1, 3))]
    shape[0] = 0 if seed % 13 == 12 else shape[0]

    def some_axes():
        return [pick.choice([1, n]) for n in shape[pick.randint(0, len(shape)) :]]

    shapes = shape if seed % 4 else some_axes(), [2, *some_axes()], some_axes()
    return [torch.randn(s, dtype=torch.float64).requires_grad_() for s in shapes]


def with_gradients(function, inputs):
    outputs = function(*inputs)
    return *outputs, *torch.autograd.grad(sum(y.sin().sum() for y in outputs), inputs)


def test_any_broadcast_and_its_gradients_stay_inside_their_buffers(guarded):
    for seed in range(60):
        inputs = [guarded(x) for x in random_operands(seed)]
        if seed % 2:  # a stack whose components lie side by side
            inputs[1] = guarded(inputs[1].movedim(0, -1)).movedim(-1, 0)
        ours = with_gradients(lambda *x: run(sample_program().key, x), inputs)
        assert_close(ours, with_gradients(sample_in_torch, inputs), rtol=1e-10, atol=1e-9)


def test_the_portable_path_gives_the_same_gradients():
    key = f"vjp({sample_program().key}, (0, 1, 2), (0, 1))"
    for seed in range(15):
        inputs = [x.detach() for x in random_operands(seed)]
        inputs += [y.cos() for y in sample_in_torch(*inputs)]
        assert_close(aten.as_aten(key, inputs), launch.on_cpu(key, inputs), rtol=1e-10, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["gelu", "tanh", "sin"])
def test_a_value_depends_on_nothing_else(name, dtype, set_threads, guarded):
    torch.manual_seed(0)
    z = (torch.randn(100_003) * 10.0 ** torch.randint(-3, 3, (100_003,))).to(dtype)
    z[::1001] *= 1e2 if dtype == torch.float16 else 1e15
    function = st.get_activation(name).fastpath
    whole = function(guarded(z), 2)
    same = {"rtol": 0, "atol": 0, "equal_nan": True}
    for piece in (slice(1), slice(5, 22), slice(3, None, 7), slice(99_000, None)):
        assert_close(function(guarded(z[piece]), 2), whole[piece], **same)
        assert_close(function(z[piece], 2), whole[piece], **same)
    for threads in (1, 3):
        set_threads(threads)
        assert_close(function(z, 2), whole, **same)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_is_computed_in_float32(dtype):
    z = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_close(st.silu(z), st.silu(z.float()).to(dtype), rtol=0, atol=0, equal_nan=True)


def test_a_sum_over_many_elements_keeps_its_digits():
    tau = torch.tensor(0.5, requires_grad=True)
    st.get_activation("huber", tau=tau).forward(torch.full((3_000_000,), 0.6)).sum().backward()
    assert tau.grad.item() == pytest.approx(3e6 * (torch.tensor(0.6).item() - 0.5), rel=1e-7)
