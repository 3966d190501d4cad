import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sigmatower.torch import gradient, laplacian
from sigmatower.torch.rules import decompositions
from tests.torch.jet.arrays import check_on, fixed, plan_of
from tests.torch.jet.checker import assert_close, check, each, operators, points

WEIGHT = fixed(2, 3).requires_grad_()


@each(
    lambda h: torch.cumulative_trapezoid(h, WEIGHT[0].cumsum(0)),
    lambda h: torch.kron(h, WEIGHT[None]),
    lambda h: torch.inner(h, WEIGHT),
    lambda h: torch.ops.aten.tanh.default(torch.ops.aten.slice.Tensor(h, 2, 1)),
    lambda h: h.clone().masked_scatter_(WEIGHT > 0, h.cos()[:, WEIGHT > 0]),
    lambda h: F.local_response_norm(h, 2) * WEIGHT,
)
def test_an_operation_with_no_rule(function):
    check_on((2, 3), function, weights=[WEIGHT], order=2)


def test_meshgrid():
    def net(x):
        a, b = torch.meshgrid(x[:, 0].sin(), WEIGHT[0], indexing="ij")
        return (a * b + x[:, 1:]).exp()

    check(net, weights=[WEIGHT], order=2)


@each(
    lambda: nn.LSTM(2, 3, 2, batch_first=True, bidirectional=True, proj_size=2),
    lambda: nn.GRU(2, 3, batch_first=True),
    lambda: nn.RNN(2, 3, batch_first=True),
)
def test_recurrent_layers(function):
    torch.manual_seed(0)
    layer = function().double()
    check_on((2, 2), lambda h: layer(h)[0], weights=layer.parameters(), order=2)


@each(nn.LSTMCell, nn.GRUCell, nn.RNNCell)
def test_recurrent_cells(function):
    torch.manual_seed(0)
    cell = function(2, 3).double()

    def net(x):
        state = cell(x.sin(), cell(x))
        return torch.cat(state, 1) if isinstance(state, tuple) else state

    check(net, weights=cell.parameters(), order=2)
    assert len(plan_of(net, points(), operators(2, 2)).stages) == 1


def test_a_later_call_does_not_take_the_operation_apart_again(monkeypatch):
    cell = nn.LSTMCell(2, 3).double()
    laplacian(lambda x: cell(x)[0], points())
    monkeypatch.setattr(decompositions, "_Decomposing", None)
    other = nn.LSTMCell(2, 3).double()
    check(lambda x: other(x)[0], points(seed=1), weights=other.parameters(), order=2)


def test_a_decomposition_that_reads_values_reads_them_at_every_call():
    for rows in [0, 1], [1, 1], [1, 0]:
        index = torch.tensor(rows)
        check(
            lambda x, index=index: torch.take(x.sin(), 2 * torch.arange(5)[:, None] + index),
            order=2,
        )
    for weights in [1.0, 2.0], [3.0, 0.5]:
        spacing = torch.tensor(weights, dtype=torch.float64)
        check(lambda x, spacing=spacing: torch.trapezoid(x.sin(), spacing), order=2)


def test_a_float32_lstm_leaves_its_fast_path():
    layer, x = nn.LSTM(2, 3), points()
    got = laplacian(lambda x: layer(x.expand(2, -1, -1))[0], x.float())
    assert_close(got.double(), laplacian(lambda x: layer.double()(x.expand(2, -1, -1))[0], x), 1e-5)


def test_a_weight_keeps_its_gradient_under_torch_func():
    def loss(weight):
        return laplacian(lambda x: torch.kron(x, weight).tanh(), points()).square().sum()

    weight = fixed(1, 3).requires_grad_()
    assert_close(torch.func.grad(loss)(weight), torch.autograd.grad(loss(weight), weight)[0])


def test_a_decomposition_is_exported():
    class Residual(nn.GRUCell):
        def forward(self, x):
            return laplacian(super().forward, x)

    module, x = Residual(2, 3).double(), points()
    exported = torch.export.export(module, (points(seed=1),), strict=False).module()
    assert_close(exported(x), module(x))


def test_noise_is_drawn_once_for_all_channels():
    def net(x):
        torch.manual_seed(0)
        noise = torch.zeros_like(x)
        noise.uniform_()
        return F.gumbel_softmax(x * noise)

    check(net, order=2)


def test_a_branch_that_torch_chooses_counts_as_a_kink():
    def net(x):
        return torch.ops.aten.threshold_backward(x, x, 0).sin()

    assert gradient(lambda x: net(x).sum(1), points()).ne(0).equal(points() > 0)
    with pytest.raises(NotImplementedError, match=r"threshold_backward.*Dirac"):
        laplacian(net, points())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: torch.fft.rfft(x), "rfft"),
        (lambda x: torch.linalg.eigvals(x[..., None] * x[:, None]), "torch.linalg.eigvals has no"),
        (lambda x: torch.nextafter(x, x + 1), "torch.nextafter has no rule"),
        (lambda x: x.apply_(abs), "apply_ has no rule"),
        (lambda x: x.untyped_storage(), "untyped_storage has no rule"),
        (lambda x: setattr(x, "data", points()), "data.__set__ has no rule"),
        (lambda x: torch.corrcoef(x.T), "in corrcoef, .* mixes"),
        (lambda x: F.mse_loss(x, x.sin()), "in mse_loss, .* mixes"),
    ],
)
def test_an_error_names_what_the_user_called(function, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        laplacian(function, points())


def into(h):
    values, indices = torch.empty_like(h[..., 0]), torch.empty(h.shape[:-1], dtype=torch.long)
    torch.max(h, -1, out=(values, indices))
    return values * indices


@each(
    lambda h: torch.baddbmm(h, batch2=h.sin(), batch1=h.cos()),
    lambda h: torch.baddbmm(batch2=h.sin(), input=h, batch1=h.cos(), beta=2),
    lambda h: torch.logit(h, eps=0.6),
    lambda h: h.diff(n=0, prepend=h.sin()),
    lambda h: h.index_fill(1, torch.tensor([1, 1]), WEIGHT[0, 0]),
    lambda h: h.gather(2, h.argsort(stable=True)),
    lambda h: torch.cat(torch.atleast_2d(h[:, 0], h[:, 1].sin()), 1),
    lambda h: h[:, None].to(memory_format=torch.channels_last).sin(),
    lambda h: torch.inverse(input=h + 3 * torch.eye(2)) * torch.linalg.inv(A=h - 3 * torch.eye(2)),
    lambda h: torch.Tensor.mul(h, 2),
    lambda h: F.hardshrink(h, -0.5),
    lambda h: h * torch.linalg.vector_norm(h.sin(), 0, (1, 2), True),
    lambda h: torch.where(input=h, other=h.sin(), condition=h > 0),
    lambda h: torch.polygamma(input=h + 2, n=2),
    lambda h: torch.sum(x=h, axis=1) * torch.multiply(x1=h, x2=h).mean(axis=2),
)
def test_arguments_are_read_as_torch_reads_them(function):
    check_on((2, 2), function, weights=[WEIGHT], order=1, almost_everywhere=True)


def test_ldexp_with_a_large_whole_exponent():
    check_on((2,), lambda h: torch.ldexp(h * 2.0**-200, torch.tensor([200])), lambda h: h, order=1)


@each(torch.sum, torch.prod, torch.cumsum, torch.cumprod)
def test_a_result_in_whole_numbers_is_a_constant(function):
    check_on(
        (2, 2),
        lambda h: function(3 * h, 2, dtype=torch.int64).view(5, 2, -1) * h,
        lambda h: function(3 * h.detach(), 2, dtype=torch.int64).view(5, 2, -1) * h,
        order=1,
        almost_everywhere=True,
    )


def test_roll_and_repeat_of_a_value_with_no_axes():
    check(lambda x: x[0, 0].sin().roll(1).repeat(()).repeat(2), points(1), order=1)


def test_several_results_are_written_to_out():
    check_on((2, 2), into, lambda h: torch.mul(*h.max(-1)), order=1)
