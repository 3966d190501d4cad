import pytest
import torch

from sigmatower import partials
from sigmatower.torch import derivatives
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import each, points


@each(
    lambda h: h.float().sin().double() + h.to(torch.float32).type_as(h).cpu(),
    lambda h: h.to("cpu", torch.float32).to(h).to(device=h.device).type(torch.float64),
    lambda h: h * torch.ones(3).type_as(h) * torch.ones(3).to(h) * torch.ones(3).type(h.type()),
    lambda h: h * torch.full_like(h, 2.5) + torch.ones_like(h) * h.new_full((3,), 0.5),
    lambda h: h @ h.new_ones(3, 2) + h.new_zeros((5, 2)) + h.new_tensor([1.0, 2.0]),
    lambda h: (
        h * torch.ones_like(h, dtype=torch.bool) + torch.zeros_like(input=h, dtype=torch.int32)
    ),
)
def test_rule(function):
    check_on((3,), function, tolerance=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x.to(torch.int64), "detach"), (lambda x: x.new_tensor(x), "clone")],
)
def test_refusals(function, message):
    with pytest.raises(NotImplementedError, match=message):
        derivatives(function, points(), partials(2))


def test_a_cast_tensor_keeps_its_values():
    check_on((3,), lambda h: h + fixed(3).float().to(h))


def test_a_cast_to_whole_numbers_looks_up_a_table():
    check_on((3,), lambda h: h * fixed(5)[(2 * h + 2).long()], almost_everywhere=True)


def test_the_legacy_new():
    check_on((3,), lambda h: h * h.new(3).fill_(2) + h.new([1.0, 2.0, 3.0]))
