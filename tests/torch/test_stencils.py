"""Bias collapse, against the stored sum in many digits."""

import copy
import pickle

import mpmath as mp
import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

import sigmatower as st
from sigmatower.torch import OMBU, Activation, ActivationSpec, laplacian

F32, F64 = torch.float32, torch.float64
Z = torch.linspace(-3.3, 2.7, 13)[:, None]
OWN = ActivationSpec("own_tanh", torch.tanh)
SHIFTED = ActivationSpec.from_expression("shifted", lambda z: st.sigmoid(z) - 0.5)


def exact(unit, f=mp.tanh, n=0, z=Z):
    terms = list(zip(unit.signs[0].tolist(), unit.biases[0].tolist(), strict=True))
    with mp.workdps(70):
        sums = [sum(s * mp.diff(f, mp.mpf(x) + b, n) for s, b in terms) for x in z[:, 0].tolist()]
    return torch.tensor([float(total) for total in sums], dtype=F64)[:, None]


def assert_near(found, true, share=1e-5):
    assert (found - true).abs().max() <= share * true.abs().max()


def test_a_known_case():
    unit = OMBU(1, K=5, base="tanh", init_delta=0.01)
    assert unit(torch.tensor(-1.0)).item() == pytest.approx(-0.665, abs=0.002)


@pytest.mark.parametrize("delta", [1e-4, 0.01, 0.1, 1.0])
@pytest.mark.parametrize(("dtype", "share"), [(F32, 2e-6), (F64, 1e-10)])
@pytest.mark.parametrize("K", [2, 5, 8])
def test_a_stencil_is_its_sum(K, dtype, share, delta):
    unit = OMBU(1, K, "tanh", 0.3, init_delta=delta, dtype=dtype)
    assert_near(unit(Z.to(dtype)), exact(unit), share)


@pytest.mark.parametrize(
    ("base", "f"),
    [
        ("relu", lambda z: max(z, 0)),
        ("softabs", lambda z: mp.sqrt(z * z + mp.mpf(1e-3) ** 2) - 1e-3),
        ("gelu", lambda z: z * mp.ncdf(z)),
        (SHIFTED, lambda z: mp.tanh(z / 2) / 2),
        (OWN, mp.tanh),
    ],
    ids=["kink", "near a kink", "linear tail", "cancelling", "own function"],
)
def test_other_bases(base, f):
    unit = OMBU(1, 4, base, init_delta=0.01)
    z = torch.cat([Z, torch.linspace(-0.03, 0.03, 13)[:, None]])
    assert_near(unit(z), exact(unit, f, z=z))
    assert unit(torch.tensor(torch.nan)).isnan()


def test_derivatives_in_the_input():
    unit, z = OMBU(1, 5, "tanh", init_delta=0.01), Z.clone().requires_grad_()
    assert_near(torch.autograd.grad(unit(z).sum(), z)[0], exact(unit, n=1))
    curvature = laplacian(unit, Z).view(-1, 1)
    assert_near(curvature, exact(unit, n=2))
    shift = torch.autograd.grad(curvature[4], unit.biases)[0]
    assert_near(shift, exact(unit, n=3)[4] / 5)


def test_a_gradient_in_a_parameter_of_the_base():
    unit = OMBU(1, 5, Activation("smooth_sign", learnable=True), init_delta=0.01)
    unit(Z[8]).backward()
    assert_near(unit.base.beta.grad, exact(unit, lambda z: z * mp.sech(z) ** 2)[8])


@pytest.mark.parametrize("moved", [0, 0.02])
def test_gradients_agree_with_finite_differences(moved):
    base = Activation("smooth_sign", learnable=True).double()
    unit = OMBU(2, 3, base, learnable_signs=True, init_delta=0.1, dtype=F64)
    unit.biases.data[:, 0] += moved
    names = [name for name, _ in unit.named_parameters()]

    def call(z, *parameters):
        return functional_call(unit, dict(zip(names, parameters, strict=True)), z)

    inputs = torch.tensor([0.3, -1.2], dtype=F64, requires_grad=True), *unit.parameters()
    assert gradcheck(call, inputs, check_forward_ad=True)
    assert gradgradcheck(call, inputs)


def by_hand(parameters):
    """The plain loop, which no hook of an optimiser sees."""

    def step():
        for parameter in parameters:
            parameter.data -= 0.01 * parameter.grad

    return type("ByHand", (), {"step": staticmethod(step)})


@pytest.mark.parametrize(
    ("base", "make"),
    [
        ("tanh", lambda p: torch.optim.Adam(p, 0.02, weight_decay=1e-3)),
        ("tanh", lambda p: torch.optim.AdamW(p, 0.02)),
        ("tanh", by_hand),
        (OWN, lambda p: torch.optim.Adam(p, 0.02)),
    ],
    ids=["Adam", "AdamW", "by hand", "own function"],
)
def test_a_collapse_holds_while_it_trains(base, make):
    unit = pickle.loads(pickle.dumps(OMBU(1, 5, base, init_delta=0.01)))
    optimiser = make([unit.biases])
    target = st.get_activation("tanh").fastpath(Z + 0.2, 4)
    for _ in range(150):
        unit.zero_grad()
        (unit(Z) - target).square().mean().backward()
        optimiser.step()
    assert unit.biases.mean().item() == pytest.approx(0.2, abs=1e-3)
    assert_near(unit(Z), target, 2e-3)
    if make is not by_hand:
        assert_near(unit(Z), exact(unit), 1e-4)


def test_a_stencil_that_is_loaded_or_written_by_hand():
    source = OMBU(1, 5, "tanh", init_delta=0.01)
    loaded, written = OMBU(1, 5, "tanh"), OMBU(1, 5, "tanh")
    loaded.load_state_dict(source.state_dict())
    with torch.no_grad():
        written.biases.copy_(source.biases)
        written.signs.copy_(source.signs)
    assert torch.equal(loaded(Z), source(Z)) and torch.equal(written(Z), source(Z))
    source.load_state_dict(OMBU(1, 5, "tanh").state_dict())
    assert torch.equal(source(Z), st.tanh_act(Z))


def test_uneven_biases_are_free_and_do_not_cancel_either():
    unit = OMBU(1, 3, "tanh")
    with torch.no_grad():
        unit.biases.copy_(torch.tensor([-2.0, 0, 1]) / 1024)
        unit.signs.copy_(torch.tensor([1.0, -3, 2]) * 2**18)
    assert_near(unit(Z), exact(unit))
    unit(Z[6]).backward()
    assert_near(unit.biases.grad, unit.signs * (Z[6] + unit.biases).cosh() ** -2)


def test_a_narrower_dtype_gets_its_own_stencil_or_refuses():
    wide = OMBU(1, 5, "tanh", 0.3, init_delta=0.01, dtype=F64)
    loaded = OMBU(1, 5, "tanh")
    loaded.load_state_dict(wide.state_dict())
    for unit in (loaded, nn.Sequential(copy.deepcopy(wide)).float()):
        assert_near(unit(Z), exact(wide), 1e-4)
    with pytest.raises(ValueError, match="float16 cannot hold a stencil of K=5"):
        loaded.half()
    half = OMBU(1, 3, "tanh", init_delta=0.01).half()
    assert_near(half(Z.half()), st.get_activation("tanh").fastpath(Z, 2), 0.01)


@pytest.mark.parametrize(
    "arguments",
    [
        {"K": 5, "init_delta": 0.01, "dtype": torch.float16},
        {"K": 3, "init_delta": 1e-6, "init_bias": 100},
        {"K": 30, "init_delta": 0.5},
        {"K": 9, "init_delta": 1e6},
        {"K": 7, "init_delta": 1e-3, "base": OWN},
    ],
)
def test_a_stencil_that_the_dtype_cannot_hold_is_refused(arguments):
    with pytest.raises(ValueError, match=f"cannot hold .*a stencil of K={arguments['K']}"):
        OMBU(1, **arguments)


def test_a_stencil_compiles_and_exports():
    unit = OMBU(1, 5, "tanh", init_delta=0.01)
    assert torch.equal(torch.compile(unit, fullgraph=True, backend="aot_eager")(Z), unit(Z))
    assert torch.equal(torch.export.export(unit, (Z,)).module()(Z), unit(Z))


@pytest.mark.parametrize("count", [4, 5])
def test_learned_signs_under_weight_decay(count):
    unit = OMBU(1, K=count, base="tanh", init_delta=0.01, learnable_signs=True)
    z, optimiser = (
        torch.tensor([[-1.0], [0.3], [5.0]]),
        torch.optim.SGD([unit.signs], 0.01, weight_decay=0.1),
    )
    before = unit(z).detach()
    for _ in range(4):
        optimiser.zero_grad()
        (0 * unit(z)).sum().backward()
        optimiser.step()
    torch.testing.assert_close(unit(z), 0.999**4 * before, rtol=1e-4, atol=1e-6)
