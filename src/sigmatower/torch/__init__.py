"""Everything for PyTorch: the dictionary, units and blocks, and derivatives of networks."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'sigmatower.torch needs PyTorch: run `pip install torch`, or `pip install ".[torch]"` in '
        "a clone of sigmatower",
        name="torch",
    )

from sigmatower.backends.torch import decompositions
from sigmatower.backends.torch.cuda import use_triton
from sigmatower.core import (
    ActivationSpec,
    choose_activation,
    get_activation,
    is_registered,
    list_activations,
    register_activation,
)
from sigmatower.jets import stored as stored
from sigmatower.torch.accelerator import accelerate
from sigmatower.torch.activation import Activation
from sigmatower.torch.backbones import replace_activations
from sigmatower.torch.blocks import OperatorBlock
from sigmatower.torch.explanation import explain
from sigmatower.torch.jet.registry import rule
from sigmatower.torch.layers import cmbConv1d, cmbConv2d, cmbLinear
from sigmatower.torch.networks import (
    derivatives,
    divergence,
    gradient,
    hessian,
    jacobian,
    laplacian,
)
from sigmatower.torch.rules.special import compose
from sigmatower.torch.units import OMBU

__all__ = [
    "OMBU",
    "Activation",
    "ActivationSpec",
    "OperatorBlock",
    "accelerate",
    "choose_activation",
    "cmbConv1d",
    "cmbConv2d",
    "cmbLinear",
    "compose",
    "decompositions",
    "derivatives",
    "divergence",
    "explain",
    "get_activation",
    "gradient",
    "hessian",
    "is_registered",
    "jacobian",
    "laplacian",
    "list_activations",
    "register_activation",
    "replace_activations",
    "rule",
    "use_triton",
]
