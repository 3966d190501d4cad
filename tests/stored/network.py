"""An exported module that calls `laplacian`, whose graph names the programs that carry channels."""

import torch
from torch import nn

from sigmatower.torch import laplacian

X = torch.linspace(-1, 1, 10, dtype=torch.float64).view(5, 2)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 4)).double()

    def field(self, x):
        matrix = self.net(x).view(-1, 2, 2) + 2 * torch.eye(2, dtype=x.dtype)
        return torch.linalg.slogdet(matrix)[1] * (2 + x[:, 0]) ** 1.5 + torch.lgamma(2 + x[:, 1])

    def forward(self, x):
        return laplacian(self.field, x)


def write(folder):
    exported = torch.export.export(Residual(), (X,), strict=False)
    for node in exported.graph.nodes:  # they would hold the paths of the machine that wrote them
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, folder / "network.pt2")
