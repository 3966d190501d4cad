import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sigmatower.torch import laplacian
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import assert_close, check, each, points
from tests.torch.rules.test_normalisation import standard

attend = F.scaled_dot_product_attention
LATER = torch.ones(3, 3, dtype=torch.bool).triu(1)
PADDING = torch.arange(3) > torch.tensor([2, 1, 0, 2, 1])[:, None]


@pytest.fixture(autouse=True)
def differentiable_reference():
    """torch's other kernels have no second derivative."""
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.MATH):
        yield


@each(
    lambda h: attend(h, h.cos(), h * h),
    lambda h: attend(h[:, :2], h, h[..., :1], is_causal=True, scale=0.7),
    lambda h: attend(h, h, h, attn_mask=LATER),
    lambda h: attend(h, h, h, fixed(5, 1, 3)),
    lambda h: attend(fixed(1, 2, 4), h, h) * attend(h[:, :2], fixed(6, 4), fixed(6, 4, seed=1)),
    lambda h: attend(h[:, 0], fixed(6, 4), fixed(6, 2)),
    lambda h: attend(h.view(5, 6, 2, 1), *[h.view(5, 3, 4, 1)] * 2, enable_gqa=True),
)
def test_scaled_dot_product(function):
    check_on((3, 4), function)


@pytest.mark.parametrize(
    ("built", "called"),
    [
        ({}, {}),
        ({"bias": False}, {"need_weights": False, "attn_mask": LATER, "is_causal": True}),
        ({"batch_first": False}, {"key_padding_mask": PADDING, "average_attn_weights": False}),
        ({"add_bias_kv": True, "add_zero_attn": True}, {"attn_mask": fixed(10, 3, 3)}),
        ({"kdim": 2, "vdim": 2}, {"attn_mask": LATER, "key_padding_mask": PADDING}),
    ],
)
def test_multihead(built, called):
    layer = nn.MultiheadAttention(4, 2, **{"batch_first": True, **built}).double()

    def function(h):
        h = h if layer.batch_first else h.transpose(0, 1)
        memory = h[..., :2] if "kdim" in built else h
        result, weights = layer(h, memory, memory, **called)
        result = (result if layer.batch_first else result.transpose(0, 1)).flatten(1)
        return result if weights is None else torch.cat([result, weights.flatten(1)], 1)

    check_on((3, 4), function, weights=layer.parameters())


def test_one_point_may_be_an_unbatched_sequence():
    layer = nn.MultiheadAttention(4, 2).double()
    check_on((3, 4), lambda h: layer(h[0], h[0], h[0])[0][None], x=fixed(1, 2))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_encoder(norm_first, monkeypatch):
    layer = nn.TransformerEncoderLayer(
        4, 2, 6, 0.0, "gelu", batch_first=True, norm_first=norm_first
    )
    encoder = nn.TransformerEncoder(layer, 1 + norm_first).double()

    def function(h):
        return encoder(h, src_key_padding_mask=PADDING)

    def by_hand(h):
        with monkeypatch.context() as patch:
            patch.setattr(F, "layer_norm", lambda h, _, w, b, eps: standard(h, -1, eps) * w + b)
            return function(h)

    check_on((3, 4), function, by_hand, weights=encoder.parameters(), order=4 - 2 * norm_first)

    def net(x):
        return function((x @ fixed(2, 12)).view(5, 3, 4))

    training = laplacian(net, points())
    encoder.eval()
    with torch.no_grad():
        assert_close(laplacian(net, points()), training.detach())


def test_dropout_in_training_draws_torchs_mask():
    layer = nn.MultiheadAttention(2, 1, 0.4, batch_first=True).double()

    def net(x):
        torch.manual_seed(3)
        return layer(*[torch.stack([x, x.sin(), x * x], 1)] * 3)[0]

    check(net, order=2)
