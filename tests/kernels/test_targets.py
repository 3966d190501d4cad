import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import sigmatower  # noqa: F401, for its formulas
from sigmatower.kernels.cpu import elementwise, moves, tiles
from sigmatower.kernels.cpu.ir import Function
from sigmatower.kernels.cpu.machine import HOST, TARGETS, Kernel, assembly
from sigmatower.kernels.cpu.vectors import STORAGE
from sigmatower.program.recipes import build

VECTOR_CODE = {"avx512": "zmm", "avx2": "ymm", "sse4": "mulp", "neon": "fmla"}


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("name", TARGETS)
def test_every_kind_of_kernel_compiles_to_vector_code(name, double):
    target, dtype = TARGETS[name], "float64" if double else "bfloat16"
    working = "float64" if double else "float32"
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
        tiles.product(target, double, 4, 3, True, "A"),
        tiles.product(target, double, 4, 3, False, "", (0, 8 if double else 4, 768)),
        tiles.apply(
            target, double, gradient, ["run", *[working] * 2, "run", working], ["add"] * 2, 2
        ),
        tiles.outer(target, double, 4, 3, True, True),
    ]
    for function in arithmetic:
        assert VECTOR_CODE[name] in assembly(function, target)
    for mode in ("repeat", "zero", "store", "whole"):
        assert "kernel:" in assembly(moves.transpose(target, double, mode, 2), target)
    for move in (moves.fold, moves.fold_lanes, moves.deposit):
        assert "kernel:" in assembly(move(target, double, "float32"), target)
    for mode in ("repeat", "zero", "store"):
        assert "kernel:" in assembly(moves.interleave(target, double, mode, 2), target)


@pytest.mark.parametrize("name", TARGETS)
def test_plain_arithmetic_calls_no_library(name):
    program = build("derivative(tanh, 2)")
    for dtype in STORAGE:
        function, _ = elementwise.generate(program, ["full"], [dtype], TARGETS[name])
        assert not re.search(r"^\s*(callq?|blr?)\s", assembly(function, TARGETS[name]), re.M)


def test_a_missing_function_is_an_error():
    f = Function()
    f._declarations.add("declare void @found_nowhere()")
    f.do("call void @found_nowhere()")
    with pytest.raises(RuntimeError, match="needs a function"):
        Kernel(f)


@pytest.mark.skipif(HOST.vector_bytes != 64, reason="the host's own kernels are tested anyway")
def test_the_avx2_kernels_pass_the_same_tests():
    here = Path(__file__).parent
    files = here / "test_elementwise.py", here / "test_fusion.py"
    command = [sys.executable, "-m", "pytest", "-qx", "-k", "not start and not million", *files]
    done = subprocess.run(command, env=os.environ | {"SIGMATOWER_TARGET": "avx2"}, check=False)
    assert done.returncode == 0
