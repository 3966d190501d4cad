"""A module that calls `derivatives` exports, for any number of points."""

import pytest
import torch
from torch import nn

from benchmarks.architectures import build
from sigmatower.backends.torch.onnx import inverted
from sigmatower.torch import decompositions, gradient, jacobian, laplacian
from tests.torch.test_export import in_onnx_runtime

ROWS = [{0: torch.export.Dim("rows")}]


class Residual(nn.Module):
    def __init__(self, net, operator=laplacian):
        super().__init__()
        self.net, self.operator = net, operator

    def forward(self, x):
        return self.operator(self.net, x)


@pytest.mark.parametrize(
    ("name", "strict"),
    # Only a strict export can keep the len(x) of the last one as a symbol.
    [("legacy-weight-norm", False), ("rbf-kan", False), ("slogdet", False), ("multihead", True)],
)
def test_torch_export(name, strict):
    module, x = Residual(build(name, 2, 8)), torch.rand(13, 2)
    exported = torch.export.export(module, (x[:8],), dynamic_shapes=ROWS, strict=strict)
    torch.testing.assert_close(exported.module()(x), module(x))


def test_an_exported_module_is_saved_trained_and_decomposed(tmp_path):
    module, x = Residual(build("periodic", 2, 8), gradient), torch.rand(13, 2)
    torch.export.save(
        torch.export.export(module, (x[:3],), dynamic_shapes=ROWS), tmp_path / "a.pt2"
    )
    loaded = torch.export.load(tmp_path / "a.pt2")
    slopes = (
        torch.autograd.grad(m(x).sum(), next(m.parameters())) for m in (loaded.module(), module)
    )
    torch.testing.assert_close(*slopes)
    plain = loaded.run_decompositions(decompositions())
    assert "sigmatower" not in plain.graph_module.code
    torch.testing.assert_close(plain.module()(x), module(x))


@pytest.mark.parametrize(
    ("net", "count"),  # len(x) fixes the number of points, as in plain torch
    [(build("periodic", 2, 8), 13), (lambda z: z.view(len(z), -1).sin(), 1)],
)
def test_onnx_from_an_example_of_one_point(net, count):
    module, x = Residual(net).eval(), torch.rand(count, 2)
    program = torch.onnx.export(module, (x[:1],), dynamic_shapes=ROWS, verbose=False)
    torch.testing.assert_close(program(x)[0], module(x), rtol=1e-4, atol=1e-5)


def test_matrices_in_onnx(tmp_path):
    def net(z):  # its first pivot is zero
        matrix = torch.stack([0 * z[:, 0], z[:, 0] + 1, z[:, 1] + 2, z[:, 0]], 1).view(-1, 2, 2)
        return torch.linalg.slogdet(matrix)[1][:, None] + torch.linalg.solve(matrix, z)

    module, x = Residual(net, jacobian), torch.rand(13, 2)
    found = in_onnx_runtime(module, x, tmp_path / "model.onnx")
    torch.testing.assert_close(torch.from_numpy(found), module(x))


@pytest.mark.parametrize("n", [0, 1, 5, 40])
def test_the_inverse_for_onnx(n):
    matrices = 1e20 * torch.randn(3, 2, n, n, dtype=torch.float64)
    expected = torch.linalg.inv(matrices) * 1e20, *torch.linalg.slogdet(matrices)
    inverse, *determinant = inverted(matrices)
    torch.testing.assert_close((inverse * 1e20, *determinant), expected)
    singular = torch.zeros(n, n)
    torch.testing.assert_close(inverted(singular)[1:], tuple(torch.linalg.slogdet(singular)))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_is_refused():
    with pytest.raises(RuntimeError, match="cannot be traced by TorchScript"):
        torch.jit.trace(Residual(nn.Tanh()), torch.rand(5, 2))


def test_a_network_that_uses_the_number_of_points_exports_for_that_number_only():
    module, x = Residual(lambda z: (z / z.shape[0]) ** 3), torch.rand(5, 2)
    with pytest.raises(Exception, match=r"specialized.*\(5\)"):
        torch.export.export(module, (x,), dynamic_shapes=ROWS)
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), module(x))
