import copy
import pickle

import pytest
import torch
from torch import nn

from sigmatower.torch import OMBU, laplacian, replace_activations


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Wired(nn.Module):
    def __init__(self, wiring, **modules):
        super().__init__()
        self.wiring = wiring
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def replaced(model, example, *others):
    """The report, once outputs and gradients are seen to stay the same on these inputs."""
    before = copy.deepcopy(model)
    report = replace_activations(model, example, K=3)
    for x in (example, *others):
        x = x.clone().requires_grad_()
        results = [(y := net(x * 1), torch.autograd.grad(y.sum(), x)) for net in (model, before)]
        torch.testing.assert_close(*results)
    return report


def layout(report):
    return {name: (u.num_channels, u.channel_axis) for name, u in report.replaced.items()}


ELEMENTWISE = [
    *(
        getattr(nn, name)()
        for name in nn.modules.activation.__all__
        if not any(word in name for word in ("max", "min", "GLU", "RReLU", "Attention", "Thresh"))
    ),
    nn.GELU("tanh"),
    nn.LeakyReLU(0.3, inplace=True),
    nn.PReLU(5, 0.4),
    nn.Softplus(2.5),
    nn.ELU(0.7),
    nn.CELU(1.5),
    nn.Hardtanh(-0.2, 2),
    nn.Softshrink(0.1),
    nn.Threshold(0.3, -1),
]


@pytest.mark.parametrize("module", ELEMENTWISE, ids=repr)
def test_every_elementwise_module_of_torch(module):
    report = replaced(nn.Sequential(nn.Linear(2, 5), module), 5 * torch.randn(20, 2))
    assert layout(report).keys() == {"1"}
    assert not report.skipped


def test_every_module_of_transformers():
    functions = pytest.importorskip("transformers.activations").ACT2FN
    left = set()
    for name in functions:
        model = nn.Sequential(nn.Linear(2, 5), functions[name])
        report = replaced(model, 5 * torch.randn(20, 2))
        assert len(report.replaced) + len(report.skipped) == (name != "linear")
        left |= {name} if report.skipped else set()
    assert left <= {"xielu", "sqrtsoftplus"}


def test_a_shared_module_gets_a_unit_in_each_place():
    act = nn.PReLU()
    model = nn.Sequential(nn.Linear(2, 5), act, nn.Linear(5, 3), act)
    assert layout(replaced(model, torch.randn(4, 2))) == {"1": (5, -1), "3": (3, -1)}
    assert model[1].base.slope is model[3].base.slope is act.weight


def test_one_place_called_with_two_widths_gets_one_channel():
    layers = {"a": nn.Linear(2, 5), "b": nn.Linear(5, 3), "act": nn.Tanh()}
    model = Wired(lambda m, x: m.act(m.b(m.act(m.a(x)))), **layers)
    assert layout(replaced(model, torch.randn(4, 2))) == {"act": (1, -1)}


@pytest.mark.parametrize(
    ("wiring", "expected"),
    [
        (lambda m, x: m.linear(x), (4, -1)),
        (lambda m, x: m.conv(x), (4, -2)),
        (lambda m, x: m.conv(x[0]), (4, -2)),
        (lambda m, x: m.conv(x).transpose(1, 2), (4, -1)),
        (lambda m, x: m.linear(x).mT.contiguous() + 1, (4, -2)),
        (lambda m, x: m.linear(x).chunk(2, -1)[1], (2, -1)),
        (lambda m, x: x @ m.linear.weight.T, (4, -1)),
        (lambda m, x: m.linear(x) @ m.linear(x).mT, (1, -1)),
        (lambda m, x: m.linear(x).flatten(1), (1, -1)),
        (lambda m, x: m.linear(x)[..., 0], (1, -1)),
        (lambda m, x: x, (1, -1)),
    ],
)
def test_channels_are_told_from_axes_of_the_same_length(wiring, expected):
    layers = {"linear": nn.Linear(4, 4), "conv": nn.Conv1d(4, 4, 1), "act": nn.SiLU()}
    model = Wired(lambda m, x: m.act(wiring(m, x)), **layers)
    assert layout(replaced(model, torch.randn(4, 4, 4))) == {"act": expected}


def test_in_place_modules_still_overwrite_their_input():
    def wiring(m, x):
        y = m.linear(x)
        m.act(y[:, :2])
        return y + m.act(y[:, 2:] * 2).sum()

    model = Wired(wiring, linear=nn.Linear(2, 4), act=nn.ReLU(inplace=True))
    assert replaced(model, torch.randn(9, 2)).replaced.keys() == {"act"}


def test_a_network_keeps_its_laplacian():
    net, x = nn.Sequential(nn.Linear(2, 4), nn.SiLU(True), nn.Linear(4, 1)), torch.randn(3, 2)
    expected = laplacian(net, x)
    assert replace_activations(net, x).replaced
    torch.testing.assert_close(laplacian(net, x), expected)


def test_the_example_disturbs_nothing():
    model = nn.Sequential(nn.ReLU(True), nn.BatchNorm1d(3), nn.Dropout().eval(), nn.Tanh()).double()
    x, calls = torch.randn(5, 3, dtype=torch.float64), []
    handle = model[3].register_forward_hook(lambda module, *_: calls.append(type(module)))
    replace_activations(model, x)
    assert x.min() < 0
    assert model[1].num_batches_tracked == 0
    assert [module.training for module in model] == [True, True, False, True]
    assert model[3].biases.dtype == torch.float64
    model(x)
    handle.remove()
    model(x)
    assert calls == [nn.Tanh, OMBU]
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    again = replace_activations(model, x)
    assert not again.replaced and not again.skipped


def test_what_cannot_be_replaced_is_reported():
    class Leaky(nn.ReLU):
        def forward(self, x):
            return super().forward(x) + x

    chain = nn.Sequential(Leaky(), nn.Softplus(threshold=1), nn.Softmax(-1), nn.RReLU().eval())
    model = Wired(lambda m, x: m.chain(x).tanh(), chain=chain, unused=nn.ReLU())
    report = replaced(model, torch.randn(4, 2))
    assert not report.replaced
    for name, words in {
        "chain.0": "changes the forward",
        "chain.1": "differs from softplus",
        "chain.2": "Softmax",
        "chain.3": "RReLU",
        "unused": "does not reach",
        "tanh()": "a function",
    }.items():
        assert words in report.skipped.pop(name)
    assert not report.skipped
    assert "itself" in str(replace_activations(nn.ReLU(), torch.ones(1)))


def test_arguments_as_a_tuple_or_a_mapping():
    x = torch.ones(2)
    for example in [(x, x), {"a": x, "b": x}]:
        model = Wired(lambda m, a, b: m.act(a + b), act=nn.ReLU())
        assert replace_activations(model, example).replaced.keys() == {"act"}


def test_a_failure_leaves_the_model_as_it_was():
    model = nn.Sequential(act := nn.ReLU(), nn.Linear(2, 2))
    with pytest.raises(RuntimeError, match="shapes"):
        replace_activations(model, torch.ones(3))
    with pytest.raises(ValueError, match=r"K must be .* got 0"):
        replace_activations(model, torch.ones(2), K=0)
    assert model[0] is act and model.training


def test_the_encoder_s_fast_path_does_not_skip_the_units():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, nn.GELU(), batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), torch.randn(2, 5, 8)
    report = replaced(model, x, torch.randn(3, 7, 8))
    assert set(layout(report).values()) == {(16, -1)}
    mask = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        for unit in report.replaced.values():
            unit.biases += 1
        trained = model(x, src_key_padding_mask=mask)
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=mask), trained)


@pytest.mark.parametrize(
    ("name", "count", "base", "axis"),
    [
        ("distilbert/distilbert-base-uncased", 6, "gelu", -1),
        ("distilbert/distilgpt2", 6, "gelu_tanh", -1),
        ("microsoft/resnet-50", 49, "relu", -3),
    ],
)
def test_pretrained_models(name, count, base, axis):
    model = pytest.importorskip("transformers").AutoModel.from_pretrained(name)
    model.requires_grad_(False)
    example, other = (
        torch.randn(batch, 3, 8 * n, 8 * n) if "resnet" in name else torch.randint(9999, (batch, n))
        for batch, n in [(1, 4), (2, 9)]
    )
    expected = model(other).last_hidden_state
    report = replace_activations(model, example)
    units = list(report.replaced.values())
    assert len(units) == count and not report.skipped
    assert {(u.spec.name, u.channel_axis, u.num_channels > 1) for u in units} == {
        (base, axis, True)
    }
    output = model(other).last_hidden_state
    assert (output - expected).abs().max() <= 1e-5 * expected.abs().max()

    optimiser = torch.optim.Adam([unit.biases for unit in units], 1e-4)
    loss = output.square().mean()
    loss.backward()
    optimiser.step()
    assert all((unit.biases[:, 0] != unit.biases[:, 1]).any() for unit in units)
    assert model(other).last_hidden_state.square().mean() < loss


def test_a_decoder_computes_the_same_and_keeps_its_units_when_copied():
    layer = nn.TransformerDecoderLayer(4, 2, 8, activation=nn.GELU()).eval()
    stack, x = nn.TransformerDecoder(layer, 1).eval(), (torch.randn(3, 2, 4),) * 2
    for model in stack, layer:  # torch's own copies of the layer have gone back to F.relu
        before = model(*x)
        report = replace_activations(model, x)
        torch.testing.assert_close(model(*x), before)
        torch.testing.assert_close(copy.deepcopy(model)(*x), before)
    twin = copy.deepcopy(layer)
    assert list(report.replaced) == ["activation"]
    assert twin.activation is dict(twin.named_children())["activation"]


@pytest.mark.parametrize(
    ("wiring", "why"),
    [
        (lambda m, x: m.act(input=x), "keywords"),
        (lambda m, x: m.act(x) * m.act.negative_slope, "reads its `negative_slope`"),
    ],
)
def test_a_use_that_a_unit_cannot_serve_is_reported(wiring, why):
    model, x = Wired(wiring, act=nn.LeakyReLU(0.2)), torch.randn(3)
    before = model(x)
    assert why in replace_activations(model, x).skipped["act"]
    assert torch.equal(model(x), before)


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        report = replace_activations(nn.Sequential(nn.Linear(2, 3), nn.GELU()), torch.empty(1, 2))
    assert report.replaced["1"].biases.is_meta
