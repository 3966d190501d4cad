import runpy
import sys
from pathlib import Path

import jax
import pytest


def test_the_example_reaches_the_ground_state(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["helium", "--steps", "100"])
    with jax.enable_x64(False):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "helium.py"))["main"]()
    energy = float(capsys.readouterr().out.splitlines()[-1].split()[1])
    # Hartree-Fock gives -2.8617, and the wavefunction that training starts from about the same.
    assert energy == pytest.approx(-2.903724, abs=0.002)
