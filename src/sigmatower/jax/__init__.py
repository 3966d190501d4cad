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

__all__ = [
    "derivatives",
    "divergence",
    "explain",
    "gradient",
    "hessian",
    "jacobian",
    "laplacian",
]
