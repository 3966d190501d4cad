import functools

import numpy as np
import pytest
import torch
from torch import Tensor, distributions
from torch.utils._pytree import tree_map_only

from sigmatower.torch import laplacian
from tests.torch.jet.checker import bent, check, each, points

ARRAYS = np.ndarray, Tensor


@functools.singledispatch
def is_tensor(x):
    return False


is_tensor.register(Tensor, lambda x: True)


def matches(x):
    match x:
        case Tensor():
            return True
    return False


@each(
    lambda x: isinstance(x, torch.Tensor),
    lambda x: isinstance(x.sin()[:, 0], Tensor),
    lambda x: isinstance(x, (np.ndarray, torch.Tensor)),
    lambda x: isinstance(x, float | Tensor),
    lambda x: isinstance(x, ARRAYS),
    lambda x: all(isinstance(column, Tensor) for column in x.T),
    lambda x: torch.is_tensor(x),
    lambda x: torch.as_tensor(x) is x,
    lambda x: tree_map_only(Tensor, lambda _: True, [x])[0] is True,
    is_tensor,
    matches,
    lambda x: not isinstance(x, np.ndarray | list),
)
def test_a_network_takes_the_branch_for_tensors(function):
    check(lambda x: bent(x) if function(x) else x, order=1)


def test_a_distribution():
    check(lambda x: distributions.Normal(bent(x), x.exp()).log_prob(x), order=2)


def test_as_subclass():
    class Labelled(torch.Tensor):
        pass

    check(lambda x: x.as_subclass(torch.Tensor).sin(), order=2)
    with pytest.raises(TypeError, match="cannot become a Labelled"):
        laplacian(lambda x: x.as_subclass(Labelled), points())
