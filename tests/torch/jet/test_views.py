import random

import pytest
import torch

from sigmatower import partials
from sigmatower.torch import derivatives
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import each, points


def through_a_view(h):
    h[:, 0].mul_(2)
    h.mT[:, 1] += h[:, :, 0].clone().sin()
    return h


def through_the_base(h):
    column, flat = h[..., 0], h.view(5, -1)
    h += h.clone().sin()
    h[:, 1] = 2.0
    return torch.cat([column, flat], 1)


def between_views(h):
    row, column = h[:, 0], h[..., 1]
    row.add_(h[:, 1].clone().cos())
    return column


def on_a_diagonal(h):
    h.diagonal(dim1=1, dim2=2).add_(h[:, 0, 1:].clone() ** 2)
    return h


def not_through_copies_of_a_transposed_result(h):
    turned = h.mT.sin()
    for copy in (turned.contiguous(), turned.reshape(5, 6), turned.clone().flatten(1)):
        copy[:, 0].add_(1)
    return turned


def not_through_copies(h):
    for copy in (h.mT.reshape(5, 6), h.mT.contiguous(), h[:, [0]], h.clone(), h.flip(1)):
        copy[:, 0].add_(1)
    return h


def through_the_view_of_a_result(h):
    product, turned = fixed(2, 2) @ h, h.mT.add(1).mT
    product.reshape(5, 6)[:, 1].add_(1)
    turned.view(5, 6)[:, 2].add_(h[:, 0, 0])
    return product * turned


def after_use(h):
    earlier = h + 1
    first = h[..., 0] * 1
    h[..., 0] = 0
    return earlier * h + (first + h[..., 0])[..., None]


@each(
    through_a_view,
    through_the_base,
    between_views,
    on_a_diagonal,
    not_through_copies,
    not_through_copies_of_a_transposed_result,
    through_the_view_of_a_result,
    after_use,
)
def test_updates(function):
    check_on((2, 3), function)


def test_pieces_are_views():
    def net(x):
        first, second = x.sin().chunk(2, 1)
        base = x.cos()
        base.unbind(1)[1].mul_(first[:, 0])
        return base * second

    def reference(x):
        return torch.stack([x[:, 0].cos(), x[:, 1].cos() * x[:, 0].sin()], 1) * x[:, 1:].sin()

    check_on((2,), net, reference)


def test_the_callers_points_are_left_alone():
    x = points()
    derivatives(lambda x: x[:, 0].mul_(2), x, partials(2))
    assert torch.equal(x, points())


def test_an_expanded_view_cannot_be_written():
    with pytest.raises(RuntimeError, match="more than one element"):
        derivatives(lambda x: x[:, :1].expand(5, 3).add_(1), points(), partials(2))


@pytest.mark.parametrize("seed", range(20))
def test_random_updates(seed):
    def function(h):
        rng, arrays = random.Random(seed), [h]
        for _ in range(8):
            x = rng.choice(arrays)
            match rng.randrange(7):
                case 0:
                    arrays.append(x.transpose(1, -1))
                case 1:
                    arrays.append(x.reshape(5, -1))
                case 2:
                    arrays.append(x[..., rng.randrange(x.shape[-1]) :])
                case 3:
                    arrays.append(x.contiguous()[:, None])
                case 4:
                    x += x.clone().sin()
                case 5:
                    x[:, 0] = x[:, -1].clone().cos()
                case 6:
                    x.mul_(1.5)
        return torch.cat([x.flatten(1) for x in arrays], 1)

    check_on((2, 3), function, order=2)


def test_shapes_change_in_place():
    def function(h):
        alias, column = h, h[:, 0]
        h.unsqueeze_(1).transpose_(1, 2)
        column *= 2
        h[:, :2] += 1
        part = h[:, 1:]
        part.squeeze_(-1).mul_(3)
        return alias * column[:, None, None]

    check_on((3,), function)


def test_a_long_line_of_views():
    def function(h):
        for _ in range(600):
            h = h.T[:, None].mul(1.001)[:, 0].T
        return h.contiguous()

    check_on((3,), function, lambda h: 1.001**600 * h, order=1)


def test_a_detached_tensor_follows_an_update():
    def function(h):
        kept = h[:, 0].detach()
        h += h.clone().sin()
        return h * kept.clone()[:, None]

    check_on((2, 3), function, order=2)


def test_a_write_through_detach_is_refused():
    with pytest.raises(RuntimeError, match="through detach"):
        derivatives(lambda x: (x.detach().mul_(2), x.sin())[1], points(), partials(2))
