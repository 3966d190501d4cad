"""Neural-network activations, and networks, with exact derivatives of every order."""

from sigmatower.algebra.operators import partials
from sigmatower.core import (
    ActivationSpec,
    choose_activation,
    get_activation,
    list_activations,
    register_activation,
)
from sigmatower.functions import gelu, relu, sigmoid, silu, tanh_act
from sigmatower.notebook import load_ipython_extension, unload_ipython_extension

__all__ = [
    "ActivationSpec",
    "choose_activation",
    "gelu",
    "get_activation",
    "list_activations",
    "load_ipython_extension",
    "partials",
    "register_activation",
    "relu",
    "sigmoid",
    "silu",
    "tanh_act",
    "unload_ipython_extension",
]
