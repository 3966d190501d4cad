"""Two gloo ranks on loopback under torchrun."""

import copy
import functools
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported after the group is made, its default arguments would hold it
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from sigmatower.torch import laplacian
from sigmatower.torch.optim import GaussNewton
from tests.ranks import on_two_ranks


def residuals(net, x, border):
    return laplacian(net, x) - x[:, :1], net(border)


def step_beside_one_process():
    rank = dist.get_rank()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    alone = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
    nets = alone, copy.deepcopy(alone), DistributedDataParallel(copy.deepcopy(alone))
    nets[1][0].bias.data += rank  # the first rank's weights count
    own = [dist.new_group([each]) for each in (0, 1)][rank]
    optimisers = [
        GaussNewton(net.parameters(), process_group=group)
        for net, group in zip(nets, (own, None, None), strict=True)
    ]
    for step in range(6):
        x, border = torch.rand(100, 2), torch.rand(20, 2)
        mine = x.split([70, 30])[rank], border[: 20 * rank]  # one rank has no border at all
        if step == 5:
            for optimiser in optimisers:  # small enough that the equations are rotated
                next(iter(optimiser.state.values()))["damping"] = 5e-15
        losses = [
            optimiser.step(functools.partial(residuals, net, *points))
            for net, optimiser, points in zip(
                nets, optimisers, [(x, border), mine, mine], strict=True
            )
        ]
        for net, loss in zip(nets[1:], losses[1:], strict=True):
            assert_close(loss, losses[0], rtol=1e-6, atol=0)
            assert_close(list(net.parameters()), list(alone.parameters()), rtol=0, atol=1e-7)
    closure = Mock(side_effect=lambda: nets[1](x[: 100 - 90 * rank]))  # only one rank needs tiles
    GaussNewton(nets[1].parameters(), max_memory=16 * 65 * (65 + 64)).step(closure)
    dist.all_reduce(calls := torch.tensor(closure.call_count))
    assert calls == 2 * closure.call_count
    with pytest.raises(FloatingPointError):  # on both ranks, so neither waits for ever
        optimisers[1].step(lambda: nets[1](x) / rank)
    with pytest.raises(TypeError, match="own process_group cannot be copied"):
        copy.deepcopy(optimisers[0])
    copy.deepcopy(GaussNewton(alone.parameters(), process_group=dist.group.WORLD))
    print(f"rank {rank} agrees")


def test_steps_equal_those_of_one_process():
    assert on_two_ranks(step_beside_one_process).count(b"agrees") == 2
