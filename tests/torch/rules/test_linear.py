import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import each

INDEX = fixed(5, 2, 4).argsort()[..., :3]


@each(
    lambda h: h.sum(-1) * h.mean(dim=2) + torch.sum(h.sin(), -1, keepdim=True)[..., 0],
    lambda h: h.sum((1, 2)) * torch.mean(h, axis=(-1, -2), keepdims=True).flatten(),
    lambda h: h.movedim(0, 1).mean(0).sum(1, dtype=torch.float64),
    lambda h: h.cumsum(-1) * torch.cumsum(h, dim=1),
    lambda h: (
        h.diff() * torch.diff(h, n=2, dim=2, prepend=h[..., :1] ** 2, append=h[..., :1])[..., 1:]
    ),
    lambda h: F.avg_pool1d(h, 3, 2, 1) * F.adaptive_avg_pool1d(h, 2),
    lambda h: F.avg_pool2d(h, kernel_size=2, stride=1) + F.adaptive_avg_pool2d(h[:, None], 1)[:, 0],
    lambda h: F.avg_pool1d(h[:, 0], 2),
    lambda h: torch.trapezoid(h, dx=0.5) + torch.trapezoid(h, fixed(4)) * torch.trapz(h, h.cos()),
    lambda h: h.scatter(2, INDEX, h[..., 1:].sin()) * h.scatter(-1, INDEX, 0.5),
    lambda h: torch.zeros_like(h).scatter_add_(2, INDEX // 2, src=h[..., :3]),
    lambda h: fixed(5, 2, 3).index_add(2, torch.tensor([0, 2, 2, 0]), h, alpha=2),
    lambda h: h.index_copy(-1, torch.tensor([3, 0]), h[..., :2].exp()),
    lambda h: F.interpolate(h, scale_factor=2, mode="linear") * nn.Upsample(8)(h),
    lambda h: F.interpolate(h[:, None], size=(3, 5), mode="bicubic", align_corners=True),
)
def test_rule(function):
    check_on((2, 4), function)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(2, 3, 3, padding=1), (2, 4)),
        (
            lambda: nn.Conv1d(2, 4, 3, stride=2, padding=2, groups=2, padding_mode="circular"),
            (2, 4),
        ),
        (lambda: nn.Conv2d(1, 2, 3, padding="same", dilation=2, bias=False), (1, 3, 3)),
        (lambda: nn.Conv1d(12, 12, 3), (12, 8)),
        (lambda: nn.Conv3d(1, 2, 2), (1, 2, 2, 3)),
        (lambda: nn.ConvTranspose1d(2, 1, 3, stride=2, output_padding=1), (2, 3)),
        (lambda: nn.ConvTranspose2d(1, 2, 2, padding=1), (1, 3, 3)),
    ],
)
def test_convolution(make, shape):
    torch.manual_seed(0)
    layer = make().double()
    check_on(shape, lambda h: layer(h).sin(), weights=layer.parameters())


def test_one_point_may_make_the_kernel():
    check_on((2, 5), lambda h: F.conv1d(h, h[..., :3].sin(), h[:, 0, 0]), x=fixed(1, 2))


def test_trace_of_one_point():
    check_on((3, 3), lambda h: torch.trace(h[0])[None], x=fixed(1, 2))
