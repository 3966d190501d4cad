import math

import numpy as np
import pytest
import torch

from sigmatower import ActivationSpec
from sigmatower.formulas import mathematical
from tests import reference
from tests.dictionary.entries import BACKENDS, DTYPES, label, worst_error

LINE = reference.sample(2, 3)
POSITIVE = abs(LINE)
INSIDE = np.float32([1e-30, -1e-9, 0.003, -0.3, 0.5, 0.8, -0.99, 1 - 2**-20])
DOMAINS = {
    "log": POSITIVE,
    "log1p": np.append(POSITIVE, INSIDE),
    "logit": abs(INSIDE),
    "acosh": 1 + POSITIVE[POSITIVE > 1e-6],
    "sinc": np.append(LINE, np.float32([0.3, 0.64, 1, 2.5, 5.09, 5.1])),
    **dict.fromkeys(["asin", "acos", "atanh"], INSIDE),
    **dict.fromkeys(["expm1", "asinh", "erfc", "ndtr"], LINE),
}


def spec_of(name, **parameters):
    return ActivationSpec.from_formula(getattr(mathematical, name), parameters=parameters)


CASES = [(spec_of(name), points) for name, points in DOMAINS.items()]
CASES += [(spec_of("power", p=p), POSITIVE) for p in (0.5, float(np.float32(0.1)), -20.25)]
CASES += [(spec_of("power", p=p), LINE) for p in (3, -2)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("spec", "points"), CASES, ids=[label(case[0]) for case in CASES])
def test_accuracy(spec, points, backend):
    for dtype in DTYPES:
        error, where = worst_error(spec, points.astype(dtype), backend, 16)
        assert error <= 64, where


@pytest.mark.parametrize("name", DOMAINS)
def test_edges_agree_with_torch(name):
    z = torch.tensor([-math.inf, -1e300, -2, -1, 0, 1, 2, 1e300, math.inf, math.nan], dtype=float)
    true = (getattr(torch, name, None) or getattr(torch.special, name))(z)
    if name == "sinc":  # torch gives NaN for the limit
        true[z.isinf()] = 0
    torch.testing.assert_close(spec_of(name)(z), true, equal_nan=True)


def test_sinc_at_zero():
    true = [0 if n % 2 else (-(math.pi**2)) ** (n // 2) / (n + 1) for n in range(9)]
    assert spec_of("sinc").tower(0.0, 8) == pytest.approx(true, rel=1e-14)


@pytest.mark.parametrize("backend", ["kernel", "portable"])
@pytest.mark.parametrize("p", [0, 1, 2, 3, -1, -2, 1.5, -0.75, 1e4])
def test_power_follows_torch(p, backend):
    z = torch.tensor([-math.inf, -2, -1, 0, 1, 1.01, 3, math.inf, math.nan], dtype=float)
    computed = BACKENDS[backend](spec_of("power", p=p), z.numpy(), 2)
    np.testing.assert_allclose(computed[0], z ** torch.tensor(float(p)), rtol=1e-13)
    for n, factor in (1, p), (2, p * (p - 1)):
        true = factor * z ** torch.tensor(float(p - n)) if factor else torch.zeros_like(z)
        np.testing.assert_allclose(computed[n, :-1], true[:-1], rtol=1e-13)


def test_power_differentiates_in_its_exponent():
    z = torch.tensor([0.3, 1.0, 2.5, 4.0], dtype=float, requires_grad=True)
    p = torch.tensor([2.0, -1.5, 1.0, 0.0], dtype=float, requires_grad=True)

    def tower(z, p):
        return spec_of("power", p=p).tower(z, 3)

    assert torch.autograd.gradcheck(tower, (z, p))
    assert torch.autograd.gradgradcheck(tower, (z, p), fast_mode=True)
    at_zero = spec_of("power", p=p)(torch.zeros(4, dtype=float))
    assert torch.autograd.grad(at_zero.sum(), p)[0][[0, 2, 3]].tolist() == [0, 0, 0]
