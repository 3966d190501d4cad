import re

import numpy as np
import pytest

from sigmatower.kernels.cpu import gram
from sigmatower.kernels.cpu.machine import TARGETS, assembly


@pytest.mark.parametrize("count", [1, 2, 7, 60, 61, 143])
@pytest.mark.parametrize("length", [1, 3, 8, 512, 1031])
def test_only_the_triangle_is_added_to_and_only_the_lines_are_read(count, length):
    rng = np.random.default_rng(0)
    a = np.full((count + 1, length + 5), np.nan)
    lines = a[:count, :length] = rng.integers(-9, 10, (count, length))
    found, expected = np.ones((2, count + 3, count + 2))
    gram.add_square(found.ctypes.data, count + 2, a.ctypes.data, length + 5, count, length)
    expected[:count, :count] += np.tril(lines @ lines.T)
    assert np.array_equal(found, expected)


def factor_of(matrix, shift):
    """NaN shows any reading above the diagonal, and any writing outside the triangle."""
    count = len(matrix)
    lower = np.where(np.tri(count), matrix, np.nan)
    found = np.full((count + 1, count), np.nan)
    gram.factorise(found.ctypes.data, lower.ctypes.data, count, shift)
    assert np.isnan(found[count]).all() and np.isnan(found[np.triu_indices(count, 1)]).all()
    return np.tril(found[:count])


@pytest.mark.parametrize("count", [1, 2, 3, 5, 7, 59, 60, 61, 120, 143])
def test_the_factor_is_lapacks(count):
    a = np.random.default_rng(0).normal(size=(count, count // 2))
    expected = np.linalg.cholesky(a @ a.T + 0.3 * np.eye(count))
    np.testing.assert_allclose(factor_of(a @ a.T, 0.3), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("pivot", [-1.0, 0.0, np.nan])
@pytest.mark.parametrize("place", [0, 33, 69])
def test_a_bad_pivot_shows_in_the_last_element(pivot, place):
    matrix = np.eye(70)
    matrix[place, place] = pivot
    assert not factor_of(matrix, 0)[-1, -1] > 0


@pytest.mark.parametrize("generate", [gram.strips, gram.cholesky])
@pytest.mark.parametrize("name", TARGETS)
def test_it_compiles_for_every_target(name, generate):
    assert re.search("fmla|vfmadd|mulpd", assembly(generate(TARGETS[name]), TARGETS[name]))
