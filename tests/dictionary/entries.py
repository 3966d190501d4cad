"""The built-in entries, the accuracy claimed for them, and the ways to run them."""

import jax
import numpy as np
import torch

import sigmatower as st
from sigmatower.backends.torch import as_operand
from sigmatower.backends.torch.aten import as_aten
from sigmatower.dictionary.tempered import make_soft_leaky_relu_spec, make_swish_spec
from tests import reference

ENTRIES = [s for s in map(st.get_activation, st.list_activations()) if s.family != "custom"]
#: Parameters away from their defaults, each exact in float32.
VARIANTS = [
    st.get_activation("celu", alpha=0.125),
    st.get_activation("celu", alpha=-2),
    st.get_activation("elu", alpha=0.75),
    st.get_activation("hardshrink", lambd=1.5),
    st.get_activation("hardtanh", min_val=0.25, max_val=2),
    st.get_activation("huber", tau=2.5),
    st.get_activation("leaky_relu", slope=-1.5),
    st.get_activation("smooth_sign", beta=3),
    st.get_activation("snake", alpha=3),
    st.get_activation("soft_relu", beta=50),
    st.get_activation("soft_step", beta=0.375),
    st.get_activation("softabs", eps=2),
    st.get_activation("softshrink", lambd=1.5),
    st.get_activation("threshold", threshold=1.5, value=-2),
    make_soft_leaky_relu_spec(0.25, 3),
    make_swish_spec(3),
]
_CLOSEST = {"sigmoid", "tanh", "softplus", "gaussian", "huber", "arctan", "log1pu2"}
_CLOSEST |= {"exp", "relu", "silu", "gelu"}
DTYPES = np.float32, np.float64


def label(spec):
    return "-".join([spec.name, *map(str, spec.parameters.values())])


def claim(spec):
    """(c, n): the error of order k is at most c·(k + 1) for k ≤ n."""
    return (8, 32) if spec.name in _CLOSEST else (64, 16)


def _kernel(spec, z, n):
    return spec.tower(z, n, almost_everywhere=True)


def _portable(spec, z, n):
    operands = [torch.from_numpy(z), *map(as_operand, spec.parameters.values())]
    return as_aten(f"tower({spec.formula.key}, {n})", operands)[0].numpy()


def _jax(spec, z, n):
    with jax.enable_x64(z.dtype == np.float64):
        return np.asarray(_kernel(spec, jax.numpy.asarray(z), n))


BACKENDS = {"kernel": _kernel, "portable": _portable, "jax": _jax}


def worst_error(spec, z, backend, n=None):
    """The largest error/(k + 1) over orders k and points, and where it is."""
    n = claim(spec)[1] if n is None else n
    tower, parameters = BACKENDS[backend](spec, z, n), spec.parameters.values()
    errors = reference.errors(tower, reference.DEFINITIONS[spec.name], z, z.dtype, parameters)
    errors /= np.arange(1, n + 2)[:, None]
    order, point = np.unravel_index(errors.argmax(), errors.shape)
    return errors.max(), f"order {order} at z = {z[point]} in {z.dtype}"
