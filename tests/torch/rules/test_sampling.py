import pytest
import torch
import torch.nn.functional as F
from torch._decomp.decompositions import grid_sampler_2d

from sigmatower.torch import laplacian
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import check, points

PADDINGS = "zeros", "border", "reflection"


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("mode", "corners"), [("bilinear", True), ("bicubic", False)])
def test_a_plane_of_features(mode, padding, corners):
    plane = fixed(1, 3, 4, 5).requires_grad_()
    numbers = 2 * (mode == "bicubic"), PADDINGS.index(padding), corners
    check(
        lambda x: F.grid_sample(plane, x[None, :, None], mode, padding, corners).tanh(),
        points(12, low=-2.5, high=2.5),
        reference=lambda x: grid_sampler_2d(plane, x[None, :, None], *numbers).tanh(),
        weights=[plane],
        order=2,
        almost_everywhere=mode == "bilinear",
    )


def test_a_volume_holds_a_trilinear_function_exactly():
    z, y, x = torch.meshgrid(*(torch.linspace(-1, 1, n).double() for n in (3, 5, 9)), indexing="ij")
    weight = fixed(2).requires_grad_()

    def exact(x, y, z):
        return weight[0] * x * y * z + weight[1] * y + z * x

    def net(p):
        volume = exact(x, y, z)[None, None]
        return F.grid_sample(volume, p.view(1, 1, 1, -1, 3), align_corners=True).flatten()

    options = {"weights": [weight], "order": 3, "almost_everywhere": True}
    check(net, points(columns=3), reference=lambda p: exact(*p.T), **options)


def test_an_image_at_each_point():
    def sample(function):
        return lambda h: function(h, h[:, :, :, :2].cos(), 0, 0, False)

    check_on((2, 3, 3), sample(torch.grid_sampler), sample(grid_sampler_2d), order=1)


def test_the_borders_of_cells_are_kinks():
    def net(x):
        return F.grid_sample(fixed(1, 1, 3, 3), x[None, None], align_corners=True)

    with pytest.raises(NotImplementedError, match="grid_sample has derivatives up to order 1"):
        laplacian(net, points())
