import os
import subprocess
import sys
from pathlib import Path

import pytest

import sigmatower  # noqa: F401, for its formulas
from sigmatower.kernels.cpu import elementwise, moves, tiles
from sigmatower.kernels.cpu.machine import HOST, TARGETS, assembly
from sigmatower.program.recipes import build

FUSED_MULTIPLY_ADD = {"avx512": "zmm", "avx2": "ymm", "neon": "fmla"}


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("name", TARGETS)
def test_every_kind_of_kernel_compiles_to_vector_code(name, double):
    target, dtype = TARGETS[name], "float64" if double else "bfloat16"
    gradient = build("vjp(tower(huber, 1), (0, 1), (0,))")
    arithmetic = [
        elementwise.generate(build("derivative(softplus, 0)"), ["full"], [dtype], target)[0],
        elementwise.generate(gradient, ["full", "row", "full"], [dtype] * 3, target)[0],
        tiles.apply(
            target,
            double,
            gradient,
            ["tile", "float64", "tile", "tile", "lanes"],
            ["store", "add"],
            2,
        ),
        tiles.product(target, double, 4, 3, True, True),
        tiles.outer(target, double, 4, 3, True, True),
    ]
    for function in arithmetic:
        assert FUSED_MULTIPLY_ADD[name] in assembly(function, target)
    for move in (moves.fold, moves.fold_lanes, moves.deposit):
        assert "kernel:" in assembly(move(target, double, "float32"), target)
    for mode in ("repeat", "zero", "store", "whole"):
        assert "kernel:" in assembly(moves.transpose(target, double, mode, 2), target)
    for move in (moves.fold, moves.fold_lanes, moves.deposit):
        assert "kernel:" in assembly(move(target, double, "float32"), target)
    for mode in ("repeat", "zero", "store"):
        assert "kernel:" in assembly(moves.interleave(target, double, mode, 2), target)


@pytest.mark.skipif(HOST.vector_bytes != 64, reason="the host's own kernels are tested anyway")
def test_the_avx2_kernels_pass_the_same_tests():
    here = Path(__file__).parent
    files = here / "test_elementwise.py", here / "test_fusion.py"
    command = [sys.executable, "-m", "pytest", "-qx", "-k", "not start and not million", *files]
    done = subprocess.run(command, env=os.environ | {"SIGMATOWER_TARGET": "avx2"}, check=False)
    assert done.returncode == 0
