"""A seeded part of the sweep in scripts/opinfo.py."""

import random

import pytest
import torch

from scripts import opinfo
from sigmatower.torch.jet.registry import RULES

NAMED = "linalg.cholesky", "linalg.eigh", "matrix_exp", "nn.functional.grid_sample", "logcumsumexp"


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(opinfo.OPERATIONS), 70))
def test_right_or_clearly_refused(name):
    found = opinfo.verdict(name, 2)
    assert found is None or found[0] in ("right", "refused"), found[1]


@pytest.mark.parametrize("name", NAMED)
def test_right(name):
    kind, why = opinfo.verdict(name, 2)
    assert kind == "right", why


def first_order_only(x):
    return x.detach().sin() + x.detach().cos() * (x - x.detach())


@pytest.mark.parametrize("wrong", [torch.cos, first_order_only])
def test_the_sweep_sees_a_wrong_rule(wrong, monkeypatch):
    monkeypatch.setitem(RULES, torch.sin, wrong)
    assert opinfo.verdict("sin", 1)[0] == "wrong"
