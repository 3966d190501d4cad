import pytest
import torch
import torch.nn.functional as F

from sigmatower.torch import laplacian
from tests.torch.jet.arrays import check_on
from tests.torch.jet.checker import each, points


@each(
    lambda h: h.max(-1).values * torch.min(h, dim=1, keepdim=True)[0][:, 0, :2],
    lambda h: torch.max(h, h.cos()) + h.min(other=h * h),
    lambda h: h.amax(-1) * torch.amin(h, dim=(1, 2), keepdim=True)[:, 0],
    lambda h: h.sort().values * torch.sort(h, dim=1, descending=True, stable=True)[0],
    lambda h: h.topk(2).values * h.kthvalue(2, -1, True)[0] * h.median(2, keepdim=True).values,
    lambda h: F.max_pool1d(h, 2) * F.adaptive_max_pool1d(h, 2) * F.max_pool2d(h, 2),
)
def test_rule(function):
    check_on((2, 4), function, order=1)
    check_on((2, 4), function, almost_everywhere=True)
    with pytest.raises(NotImplementedError, match="almost_everywhere"):
        laplacian(lambda x: function(x.repeat(1, 4).view(-1, 2, 4)), points())


def test_positions():
    def function(h):
        return h.gather(1, h.argsort()) * h.gather(1, h.argmax(1, keepdim=True))

    check_on((4,), function, almost_everywhere=True)
    with pytest.raises(NotImplementedError, match="argsort"):
        laplacian(function, points())
