"""A learned parameter that has left its range acts as its mirror image."""

import pytest
import torch
from torch import nn

import sigmatower as st
from sigmatower.dictionary.tempered import make_soft_leaky_relu_spec, make_swish_spec
from sigmatower.torch import OMBU, Activation, OperatorBlock, laplacian

Z = torch.linspace(-2.9, 3.1, 7, dtype=torch.float64)[:, None]
SPECS = [*map(st.get_activation, st.list_activations())]
SPECS += [make_swish_spec(), make_soft_leaky_relu_spec()]


def refuses(spec, **parameters):
    try:
        spec.with_parameters(**parameters)
    except ValueError:
        return True
    return False


BOUNDED = [(s, name) for s in SPECS for name in s.parameters if refuses(s, **{name: 0.0})]
BOUNDED += [(st.get_activation(name), "lambd") for name in ("softshrink", "hardshrink")]
each = pytest.mark.parametrize(("spec", "name"), BOUNDED, ids=[s.name for s, _ in BOUNDED])


@each
def test_past_zero(spec, name):
    module, inside = (Activation(spec, name, dtype=torch.float64) for _ in range(2))
    getattr(module, name).data.fill_(-0.7)
    getattr(inside, name).data.fill_(0.7)
    true = spec.with_parameters(**{name: 0.7})(Z)
    assert torch.equal(module(Z), true) and torch.equal(module.spec(Z), true)
    assert module.spec.parameters[name] == 0.7
    slopes = [torch.autograd.grad(m(Z).sum(), getattr(m, name))[0] for m in (module, inside)]
    assert slopes[0] == -slopes[1]


@each
def test_at_zero(spec, name):
    module = Activation(spec, name)
    getattr(module, name).data.zero_()
    y = module(torch.tensor([-2.0, 0, 2]))
    assert y.isfinite().all() and torch.autograd.grad(y.sum(), getattr(module, name))[0].isfinite()


def test_softabs_trained_towards_abs():
    module, z = Activation("softabs", learnable=True), torch.tensor([2.0])
    optimiser = torch.optim.Adam(module.parameters())
    for _ in range(10):
        optimiser.zero_grad()
        (z - module(z)).backward()
        assert module.eps.grad.abs().item() == pytest.approx(1, abs=2e-3)
        optimiser.step()
        assert module(z).item() == pytest.approx(2, abs=2e-3)


def test_limits_that_have_crossed():
    module = Activation("hardtanh", learnable=True)
    module.load_state_dict({"min_val": torch.tensor(0.5), "max_val": torch.tensor(-2.0)})
    assert torch.equal(module(Z), Z.clamp(-2, 0.5))
    assert module.spec.parameters == {"min_val": -2, "max_val": 0.5}


def test_units_blocks_specs_and_networks():
    def results(trained):
        eps = nn.Parameter(torch.tensor([1.0], dtype=torch.float64))
        spec = st.get_activation("softabs", eps=eps)
        modules = [OMBU(1, 3, spec), OMBU(1, 3, spec, init_delta=0.01), spec]
        modules += [OperatorBlock(op, spec) for op in ("grad", "band", "integral")]
        eps.data.fill_(trained)
        return torch.stack([m(Z) for m in modules] + [laplacian(modules[0], Z).view_as(Z)])

    assert torch.equal(results(-0.3), results(0.3))


def test_celu_may_start_below_zero():
    module = Activation(st.get_activation("celu", alpha=-0.5), learnable=True)
    torch.testing.assert_close(module(Z), nn.functional.celu(Z, -0.5))
