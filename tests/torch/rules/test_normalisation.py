import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sigmatower import partials
from sigmatower.torch import derivatives, explain, laplacian
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import each, points


def standard(h, dims, eps=1e-5):
    h = h - h.mean(dims, keepdim=True)
    return h / (h.square().mean(dims, keepdim=True) + eps).sqrt()


def randomised(layer):
    layer = layer.double()
    for seed, tensor in enumerate(layer.state_dict().values()):
        tensor.copy_(fixed(*tensor.shape, seed=seed).exp())
    return layer


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (nn.LayerNorm(3), lambda m, h: standard(h, -1) * m.weight + m.bias),
        (nn.LayerNorm((4, 3), 0.1, bias=False), lambda m, h: standard(h, (1, 2), 0.1) * m.weight),
        (nn.RMSNorm(3), lambda m, h: h / h.square().mean(-1, True).sqrt() * m.weight),
        (nn.RMSNorm(3, 0.1, False), lambda m, h: h / (h.square().mean(-1, True) + 0.1).sqrt()),
        (
            nn.GroupNorm(2, 4),
            lambda m, h: (standard(h.view(5, 2, 6), -1).view_as(h).mT * m.weight + m.bias).mT,
        ),
        (
            nn.InstanceNorm1d(4, affine=True),
            lambda m, h: (standard(h, -1).mT * m.weight + m.bias).mT,
        ),
        (nn.InstanceNorm1d(4, track_running_stats=True).eval(), lambda m, h: m(h)),
        (nn.BatchNorm1d(4).eval(), lambda m, h: m(h)),
    ],
    ids=lambda x: type(x).__name__,
)
def test_layer(layer, reference):
    layer, h = randomised(layer), fixed(5, 4, 3)
    torch.testing.assert_close(reference(layer, h), layer(h))
    check_on((4, 3), layer, lambda h: reference(layer, h), weights=layer.parameters())


def test_layer_norm_where_torch_is_wrong():
    weight = torch.tensor([1.0, 2.0], dtype=torch.float64)
    (d,) = partials(1)

    def net(t):
        return F.layer_norm(torch.cat([t, 0 * t], 1), (2,), weight, eps=0.25).sum(1)

    found = derivatives(net, torch.tensor([[0.7]], dtype=torch.float64), [d**2, d**3])
    assert [x.item() for x in found] == pytest.approx([0.7749142080, -0.7132479766], abs=1e-10)


def test_weight_gradient_through_layer_norm_agrees_with_finite_differences():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 1)).double()

    def loss(weight):
        return (
            laplacian(lambda x: torch.func.functional_call(net, {"0.weight": weight}, x), points())
            .square()
            .mean()
        )

    assert torch.autograd.gradcheck(loss, net[0].weight.detach().requires_grad_())


def test_layer_norm_stays_inside_the_chain():
    net = nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1)).double()
    found = explain(net, points(), partials(2))
    assert len(found.fused) == 1 and not found.unfused


@each(
    lambda h: h.softmax(-1) + F.softmax(h + 900, dim=1) * nn.Softmin(2)(h),
    lambda h: torch.log_softmax(h, 2) + F.log_softmax(h, dim=-2, dtype=torch.float64),
    lambda h: h.masked_fill(torch.tensor([False, True, False]), -torch.inf).softmax(-1),
    lambda h: F.dropout(h, 0.5, training=False) * F.dropout(h, 0.0) * torch.dropout(h, 0.5, False),
    lambda h: nn.Dropout(inplace=True).eval()(h) * nn.AlphaDropout().eval()(h),
    lambda h: nn.Dropout1d().eval()(h),
)
def test_rule(function):
    check_on((4, 3), function)


@pytest.mark.parametrize(
    "layer", [nn.BatchNorm1d(2), nn.BatchNorm1d(2, track_running_stats=False).eval()]
)
def test_training_mode_is_refused(layer):
    with pytest.raises((ValueError, NotImplementedError), match=r"batch_norm.*eval\(\)"):
        laplacian(layer.double(), points())


@each(nn.Dropout(0.3), nn.Dropout1d(), nn.AlphaDropout(0.3), nn.FeatureAlphaDropout())
def test_dropout_in_training_has_one_mask_for_all_channels(function):
    def dropped(h):
        torch.manual_seed(1)
        return function(h).sin() * function(h)

    check_on((4, 3), dropped, order=2)
