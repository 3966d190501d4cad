import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.jet import jet

import sigmatower as st
from sigmatower import backends
from sigmatower.dictionary.units import unit

TANH = st.get_activation("tanh")
Z = np.array([0.0, 10.0, -0.3], np.float32)


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_order_n_differentiates_to_the_next(mode):
    function = st.tanh_act
    for n in range(1, 5):
        function = mode(function)
        np.testing.assert_allclose(jax.jit(jax.vmap(function))(Z), TANH.fastpath(Z, n), rtol=3e-6)


def test_a_tower_and_a_parameter_differentiate():
    rows = jax.vmap(jax.jacrev(lambda z: TANH.tower(z, 2)), out_axes=1)(jnp.asarray(Z))
    np.testing.assert_allclose(rows, TANH.tower(Z, 3)[1:], rtol=3e-6)
    loss = jax.jit(lambda tau: st.get_activation("huber", tau=tau).forward(jnp.asarray(Z)).sum())
    assert jax.grad(loss)(0.25) == pytest.approx(9.75 + 0.05)


def test_orders_that_need_float64_work_with_it_switched_off():
    sigmoid = st.get_activation("sigmoid")
    y = jax.jit(jax.vmap(jax.grad(lambda z: sigmoid.fastpath(z, 39))))(jnp.ones(2))
    assert y.dtype == jnp.float32
    np.testing.assert_allclose(y, 6.397822e25, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "int32", "bool"])
def test_dtype_follows_jax(dtype):
    z = jnp.ones((2, 3), dtype)
    y = st.tanh_act(z)
    assert isinstance(y, jax.Array) and y.shape == (2, 3) and y.dtype == jnp.tanh(z).dtype
    np.testing.assert_allclose(y.astype(float), np.tanh(1), rtol=2 * float(jnp.finfo(y.dtype).eps))


def test_complex_values_are_refused():
    with pytest.raises(TypeError, match="complex"):
        st.sigmoid(jnp.array([1j]))


def test_jet_gives_the_tower_and_keeps_its_tails():
    z, silu = jnp.array([0.0, -0.3, 30.0]), st.get_activation("silu")
    series = [jnp.ones(3), jnp.zeros(3), jnp.zeros(3)]
    for function in st.silu, jax.jit(st.silu):
        value, orders = jet(function, [z], [series])
        np.testing.assert_allclose([value, *orders], silu.tower(np.asarray(z), 3), rtol=1e-5)


def test_jet_follows_a_curve_through_a_parameter():
    def ours(s):
        return st.get_activation("softabs", eps=s * s).tower(jnp.sin(s), 1)[1]

    def theirs(s):
        return jnp.sin(s) / jnp.sqrt(jnp.sin(s) ** 2 + s**4)

    found, expected = (jet(f, [jnp.array(0.7)], [[1.0, 0.5, -2.0]])[1] for f in (ours, theirs))
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_every_component_of_a_stack_has_its_gradient():
    formula, biases = unit(TANH.formula, 2), jnp.array([0.5, -1.0])
    found = jax.grad(lambda b: backends.derivative(formula, 0, jnp.array(0.0), [b, 2 * b]))(biases)
    np.testing.assert_allclose(found, jax.grad(lambda b: (2 * b * jnp.tanh(b)).sum())(biases), 1e-6)
