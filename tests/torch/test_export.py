"""Models leave for ONNX Runtime and torch.fx with no special step."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import sigmatower as st
from sigmatower.torch import (
    OMBU,
    Activation,
    ActivationSpec,
    OperatorBlock,
    cmbConv2d,
    laplacian,
    replace_activations,
)

SWISH = ActivationSpec.from_expression("swish17", lambda z: z * st.sigmoid(1.7 * z))
OWN = ActivationSpec("own", torch.cos, lambda z: -z.sin(), integral=torch.sin)


class SideBySide(nn.ModuleList):
    def forward(self, z):
        return torch.stack([module(z) for module in self])


def in_onnx_runtime(model, x, path):
    """Exported on two rows, and run on all."""
    shapes = [{0: torch.export.Dim("rows")}]
    torch.onnx.export(model.eval(), (x[:2],), path, dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]


def modules(dtype):
    parts = [
        *map(Activation, ["relu", "softplus", "arctan", "leaky_relu"]),
        Activation("softabs", learnable=True),
        OMBU(3, 2, "tanh"),
        OMBU(3, 2, OWN),
        OperatorBlock("band", "sigmoid", 3, init_delta=1e-6),
        OperatorBlock("laplacian", "gaussian", 3),
        OperatorBlock("integral", SWISH, 3),
    ]
    return SideBySide(parts).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_onnx_keeps_the_relative_accuracy(dtype, tmp_path):
    x = torch.tensor([[-9.1, -2.3, -0.4], [-1e-4, 0, 1e-3], [0.6, 3.1, 12.0]], dtype=dtype)
    model = modules(dtype)
    found = in_onnx_runtime(model, x, tmp_path / "model.onnx")
    np.testing.assert_allclose(found, model(x).detach(), rtol=128 * torch.finfo(dtype).eps)


def backbone():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(inplace=True), cmbConv2d(4, 2, 1), nn.PReLU(2)
    model, image = nn.Sequential(*layers), torch.randn(3, 3, 5, 5)
    assert len(replace_activations(model, image).replaced) == 2
    return model, image


def test_a_replaced_backbone_in_onnx(tmp_path):
    model, image = backbone()
    found = in_onnx_runtime(model, image, tmp_path / "model.onnx")
    np.testing.assert_allclose(found, model(image).detach(), rtol=1e-5)


def test_an_exported_program_in_onnx():
    unit, z = OMBU(3, 2, "relu").eval(), torch.randn(2, 3)
    program = torch.onnx.export(torch.export.export(unit, (z,)), verbose=False)
    assert torch.equal(program(z)[0], unit(z))


def test_fx_takes_units_as_leaves():
    model, image = backbone()
    traced = torch.fx.symbolic_trace(model.append(Activation("mish")))
    targets = [node.target for node in traced.graph.nodes if node.op == "call_module"]
    assert targets == ["0", "1", "2.conv", "2.block", "3", "4"]
    assert torch.equal(traced(image), model(image))


def test_fx_takes_the_functions_of_a_spec_as_nodes():
    class Model(nn.Module):
        def forward(self, z):
            return st.get_activation("soft_relu", beta=2).fastpath(st.gelu(z), 1)

    traced, z = torch.fx.symbolic_trace(Model()), torch.randn(5, 2)
    assert len(traced.graph.nodes) == 4
    assert torch.equal(traced(z), Model()(z))
    torch.testing.assert_close(laplacian(traced, z), laplacian(Model(), z))
