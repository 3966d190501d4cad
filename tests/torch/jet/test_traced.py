"""A module that calls `derivatives` exports, for any number of points."""

import pytest
import torch
from torch import nn

from benchmarks.architectures import build
from sigmatower.torch import decompositions, gradient, laplacian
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


@pytest.mark.parametrize("name", ["fourier"])
def test_onnx_runtime(name, tmp_path):
    module, x = Residual(build(name, 2, 8)), torch.rand(13, 2)
    found = in_onnx_runtime(module, x, tmp_path / "model.onnx")
    torch.testing.assert_close(torch.from_numpy(found), module(x), rtol=1e-4, atol=1e-5)


def test_a_network_that_uses_the_number_of_points_exports_for_that_number_only():
    module, x = Residual(lambda z: (z / z.shape[0]) ** 3), torch.rand(5, 2)
    with pytest.raises(Exception, match=r"specialized.*\(5\)"):
        torch.export.export(module, (x,), dynamic_shapes=ROWS)
    torch.testing.assert_close(torch.export.export(module, (x,)).module()(x), module(x))
