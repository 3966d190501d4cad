"""Two gloo ranks on loopback under torchrun."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported after the group is made, its default arguments would hold it
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import sigmatower as st
from sigmatower.torch import OMBU, derivatives, explain
from tests.ranks import on_two_ranks

DT, DX = st.partials(2)
# The output's bias has no part in the second loss, and DDP raises if it gets no gradient.
OPERATORS = [1, DX, DT - 0.01 * DX**2], [DT**2 + DX**2]


def loss(net, x, operators):
    return sum(result.square().mean() for result in derivatives(net, x, operators))


class Loss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, operators):
        return loss(self.net, x, operators)


def train_beside_one_process():
    torch.manual_seed(0)
    layers = nn.Linear(2, 16), OMBU(16, base="tanh"), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 1)
    alone = nn.Sequential(*layers).double()
    wrapped = DistributedDataParallel(copy.deepcopy(alone))
    around = DistributedDataParallel(Loss(copy.deepcopy(alone)), find_unused_parameters=True)
    models = nn.ModuleList([Loss(alone), Loss(wrapped), around])
    optimiser = torch.optim.SGD(models.parameters(), 0.01)
    for operators in 2 * OPERATORS:
        x = torch.rand(200, 2, dtype=torch.float64)
        optimiser.zero_grad()
        models[0](x, operators).backward()
        for model in models[1:]:
            model(x.chunk(2)[dist.get_rank()], operators).backward()
            assert_close(*([p.grad for p in net.parameters()] for net in (model, alone)))
        optimiser.step()
    assert explain(wrapped, x, operators).fused
    print(f"rank {dist.get_rank()} agrees")


def test_gradients_equal_those_of_one_process():
    assert on_two_ranks(train_beside_one_process).count(b"agrees") == 2
