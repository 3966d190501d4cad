"""Least squares on a network's weights: the Gauss-Newton optimiser and its Jacobian."""

from sigmatower.torch.optim.gauss_newton import GaussNewton
from sigmatower.torch.optim.jacobian import weight_jacobian

__all__ = ["GaussNewton", "weight_jacobian"]
