"""Derivatives of networks, units and operator blocks for JAX."""

from sigmatower.jax.networks import (
    derivatives,
    divergence,
    explain,
    gradient,
    hessian,
    jacobian,
    laplacian,
)
from sigmatower.jax.units import OMBU, Activation, OperatorBlock

__all__ = [
    "OMBU",
    "Activation",
    "OperatorBlock",
    "derivatives",
    "divergence",
    "explain",
    "gradient",
    "hessian",
    "jacobian",
    "laplacian",
]
