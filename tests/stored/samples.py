"""What users store. `python -m tests.stored.samples` writes it in a folder for the release."""

import importlib.metadata
import pickle
from pathlib import Path

import numpy as np
import torch
from torch import nn

import sigmatower as st
from sigmatower.dictionary.tempered import make_soft_leaky_relu_spec, make_swish_spec
from sigmatower.torch import (
    OMBU,
    Activation,
    ActivationSpec,
    OperatorBlock,
    cmbLinear,
    replace_activations,
)
from tests.stored import network

Z = np.array([[-2.1, -0.4, 0.3], [0.9, 1.7, 3.2]])
SWISH = ActivationSpec.from_expression("swish17", lambda z: z * st.sigmoid(1.7 * z))


def falling_root(z):
    return (z + 40) ** -0.5 if torch.is_tensor(z) else np.sqrt(1 / (z + 40))


def specs():
    sin, huber = st.get_activation("sin"), st.get_activation("huber", tau=0.7)
    return [
        *(st.get_activation(name) for name in st.list_activations()),
        st.get_activation("threshold", threshold=0.5, value=-1.0),
        st.get_activation("softabs", eps=np.array([0.1, 0.2, 0.3])),
        make_swish_spec(1.3),
        make_soft_leaky_relu_spec(0.1, 2.0),
        SWISH,
        ActivationSpec.from_expression("mixed", lambda z: (z > 0) * sin(z) + huber(z) / (2 + z**2)),
        ActivationSpec.from_expression("powers", lambda z: (3 + z) ** 1.5 + 2**z - abs(z)),
        ActivationSpec.from_riccati("my_tanh", np.tanh, (1, 0, -1)),
        ActivationSpec.from_riccati("root", falling_root, (0, 0, 0, -0.5)),
        ActivationSpec("own", np.sin, np.cos),
    ]


def orders(spec):
    if spec.tower is None:
        return np.array([spec.forward(Z), spec.derivative(Z)])
    return spec.tower(Z, 2, almost_everywhere=True)


class Model(nn.Module):
    """Every kind of module, side by side."""

    def __init__(self):
        super().__init__()
        backbone = nn.Sequential(nn.Linear(3, 3), nn.PReLU(3), nn.ReLU(inplace=True))
        replace_activations(backbone, torch.ones(1, 3))
        learned = ["softabs", "snake", "celu", "hardtanh", "softshrink", "prelu"]
        self.parts = nn.ModuleList(
            [
                *(Activation(name, learnable=True) for name in learned),
                Activation(st.get_activation("huber", tau=torch.tensor([0.5, 1, 2]))),
                Activation(SWISH),
                OMBU(3, 4, "gelu", learnable_signs=True),
                OMBU(3, 3, "tanh", init_delta=0.1),
                OMBU(3, 2, Activation("soft_relu", learnable=True)),
                OMBU(3, 2, SWISH),
                OMBU(3, 2, ActivationSpec("own", torch.sin)),
                OperatorBlock("derivative", "tanh", 3, derivative_order=3),
                OperatorBlock("band", Activation("huber", learnable=True), 3),
                OperatorBlock("integral", "sigmoid", 3),
                OperatorBlock("integral", SWISH, 3),
                cmbLinear(3, 3, "grad"),
                backbone,
            ]
        )

    def forward(self, z):
        return torch.stack([part(z) for part in self.parts])


def write(folder):
    torch.manual_seed(0)
    model, z = Model().double(), torch.from_numpy(Z)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.rand_like(parameter)
        np.savez(folder / "values.npz", model=model(z), *map(orders, specs()))  # noqa: B026
    torch.save(model.state_dict(), folder / "state_dict.pt")
    torch.save(model.parts, folder / "module.pt")
    (folder / "specs.pickle").write_bytes(pickle.dumps(specs()))
    exported = torch.export.export(model, (z,))
    for node in exported.graph.nodes:  # they would hold the paths of the machine that wrote them
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, folder / "export.pt2")
    network.write(folder)


if __name__ == "__main__":
    from tests.stored import samples  # so that pickles name this module, and not __main__

    samples.write(Path(__file__).with_name(importlib.metadata.version("sigmatower")))
