"""Our activations inside JAX programs that take their own derivatives."""

import folx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sigmatower as st

PAIRS = [
    (st.tanh_act, jnp.tanh),
    (st.silu, jax.nn.silu),
    (st.gelu, lambda z: jax.nn.gelu(z, approximate=False)),
]


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def problem():
    random = np.random.default_rng(0)
    weights = [jnp.asarray(random.normal(size=s) / 2) for s in ((3, 8), (8, 8), (8,))]
    return weights, jnp.asarray(random.normal(size=(16, 3)))


def network(activation, weights):
    return lambda x: activation(activation(x @ weights[0]) @ weights[1]) @ weights[2]


def by_hessian(u):
    return lambda x: jnp.trace(jax.hessian(u)(x))


def by_folx(u):
    return lambda x: folx.forward_laplacian(u)(x).laplacian


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("laplacian", [by_hessian, by_folx])
@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
def test_a_jitted_poisson_loss_and_its_gradient(ours, theirs, laplacian):
    weights, points = problem()

    def step(activation, laplacian):
        def loss(weights):
            residual = jax.vmap(laplacian(network(activation, weights)))(points) - 1
            return jnp.mean(residual**2)

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(weights))

    for a, b in zip(step(ours, laplacian), step(theirs, by_hessian), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12)


def test_folx_gets_the_tail_and_the_origin_right():
    third = st.get_activation("tanh").fastpath
    x = jnp.array([0.0, 20.0])
    found = folx.forward_laplacian(lambda x: third(x, 1))(x).laplacian
    np.testing.assert_allclose(found, [-2, 16 * np.exp(-40)], rtol=1e-13)


def test_folx_knows_towers_and_parameters_that_move(caplog):
    def u(x):
        softabs = st.get_activation("softabs", eps=1 + x[0] ** 2)
        return softabs.forward(x) @ st.get_activation("tanh").tower(x, 1).sum(0) + st.silu(x[1])

    x = jnp.array([0.3, -0.8, 1.1])
    np.testing.assert_allclose(jax.jit(by_folx(u))(x), jax.jit(by_hessian(u))(x), rtol=1e-12)
    assert not caplog.records
