import mpmath
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sigmatower as st
from sigmatower.torch import OMBU, Activation, OperatorBlock, cmbLinear, derivatives, laplacian
from tests.torch.jet.checker import assert_close, bent, check, check_tower, each, points


@each(
    *(nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.SiLU(inplace=True), nn.Mish(), nn.GELU()),
    *(nn.GELU("tanh"), nn.Softplus(), nn.Softplus(30), nn.LogSigmoid(), nn.Tanhshrink()),
    *(nn.GLU(), F.tanh, F.sigmoid, torch.special.expit, torch.sigmoid_),
)
def test_a_smooth_activation(function):
    def reference(x):  # an in-place SiLU has no second derivative in torch
        return (F.silu if isinstance(function, nn.SiLU) else function)(3 * bent(x))

    check(lambda x: function(3 * bent(x)), reference=reference)


def hardsigmoid(z):
    return (z / 6 + 0.5).clamp(0, 1)


@pytest.mark.parametrize(
    ("function", "max_order"),
    [
        *[(f, 0) for f in (nn.Hardshrink(0.7), nn.Threshold(0.5, -1.0), nn.Softplus(threshold=1))],
        *[(f, 1) for f in (nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(0.2), nn.SELU())],
        *[(f, 1) for f in (nn.Hardtanh(-2, 1), nn.Hardswish(), nn.Hardsigmoid(), nn.ELU(0.5))],
        *[(f, 1) for f in (nn.Softshrink(0.7), nn.RReLU().eval(), nn.Threshold(0.5, 0.5))],
        *[(f, 1) for f in (torch.relu, torch.relu_, F.leaky_relu_, nn.PReLU(2).double())],
        *[(f, 2) for f in (nn.ELU(), nn.CELU(0.5), nn.Softsign())],
    ],
    ids=lambda f: getattr(f, "__name__", repr(f)),
)
def test_a_kinked_activation(function, max_order):
    plain = hardsigmoid if isinstance(function, nn.Hardsigmoid) else function
    options = {
        "x": points(12),
        "reference": lambda x: plain(8 * bent(x)),
        "weights": list(function.parameters()) if isinstance(function, nn.Module) else [],
        "tolerance": 1e-7,  # torch holds some parameters in float32
    }
    check(lambda x: function(8 * bent(x)), almost_everywhere=True, **options)
    d = st.partials(2)[0]
    derivatives(function, points(), [d**max_order])
    with pytest.raises(NotImplementedError, match=f"up to order {max_order}.*almost_everywhere"):
        derivatives(function, points(), [d ** (max_order + 1)])


def test_the_laplacian_of_a_relu_network():
    net = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1))
    with pytest.raises(NotImplementedError, match=r"relu.*tanh, GELU, SiLU.*ReLU"):
        laplacian(net, torch.rand(4, 2))
    assert not laplacian(net, torch.rand(4, 2), almost_everywhere=True).any()


def test_prelu_has_its_slopes_on_axis_one():
    slopes = torch.tensor([0.1, -0.4], dtype=torch.float64, requires_grad=True)
    check(lambda x: F.prelu(x[:, :, None] * x[:, None], slopes), order=1, weights=[slopes])


@pytest.mark.parametrize(
    ("function", "exact", "at"),
    [
        (F.silu, lambda z: z / (1 + mpmath.exp(-z)), [-60.0, 40.41]),
        (F.gelu, lambda z: z * mpmath.ncdf(z), [-10.0, 9.0]),
        (F.softplus, lambda z: mpmath.log1p(mpmath.exp(z)), [-60.0, 19.0]),
        (F.logsigmoid, lambda z: -mpmath.log1p(mpmath.exp(-z)), [-60.0, 60.0]),
    ],
)
def test_tails(function, exact, at):
    check_tower(function, exact, at)


def test_the_dictionary_on_jets():
    gaussian = st.get_activation("gaussian")
    check(lambda x: st.gelu(bent(x)), reference=lambda x: F.gelu(bent(x)))
    check(lambda x: gaussian.tower(x, 1)[1], reference=lambda x: -x * torch.exp(-x * x / 2))


def test_an_order_of_the_dictionary_counts_towards_a_kink():
    huber = st.get_activation("huber")
    with pytest.raises(NotImplementedError, match=r"huber.*order 3"):
        laplacian(huber.derivative, points())
    assert not laplacian(lambda x: huber.derivative(x, almost_everywhere=True), points()).any()


def test_a_parameter_that_depends_on_the_point():
    snake = st.get_activation("snake")
    check(
        lambda x: snake.with_parameters(alpha=2 + x)(bent(x)),
        reference=lambda x: bent(x) + ((2 + x) * bent(x)).sin() ** 2 / (2 + x),
    )


def test_a_multi_bias_unit():
    unit = OMBU(2, K=3, base="tanh", learnable_signs=True).double()
    nn.init.normal_(unit.biases, generator=torch.Generator().manual_seed(0))
    check(
        lambda x: unit(bent(x)),
        reference=lambda x: (unit.signs * (bent(x)[..., None] + unit.biases).tanh()).sum(-1),
        weights=unit.parameters(),
    )


@each(
    lambda: OperatorBlock("grad", "tanh", 2),
    lambda: OperatorBlock("band", "sigmoid", 2),
    lambda: OperatorBlock("integral", "sigmoid", 2),
    lambda: Activation("snake"),
    lambda: cmbLinear(2, 3),
)
def test_blocks(function):
    torch.manual_seed(0)
    block = function().double()
    check(lambda x: block(bent(x)), weights=block.parameters())
    assert_close(derivatives(block, points(), [1])[0], block(points()))
