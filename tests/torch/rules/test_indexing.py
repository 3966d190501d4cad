import numpy as np
import pytest
import torch

from sigmatower import partials
from sigmatower.torch import derivatives, laplacian
from sigmatower.torch.rules import indexing, linear
from tests.torch.jet.arrays import channels_into_the_first_layer, check_on, fixed
from tests.torch.jet.checker import check, each, points

MASK = torch.tensor([True, False, True])


@each(
    lambda h: h[:, 1] * h[..., -1, :] + h[:, :, np.int64(0), None][:, 0],
    lambda h: h[None, :5, ::2, None, 1:] + h[...][-9:, torch.tensor(1), None, None, :2],
    lambda h: h[..., 0] * h[..., 2] + h[..., -1:].sum(-1) + h[..., 1:2][..., 0],
    lambda h: h[:, [1, 0, 1]] + h[..., torch.tensor([2, 0, 0])][:, :1],
    lambda h: h[:, [0, 1], [2, 0]] + h[..., MASK][:, 0],
    lambda h: h.movedim(0, 1)[[0, 1, 1], :, np.array([2, 0, 1])],
    lambda h: h[:, fixed(2, 3) > 0],
    lambda h: h[torch.arange(5), torch.tensor([0, 1, 1, 0, 1])],
    lambda h: h[True],
    lambda h: h.select(-1, 1) * torch.narrow(h, dim=2, start=-2, length=2)[:, 1],
    lambda h: h.split([1, 2], dim=-1)[1] * torch.split(h, 2, 2)[0] * h.chunk(2, dim=2)[1],
    lambda h: torch.split(h, split_size_or_sections=1, dim=1)[1] * torch.chunk(h, chunks=1)[0],
    lambda h: h.tensor_split([1], dim=2)[1] * torch.hsplit(h, 2)[1][..., 1:] * h.dsplit([2])[0],
    lambda h: h.unbind(1)[1] * sum(h.movedim(1, 0)),
    lambda h: torch.cat([h, h * h]).chunk(2)[1] * torch.cat([h.sin(), h])[:5],
)
def test_reading(function):
    check_on((2, 3), function)


@each(
    lambda h: h.clone().copy_(h[:, :1].sin()) * torch.empty_like(h).copy_(h),
    lambda h: h.clone().fill_(2) * h + h.clone().zero_(),
    lambda h: h.index_fill(-1, torch.tensor([0, 2]), 0.5),
    lambda h: fixed(5, 2, 3).index_put((torch.arange(5), torch.tensor(1)), h[:, 0]),
)
def test_filling(function):
    check_on((2, 3), function)


@pytest.mark.parametrize(
    ("index", "value"),
    [
        ((slice(None), 0), lambda h: h[:, 1].sin()),
        ((..., slice(1, None)), lambda h: h[..., :1] ** 2),
        ((..., [2, 0]), lambda h: h[..., :2] ** 2),
        ((..., MASK), lambda h: fixed(2)),
        (fixed(5, 2, 3) > 0, lambda h: 0.5),
        (0, lambda h: 1),
        ((torch.arange(5), torch.tensor([0, 1, 1, 0, 1])), lambda h: h.sum(1)),
        (slice(None), lambda h: h.flip(1)),
    ],
)
def test_writing(index, value):
    def function(h):
        out = h.clone()
        out[index] = value(h)
        return out * h

    check_on((2, 3), function)


@each(
    lambda x: x[:, 1:],
    lambda x: x[:, 0],
    lambda x: x[..., 1, None],
    lambda x: x.chunk(2, 1)[1],
    lambda x: torch.stack(x.unbind(1)[::-1], 1),
    lambda x: x[:, 0].view(-1, 1),
    lambda x: torch.cat([x[:, 1:], torch.ones_like(x), 2 * x, fixed(5, 1)], 1),
    lambda x: x.float().double(),
)
def test_columns_of_the_input_keep_their_shared_slopes(function):
    assert channels_into_the_first_layer(function) == 1
    check(lambda x: function(x).sin(), tolerance=1e-6)


def test_columns_share_one_backward_step():
    weight = fixed(2, 3).requires_grad_()

    def net(x):
        out = (x @ weight).tanh()
        return out[:, 0] * out[:, 1] + out[:, 2]

    seen, stack = set(), [derivatives(net, points(), partials(2))[0].grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    assert not any(node.name().startswith(("Select", "Slice")) for node in seen)


def test_a_plain_tensor_cannot_receive_a_jet():
    def net(x):
        out = torch.zeros(5, 2, dtype=x.dtype)
        out[:, 0] = x[:, 0]
        return out

    with pytest.raises(RuntimeError, match=r"x\.new_zeros"):
        derivatives(net, points(), partials(2))


def assigned(h, index, value):
    h = h.clone()
    h[index] = value
    return h


def columns(h):
    return torch.arange(2, device=h.device) * 2


WRITES = each(
    lambda h: assigned(h, h > 0, 0.5),
    lambda h: assigned(h, (slice(None), [0, 2]), h[:, 1:].sin()),
    lambda h: assigned(torch.zeros_like(h), (..., columns(h)), h[:, :1].sin()),
    lambda h: h.scatter(1, columns(h).expand(len(h), 2), 2.0),
    lambda h: h.scatter(1, columns(h).expand(len(h), 2), h[:, 1:].sin()),
    lambda h: h.index_copy(1, columns(h), h[:, 1:].sin()),
    lambda h: h.repeat(2, 2) * h.repeat_interleave(2, 1).tile(2, 1),
    lambda h: h.repeat_interleave(2, 0),
    lambda h: torch.einsum("niji->nj", h[:, :, None, None] * h[:, None, None].expand(-1, 1, 2, -1)),
)


@WRITES
def test_the_host_reads_nothing_from_another_device(function):
    x = torch.empty(5, 3, device="meta")
    assert laplacian(function, x).shape == function(x).shape


@WRITES
def test_the_path_for_other_devices(function, monkeypatch):
    for module in (indexing, linear):
        monkeypatch.setattr(module, "is_static", lambda *indices: False)
    check_on((3,), function, order=2)
