import pytest
import torch

from sigmatower import partials
from sigmatower.torch import derivatives, explain
from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import each, points


@each(
    lambda h: h.view(-1, 6).reshape(shape=(5, 3, 2)).view(size=[5, 1, 6]),
    lambda h: torch.flatten(h, start_dim=-2).unflatten(-1, (3, -1)),
    lambda h: h.flatten().view(5, 6) + h.ravel().reshape(5, -1),
    lambda h: h.reshape(10, 3).sum(1).view(5, 2),
    lambda h: h.transpose(0, 1).reshape(10, 3).sum(1).view(2, 5),
    lambda h: h.unsqueeze(0).unsqueeze(dim=-1).squeeze((0, 4)).squeeze(1)[:, :1].squeeze(),
    lambda h: h.permute(2, 0, 1).sum(0) + torch.permute(h, dims=(1, -3, 2)).sum(-1).t(),
    lambda h: h.mT.movedim(-1, 0).swapaxes(0, 2).moveaxis((0, 1), (1, 0)).sum(1).T,
    lambda h: h[:, :1].expand(4, -1, 2, 3).sum(0) * torch.broadcast_to(h[..., :1], (5, 2, 3)),
    lambda h: h[:, :1].expand_as(h) * h.flatten(1).view_as(h) * fixed(30).reshape_as(h),
    lambda h: fixed(3).expand_as(h) * h.mT.contiguous().mT.clone(),
    lambda h: torch.stack(torch.broadcast_tensors(h[:, :1], fixed(2, 1), h), -1),
    lambda h: torch.atleast_3d(torch.atleast_2d(h[:, 0, 0])),
    lambda h: h[..., :0].reshape(5, 0).sum(1) + h[:, 0, 0],
)
def test_rule(function):
    check_on((2, 3), function)


def test_a_reshape_that_changes_nothing_leaves_the_chain_whole():
    a, b = fixed(2, 8), fixed(8, 1)
    found = explain(lambda x: (x @ a).tanh().view(5, -1).contiguous() @ b, points(), partials(2))
    assert len(found.fused) == 1 and not found.unfused


def test_bad_shapes_get_torchs_errors():
    with pytest.raises(RuntimeError, match="invalid for input of size 10"):
        derivatives(lambda x: x.view(5, 3), points(), [1])
    with pytest.raises(NotImplementedError, match="another dtype"):
        derivatives(lambda x: x.view(torch.int64), points(), [1])
