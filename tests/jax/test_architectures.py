"""The benchmark's networks as JAX users write them: in Flax's two forms, Equinox and plain jnp."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import nn

from sigmatower.jax import explain
from tests.jax.checker import DX, POINTS, check, normal

WIDTH = 8
LAPLACIAN = [[()], [(0, 0), (1, 1)]]


def dense(x, width=WIDTH):
    return linen.Dense(width)(x)


def mlp(x, activation=jnp.tanh, outputs=1, depth=2, layer=dense):
    for _ in range(depth):
        x = activation(layer(x))
    return layer(x, outputs)


def fourier(param, x):
    phase = 2 * np.pi * x @ jax.lax.stop_gradient(param(2, WIDTH // 2))
    return jnp.concatenate([jnp.sin(phase), jnp.cos(phase)])


def residual(param, x):
    h = dense(x)
    for _ in range(2):
        h = h + mlp(h, outputs=WIDTH, depth=1)
    return dense(h, 1)


def distance_field(param, x):
    def activation(z):
        return nn.softplus(100 * z) / 100

    return mlp(jnp.concatenate([mlp(x, activation, WIDTH - 2, 1), x]) / 2**0.5, activation, 1, 1)


def piratenet(param, x):
    x = fourier(param, x)
    u, v, f = (jnp.tanh(dense(x)) for _ in range(3))
    g, alpha = jnp.tanh(dense(f * u + (1 - f) * v)), param()
    return dense(alpha * jnp.tanh(dense(g * u + (1 - g) * v)) + (1 - alpha) * x, 1)


def radial_kan(x, outputs=4):
    basis = jnp.exp(-((x[:, None] - jnp.linspace(-2, 2, 5)) ** 2))
    return dense(basis.ravel(), outputs) + dense(nn.silu(x), outputs)


def chebyshev_kan(param, x):
    for outputs in 4, 1:
        angles = jnp.arccos(jnp.tanh(x))[:, None] * jnp.arange(5)
        x = jnp.einsum("id,iod->o", jnp.cos(angles), param(len(x), outputs, 5) / 2)
    return x


def normalised(norm):
    return lambda param, x: mlp(x, lambda z: jnp.tanh(norm()(z[None])[0]), depth=1)


def mixture(param, x):
    return nn.softmax(dense(x, 2)) @ jnp.concatenate([mlp(x, depth=1) for _ in range(2)])


def tokens(block):
    return lambda param, x: dense(block(jnp.tanh(dense(x, 12)).reshape(3, 4)).mean(0), 1)


def encoder(h):
    h = linen.LayerNorm()(h + linen.MultiHeadDotProductAttention(2)(h))
    return h + mlp(h, nn.gelu, 4, 1)


def wavefunction(param, x):
    matrix = mlp(x, outputs=9, depth=1).reshape(3, 3) + 2 * jnp.eye(3)
    return jnp.linalg.slogdet(matrix)[1] - jnp.linalg.norm(x - 1.5)


LINEN = {
    "gelu": lambda param, x: mlp(x, nn.gelu),
    "mish, several outputs": lambda param, x: mlp(x, nn.mish, 3, 1),
    "siren": lambda param, x: mlp(x, lambda z: jnp.sin(3 * z)),
    "periodic, with a hard constraint": lambda param, x: (
        -jnp.sin(np.pi * x[1])
        + x[0] * (1 - x[1] ** 2) * mlp(jnp.array([x[0], jnp.cos(x[1]), jnp.sin(x[1])]), depth=1)
    ),
    "scaled and adaptive": lambda param, x: mlp(
        2 * (x - param(2)) / (3 + param(2)) - 1, lambda z: jnp.tanh(10 * param() * z), depth=1
    ),
    "residual": residual,
    "distance field": distance_field,
    "piratenet": piratenet,
    "rbf": lambda param, x: dense(
        jnp.exp(-((x - param(WIDTH, 2)) ** 2).sum(-1) * jnp.exp(param(WIDTH))), 1
    ),
    "rbf kan": lambda param, x: radial_kan(radial_kan(x), 1),
    "chebyshev kan": chebyshev_kan,
    "weight norm": lambda param, x: mlp(
        x, depth=1, layer=lambda h, n=WIDTH: linen.WeightNorm(linen.Dense(n))(h)
    ),
    "deeponet": lambda param, x: mlp(normal(3, 5), outputs=4, depth=1) @ mlp(x, outputs=4, depth=1),
    "layer norm": normalised(linen.LayerNorm),
    "rms norm": normalised(linen.RMSNorm),
    "group norm": normalised(lambda: linen.GroupNorm(2)),
    "batch norm": normalised(lambda: linen.BatchNorm(True, param_dtype=float, dtype=float)),
    "dropout": normalised(
        lambda: lambda z: linen.Dropout(0.3, (), False)(z, rng=jax.random.key(1))
    ),
    "mixture": mixture,
    "transformer": tokens(encoder),
    "convolution": tokens(lambda h: linen.Conv(4, 3)(nn.silu(linen.Conv(6, 2)(h)))),
    "slogdet": wavefunction,
}


def random_like(shapes):
    """Every weight away from its usual start, in float64, and with nothing to compile."""
    leaves, tree = jax.tree.flatten_with_path(shapes)
    values = (normal(*leaf.shape, seed=i) / 2 for i, (_, leaf) in enumerate(leaves))
    positive = ("var" in jax.tree_util.keystr(path) for path, _ in leaves)
    return tree.unflatten(abs(x) if own else x for x, own in zip(values, positive, strict=True))


def built(name):
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            names = iter(range(100))
            zeros = nn.initializers.zeros
            return LINEN[name](lambda *shape: self.param(f"p{next(names)}", zeros, shape), x)

    return Network().apply, random_like(
        jax.eval_shape(Network().init, jax.random.key(0), POINTS[0])
    )


@pytest.mark.parametrize("name", LINEN)
def test_linen(name):
    check(*built(name), operators=LAPLACIAN)


@pytest.mark.parametrize("name", [name for name in LINEN if name != "slogdet"])
def test_it_is_one_fused_chain(name):
    apply, weights = built(name)
    found = explain(lambda point: apply(weights, point), POINTS, [DX**2])
    assert len(found.fused) == 1 and not found.unfused


def test_order_four():
    operator = [(0, 0, 0, 0), (0, 0, 1, 1), (0, 0, 1, 1), (1, 1, 1, 1)]
    check(lambda w, x: jnp.sin(jnp.tanh(x @ w) @ w.T), normal(2, 5), operators=[operator])


def test_nnx():
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(2, 6, rngs=rngs), nnx.LayerNorm(6, rngs=rngs), nnx.silu
        return nnx.Sequential(*layers, nnx.Linear(6, 1, rngs=rngs))

    structure, state = nnx.split(nnx.eval_shape(make))
    check(lambda w, x: nnx.merge(structure, w)(x), random_like(state), operators=LAPLACIAN)


def test_equinox():
    def make(key):
        return (
            eqx.nn.MLP(2, 8, 5, 1, nn.softplus, key=key),
            eqx.nn.LayerNorm(4),
            eqx.nn.MultiheadAttention(2, 4, key=key),
        )

    def apply(weights, x):
        embed, norm, attention = eqx.combine(weights, static)
        h = jax.vmap(norm)(embed(x).reshape(2, 4))
        return attention(h, h, h)

    shapes = eqx.filter_eval_shape(make, jax.random.key(0))
    shapes, static = eqx.partition(shapes, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    check(apply, random_like(shapes), operators=LAPLACIAN)


def test_jax_attention():
    def apply(w, x):
        q, k, v = jnp.tanh(x @ w).reshape(3, 3, 2, 2)
        return nn.dot_product_attention(q, k, v, is_causal=True)

    # It takes its softmax in float32.
    check(apply, normal(2, 36), operators=LAPLACIAN, tolerance=1e-4)
