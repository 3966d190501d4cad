"""A later call repeats what the rules gave, and must still see whatever has changed."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sigmatower as st
from sigmatower.torch import derivatives, gradient, laplacian, rule
from sigmatower.torch.jet.registry import RULES, SECTIONS
from tests.torch.jet.checker import assert_close, check, each, points


def weight(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


@pytest.fixture
def restored_rules():
    before = {operation: (RULES[operation], SECTIONS[operation]) for operation in RULES}
    yield
    for operation, (apply, section) in before.items():
        if RULES[operation] is not apply:
            rule(operation, section=section)(apply)


def test_a_second_call_asks_no_rule(restored_rules):
    asked, own = [], RULES[F.linear]
    rule(F.linear, section="any")(lambda *args: asked.append(1) or own(*args))
    nets = [nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double() for _ in range(2)]
    for net in nets:
        check(net, order=2)
    assert len(asked) == 2


def test_a_rule_of_the_user_runs_every_time(restored_rules):
    scale = [1.0]
    laplacian(lambda x: F.glu(x.sin()), points())
    rule("sigmoid")(lambda input: scale[0] * input)
    for scale[0] in (1.0, 2.0, 3.0):
        got = gradient(F.glu, points())  # whose own rule calls sigmoid
        assert_close(got, scale[0] * points().flip(1))


def test_so_does_a_function_that_takes_part_in_torch_function():
    scale = [1.0]
    scaled = torch.overrides.wrap_torch_function(lambda x: (x,))(lambda x: x * scale[0])
    for scale[0] in (1.0, 2.0, 3.0):
        assert_close(gradient(lambda x: scaled(x).sum(1), points()), scale[0] + 0 * points())


@each(
    lambda x, a, b: F.linear(x, a, b[0]).sin(),
    lambda x, a, b: F.linear(F.linear(x, a).tanh(), b),
    lambda x, a, b: torch.addcmul(x.sin(), x @ a, b[1]),
    lambda x, a, b: torch.lerp(x.sin(), a[0], b[1]) ** 2,
    lambda x, a, b: torch.where(a[0] > 0, x.sin(), x @ b),
    lambda x, a, b: x.exp() ** a[0, 0].detach().round(),
    lambda x, a, b: x.sin()[:, (a[0] > b[0]).long()],
    lambda x, a, b: torch.cat([x.sin(), a[:1].expand(len(x), 2)], 1) ** 2,
)
def test_other_tensors_and_shared_ones(function):
    for seed in range(6):
        a = weight(2, 2, seed=seed)
        b = a if seed % 3 == 1 else weight(2, 2, seed=10 + seed).requires_grad_(seed < 4)
        check(lambda x, a=a, b=b: function(x, a, b), order=2, weights=[a, b])


def test_other_numbers():
    for a, b in (2.0, 3.0), (2.0, 2.0), (3.0, 2.0), (2, 3.0), (2.0, 3.0):
        check(lambda x, a=a, b=b: (a * x).sin() * b + x**a, order=2)
    for zero in 0.0, -0.0, 0.0:
        (y,) = derivatives(lambda x, zero=zero: x.exp() / zero, points(), [1])
        assert torch.equal(y, points().exp() / zero)


def test_a_bound_that_becomes_zero():
    (d,), x = st.partials(1), points(columns=1)

    def cubed(bound):
        return derivatives(lambda x: torch.maximum(x, x.new_tensor(bound).detach()) ** 3, x, [d**2])

    with pytest.raises(NotImplementedError, match="Dirac"):
        cubed(0.5)
    assert_close(cubed(0.0)[0], 6 * x.relu())


def test_repeated_views_share_their_storage():
    def net(x):
        y = x.sin()
        first, second = y.view(-1, 2).chunk(2, 1)
        same, copy = y.contiguous(), y.clone()
        first += 1
        y *= 2
        return first * second.clone() + same * copy

    check(net, order=2, reference=lambda x: _without_updates(x.sin()))


def _without_updates(y):
    new = 2 * (y + y.new_tensor([1, 0]))
    return new[:, :1] * new[:, 1:] + new * y


def test_each_call_draws_its_own_dropout():
    first, second = (gradient(lambda x: F.dropout(x).sum(1), points(50)) for _ in range(2))
    assert not torch.equal(first, second)


def test_the_guards_hold_in_a_repeated_call():
    x, w = points().requires_grad_(), weight(5, 2)

    def without_gradients(z):
        with torch.no_grad():
            return z * w

    def under_autocast(z):
        with torch.autocast("cpu"):
            return F.linear(z, w.float())

    for _ in range(2):
        laplacian(lambda z: z * w, x)
        laplacian(under_autocast, x)
    with pytest.raises(RuntimeError, match="uses the outer x"):
        laplacian(lambda z: z * x, x)
    with pytest.raises(RuntimeError, match="gradients switched off"):
        laplacian(without_gradients, x)
    with pytest.raises(RuntimeError, match="one dtype"):
        laplacian(lambda z: F.linear(z, w.float()), x)
    w.untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="storage"):
        laplacian(lambda z: z * w, x)


def test_a_weight_that_changes_after_its_use():
    w = weight(2)

    def net(x):
        y = x * w
        w.data.mul_(2)
        return (y + x * w).sum(1)

    for _ in range(3):
        before = w.detach().clone()
        assert_close(gradient(net, points()), 3 * before.expand(5, 2))
