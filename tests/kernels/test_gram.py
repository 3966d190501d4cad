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


@pytest.mark.parametrize("name", TARGETS)
def test_it_compiles_for_every_target(name):
    assert re.search("fmla|vfmadd|mulpd", assembly(gram.strips(TARGETS[name]), TARGETS[name]))
