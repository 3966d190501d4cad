"""The files that each release wrote still open, and give the values that they gave then."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.networks import nested_laplacian
from tests.stored import network
from tests.stored.samples import Model, Z, orders

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/values.npz"))
pytestmark = pytest.mark.parametrize("folder", RELEASES, ids=lambda folder: folder.name)


def check(model, folder):
    found = model(torch.from_numpy(Z)).detach()
    np.testing.assert_allclose(found, np.load(folder / "values.npz")["model"], rtol=1e-12)


def test_a_state_dict(folder):
    model = Model().double()
    model.load_state_dict(torch.load(folder / "state_dict.pt"))
    check(model, folder)


def test_pickled_modules(folder):
    model = Model()
    model.parts = torch.load(folder / "module.pt", weights_only=False)
    check(model, folder)
    model(torch.from_numpy(Z)).sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_pickled_specs(folder):
    values, specs = (
        np.load(folder / "values.npz"),
        pickle.loads((folder / "specs.pickle").read_bytes()),
    )
    assert len(specs) == len(values) - 1
    for i, spec in enumerate(specs):
        for same in (spec, spec.with_parameters(**spec.parameters)):
            np.testing.assert_allclose(orders(same), values[f"arr_{i}"], 1e-13, err_msg=spec.name)


def test_a_saved_export(folder):
    check(torch.export.load(folder / "export.pt2").module(), folder)


def test_a_saved_export_of_derivatives(folder):
    found = torch.export.load(folder / "network.pt2").module()(network.X)
    want = nested_laplacian(network.Residual().field, network.X, 1)[:, 0]
    torch.testing.assert_close(found, want)
