import torch
import torch.nn.functional as F

from tests.torch.jet.arrays import check_on, fixed
from tests.torch.jet.checker import each

INDEX = torch.randint(3, (5, 2, 4), generator=torch.Generator().manual_seed(0))


@each(
    lambda h: h.flip(-1) * torch.flip(h, dims=[1, 2]) + h.fliplr() + h.rot90(2, (1, 2)),
    lambda h: h.roll(1, -1) * torch.roll(h, shifts=(1, 2), dims=(1, 2)),
    lambda h: h.repeat(1, 2, 1) * h.tile((2, 1)) * h.repeat_interleave(2, dim=1),
    lambda h: h.repeat(2, 1, 1).view(2, 5, 6).sum(0),
    lambda h: h.repeat_interleave(3, 0).view(5, 18),
    lambda h: torch.repeat_interleave(h, torch.tensor([1, 0, 2]), dim=-1),
    lambda h: h.gather(-1, INDEX) * torch.take_along_dim(h, INDEX, dim=2),
    lambda h: torch.index_select(h, dim=2, index=torch.tensor([2, 2, 0])),
    lambda h: h.diag_embed(offset=1).sum(1) + 1,
    lambda h: h.diagonal(1, -2, -1) * torch.linalg.diagonal(h) * h.diagonal(dim1=1, dim2=2),
    lambda h: h.tril() + 2 * torch.triu(h, diagonal=1),
    lambda h: h.unfold(2, 2, 1),
    lambda h: h.masked_select(fixed(2, 3) > 0).view(5, -1),
    lambda h: F.pixel_unshuffle(F.pixel_shuffle(h.repeat(1, 2, 1)[..., None], 2).mT, 2),
    lambda h: F.pad(h, (1, 2)) * F.pad(h, (2, 1), value=0.5) + F.pad(h, (-1, 4), "constant", 2),
    lambda h: sum(F.pad(h, (2, 1), mode=mode) for mode in ("reflect", "replicate", "circular")),
    lambda h: torch.cat([h, fixed(5, 2, 1), h.sin()], dim=-1).tanh() @ fixed(7, 2),
    lambda h: torch.concatenate((fixed(5, 1, 3), h, torch.empty(0)), axis=1),
    lambda h: torch.cat([h, fixed(5, 2, 3), h.sin()]).view(3, 5, 6).sum(0),
    lambda h: torch.stack([h, fixed(5, 2, 3), h.cos()]).sum(0),
    lambda h: torch.stack((h.exp(), h), dim=-1) * torch.stack([h, h * h], 3),
    lambda h: torch.hstack([h[:, 0], h[:, 1]]) * torch.dstack([h, h])[:, 0],
    lambda h: torch.column_stack([h[:, 0, 0], fixed(5), h[:, 1]]),
    lambda h: torch.vstack([h[:, 0, 0], h[:, 1].T]),
    lambda h: torch.hstack([h[:, 0, 0], h[:, 1, 1]]).view(2, 5),
    lambda h: torch.cat([h, torch.ones(5, 2, 1), torch.ones(5, 2, 1, dtype=torch.int64)], 2),
)
def test_rule(function):
    check_on((2, 3), function)
