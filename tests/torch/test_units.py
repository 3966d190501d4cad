import copy
import io
import math
import pickle

import mpmath
import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.func import functional_call

import sigmatower as st
from sigmatower.core import registry
from sigmatower.torch import OMBU, Activation, ActivationSpec, OperatorBlock, laplacian

OWN_TANH = ActivationSpec("own_tanh", torch.tanh)
OWN_EXP = ActivationSpec("own_exp", torch.exp)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def awkward(dtype):
    limits = torch.finfo(dtype)
    edges = [0.0, limits.tiny / 4, limits.tiny, 1e-20, 0.5, 11.0, 88.5, 709.5, limits.max]
    z = torch.cat([torch.tensor(edges, dtype=dtype), 4 * torch.randn(291).to(dtype)])
    return torch.cat([z, -z]).view(-1, 3)


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def scrambled(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.2 * torch.rand_like(parameter)
    return module


@pytest.mark.parametrize("K", [1, 2, 3, 4, 5, 6, 9])
@pytest.mark.parametrize("base", ["tanh", "exp", OWN_TANH, OWN_EXP], ids=str)
def test_fresh_unit_is_its_base_for_every_k(base, K):
    unit, z = OMBU(3, K, base), awkward(torch.float32)
    assert unit.biases.shape == unit.signs.shape == (3, K)
    assert unit.signs.sum(1).tolist() == [1, 1, 1]
    assert same_bits(unit(z), st.get_activation(base).forward(z))


@pytest.mark.parametrize("name", st.list_activations())
def test_fresh_unit_is_its_base_for_every_entry(name):
    z = awkward(torch.float32)
    assert same_bits(OMBU(3, 4, name)(z), st.get_activation(name).forward(z))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("base", ["relu", "sigmoid", OWN_TANH], ids=str)
def test_fresh_unit_is_its_base_in_every_precision(base, dtype):
    z, unit = awkward(dtype), OMBU(3, 6, base)
    assert same_bits(unit(z), st.get_activation(base).forward(z))
    assert same_bits(unit.to(dtype)(z), st.get_activation(base).forward(z))


@pytest.mark.parametrize("axis", [-1, 0, 1, -2])
@pytest.mark.parametrize("base", ["tanh", OWN_TANH], ids=str)
def test_value_and_gradients_are_those_of_the_sum(base, axis):
    z = torch.randn(5, 6, 40, dtype=torch.float64, requires_grad=True)
    unit = OMBU(z.shape[axis], 4, base, 0.25, learnable_signs=True, channel_axis=axis).double()
    for _ in ("tied", "apart"):
        terms = unit.signs * torch.tanh(z.movedim(axis, -1)[..., None] + unit.biases)
        expected, inputs = terms.sum(-1).movedim(-1, axis), [z, unit.biases, unit.signs]
        seed = torch.randn_like(z)
        torch.testing.assert_close(unit(z), expected)
        torch.testing.assert_close(
            torch.autograd.grad(unit(z), inputs, seed), torch.autograd.grad(expected, inputs, seed)
        )
        scrambled(unit)


@pytest.mark.parametrize("shape", [(3,), (1, 3), (0, 3), (7, 3), (9000, 3), (7, 1)], ids=str)
@pytest.mark.parametrize("again", [False, True])
def test_gradients_at_every_size(shape, again):
    unit = scrambled(OMBU(shape[-1], 3, "tanh", learnable_signs=True, dtype=torch.float64))
    z = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    expected, inputs = (
        (unit.signs * (z[..., None] + unit.biases).tanh()).sum(-1),
        [z, unit.biases, unit.signs],
    )
    found = [torch.autograd.grad(y.sum(), inputs, create_graph=again) for y in (unit(z), expected)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("K", [2, 3, 4, 7])
@pytest.mark.parametrize("base", ["sigmoid", "relu", OWN_TANH], ids=str)
def test_adam_separates_all_biases(base, K):
    unit, z = OMBU(1, K, base), torch.linspace(-3, 3, 200)[:, None]
    optimiser = torch.optim.Adam(unit.parameters(), 0.01)
    for _ in range(30):
        optimiser.zero_grad()
        (unit(z) - torch.sin(2 * z)).square().mean().backward()
        optimiser.step()
    assert unit.biases.sort().values.diff().min() > 1e-3


@pytest.mark.parametrize("K", [2, 3, 4, 5])
def test_collapse_converges_quadratically(K):
    z = torch.linspace(-2, 2, 9, dtype=torch.float64)[:, None]
    errors = []
    for delta in (0.08, 0.04, 0.02):
        # Made in float32: the stencil must not carry that rounding into float64.
        unit = OMBU(1, K, "tanh", init_bias=0.3, init_delta=delta).double()
        limit = unit.analytic_derivative(z)
        errors.append((unit(z) - limit).abs().max().item())
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.03)
    assert errors[1] / errors[2] == pytest.approx(4, rel=0.03)
    true = [float(mpmath.diff(mpmath.tanh, x + 0.3, K - 1)) for x in z.flatten().tolist()]
    assert limit.flatten().tolist() == pytest.approx(true, abs=1e-5)


MODULES = {
    "unit": lambda: OMBU(3, 3, "gelu", learnable_signs=True),
    "unit with a learned base": lambda: OMBU(3, 2, Activation("huber", learnable=True)),
    "laplacian": lambda: OperatorBlock("laplacian", "tanh", 3),
    "band": lambda: OperatorBlock("band", "sigmoid", 3),
    "activation": lambda: Activation(st.get_activation("huber", tau=torch.rand(3) + 1), True),
}
each_module = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)


@each_module
def test_derivatives_agree_with_finite_differences(make):
    module = scrambled(make().double())
    names = [name for name, _ in module.named_parameters()]

    def call(z, *parameters):
        return functional_call(module, dict(zip(names, parameters, strict=True)), z)

    inputs = (torch.randn(2, 3, dtype=torch.float64, requires_grad=True), *module.parameters())
    assert gradcheck(call, inputs, check_forward_ad=True)
    assert gradgradcheck(call, inputs)


def test_sixth_derivative_by_nested_backward():
    unit = scrambled(OMBU(1, 3, "tanh", dtype=torch.float64))
    z = torch.tensor([0.4], dtype=torch.float64, requires_grad=True)
    y = unit(z)
    for _ in range(6):
        (y,) = torch.autograd.grad(y, z, create_graph=True)
    terms = zip(unit.signs[0].tolist(), unit.biases[0].tolist(), strict=True)
    true = sum(s * mpmath.diff(mpmath.tanh, 0.4 + b, 6) for s, b in terms)
    assert y.item() == pytest.approx(float(true), rel=1e-12)


@each_module
def test_only_the_input_is_saved(make):
    z, saved = torch.randn(500, 3, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        make()(z)
    assert [x.data_ptr() for x in saved if x.numel() > 9] == [z.data_ptr()]


@each_module
def test_copies_are_equal_and_independent(make):
    module, z = scrambled(make()), 2 * torch.randn(7, 3)
    expected, file = module(z), io.BytesIO()
    torch.save(module.state_dict(), file)
    loaded = make()
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), loaded]
    scrambled(module)
    for other in copies:
        assert torch.equal(other(z), expected)
        assert not torch.equal(scrambled(other)(z), expected)
    assert module.to("meta", torch.float64)(z.to("meta", torch.float64)).shape == z.shape


@each_module
def test_transforms_and_export(make):
    module, z = scrambled(make()), torch.randn(4, 3)
    torch.testing.assert_close(torch.vmap(module)(z), module(z))
    torch.testing.assert_close(torch.export.export(module, (z,)).module()(z), module(z))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad(f(z).sum(), module.parameters()) for f in (compiled, module)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "make", [*MODULES.values(), lambda: OMBU(3, 3, OWN_TANH)], ids=[*MODULES, "own function"]
)
def test_laplacian_of_a_network(make):
    net = scrambled(nn.Sequential(nn.Linear(2, 3), make(), nn.Linear(3, 1)).double())
    x, h = torch.randn(5, 2, dtype=torch.float64), 1e-4
    steps = h * torch.eye(2, dtype=torch.float64)
    expected = sum(net(x + step) - 2 * net(x) + net(x - step) for step in steps) / h**2
    torch.testing.assert_close(laplacian(net, x).flatten(), expected.flatten(), atol=1e-6, rtol=0)


def test_a_registered_lambda_pickles_by_name(monkeypatch):
    monkeypatch.setattr(registry, "_SPECS", dict(registry._SPECS))
    st.register_activation(ActivationSpec("cubed", lambda z: z**3))
    assert pickle.loads(pickle.dumps(OMBU(1, 3, "cubed")))(torch.tensor([2.0])).item() == 8


def test_state_dict_keys_are_a_stored_format():
    learned = st.get_activation("huber", tau=nn.Parameter(torch.ones(3)))
    fixed = st.get_activation("huber", tau=torch.ones(3))
    for module, keys in [
        (OMBU(3, 2, "huber", learnable_biases=False), ["biases", "signs"]),
        (OMBU(3, 2, learned), ["biases", "signs", "base.tau"]),
        (OMBU(3, 2, fixed), ["biases", "signs", "base.tau"]),
        (OperatorBlock("grad"), ["bias"]),
        (OperatorBlock("band", learned, 3), ["bias", "width", "base.tau"]),
        (Activation("huber"), []),
        (Activation("huber", "tau"), ["tau"]),
    ]:
        assert list(module.state_dict()) == keys


def test_a_parameter_of_the_base_follows_the_channel_axis():
    tau = nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))
    unit = OMBU(3, 2, st.get_activation("huber", tau=tau), channel_axis=0).double()
    y = unit(torch.full((3, 3), 4.0, dtype=torch.float64))
    y.sum().backward()
    assert y[:, 0].tolist() == [3.5, 6, 7.5]
    assert tau.grad.tolist() == [9, 6, 3]
    assert unit.spec.parameters["tau"] is tau


@pytest.mark.parametrize("base", ["exp", OWN_EXP], ids=str)
def test_half_precision_does_not_overflow_inside(base):
    unit, z = OMBU(1, 2, base, dtype=torch.float16), torch.tensor(10.75, dtype=torch.float16)
    unit.biases.data[0, 1] = 0.25  # twice the first term is beyond float16
    assert unit(z).item() == pytest.approx(2 * math.exp(10.75) - math.exp(11), rel=2e-3)


def test_one_channel_serves_any_shape():
    for shape in [(), (0, 4), (5,), (2, 3)]:
        z = torch.randn(shape)
        assert torch.equal(OMBU(1, 3)(z), st.sigmoid(z))


def test_an_input_that_is_no_tensor():
    with pytest.raises(TypeError, match="expected a tensor, got ndarray"):
        OMBU(3)(torch.ones(3).numpy())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: OMBU(3, 0), "K must be a whole number of at least 1, got 0"),
        (lambda: OMBU(3, 2.5), "K must be .* got 2.5"),
        (lambda: OMBU(-1), "num_channels must be .* 1, got -1"),
        (lambda: OMBU(3, init_bias=math.nan), "init_bias must be finite.* got nan"),
        (lambda: OMBU(3, init_bias=1e60), "finite in float32, got 1e"),
        (lambda: OMBU(3, init_bias=[1, 2]), r"shape \(3,\), got \(2,\)"),
        (lambda: OMBU(3, init_delta=-1), "positive and finite.* got -1"),
        (lambda: OMBU(3, 9, init_delta=1e-9), "cannot hold a stencil of K=9 at init_delta=1e-09"),
        (lambda: OMBU(3, base="sigmoi"), "did you mean 'sigmoid'"),
        (lambda: OMBU(3)(torch.ones(2, 4)), "expected 3 channels on axis -1, got 4"),
        (lambda: OMBU(3)(torch.ones(2, 1)), "expected 3 channels on axis -1, got 1"),
        (lambda: OMBU(3, channel_axis=2)(torch.ones(2, 3)), "axis 2, got no such axis"),
        (lambda: OMBU(3, 3, "relu").analytic_derivative(torch.ones(3)), "'relu' has max_order=1"),
        (lambda: OMBU(3, 2, st.get_activation("huber", tau=torch.ones(2))), "3 channels, got 2"),
        (lambda: Activation("huber", ["beta"]), "no parameter 'beta'; it has: tau"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
