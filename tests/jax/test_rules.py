"""Each class of primitive, on twelve features that depend on the point and on the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn
from jax.scipy import linalg, special

import sigmatower as st
from sigmatower.jax import derivatives, laplacian
from tests.jax.checker import DX, POINTS, SECOND, THIRD, check, normal

WEIGHTS = {"first": normal(2, 12), "bias": normal(12), "other": normal(12, seed=1)}


def square(h, w):
    return h[:9].reshape(3, 3) + 2 * jnp.eye(3) * w[:3]


def positive(h, w):
    return square(h, w) @ square(h, w).T + jnp.eye(3)


def each(*functions):
    return lambda h, w: [function(h) for function in functions]


@jax.custom_jvp
def straight_through(z):
    return jnp.round(z)


straight_through.defjvp(lambda z, t: (straight_through(*z), jnp.cos(*z) * t[0]))


@jax.custom_jvp
def cube_root(y):
    return lax.while_loop(lambda r: abs(r**3 - y) > 1e-14, lambda r: (2 * r + y / r**2) / 3, y)


cube_root.defjvp(lambda y, t: (cube_root(*y), t[0] / (3 * cube_root(*y) ** 2)))


@jax.jit
def silu(z):
    """It has only its name in common with JAX's."""
    return z * jnp.tanh(z)


def scanned(h, w):
    def step(carry, row):
        state, count = carry
        return (jnp.tanh(state * row[0] + row[1] + h[count]), count + 1), (state, row[1])

    rows = h.reshape(3, 4), w.reshape(3, 4)
    return [lax.scan(step, (h[:4], 0), rows, reverse=r)[1] for r in (False, True)]


def convolved(h, w):
    image, kernel = h.reshape(1, 3, 2, 2), w.reshape(3, 2, 1, 2)
    layout = "NHWC", "HWIO", "NHWC"
    return [
        lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, layout, 2),
        lax.conv_general_dilated(
            h.reshape(1, 2, 6), w.reshape(3, 2, 2), (2,), [(2, -1)], (2,), (3,)
        ),
        jnp.convolve(h, h[:3]),
    ]


INDEX = np.array([3, 0, 3, 11, -2])
SMOOTH = {
    "circular": each(jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinc),
    "hyperbolic": each(jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.arctanh, lambda h: jnp.arccosh(2 + h)),
    "exponential": each(jnp.exp, jnp.exp2, jnp.expm1, jnp.log1p, special.erf, special.erfc),
    "powers": lambda h, w: [
        *((2 + h) ** p for p in (3, -2, 0.5, -1.5, 1.37, w, h)),
        *(2.0**h, lax.rsqrt(2 + h), jnp.square(h), jnp.log(abs(h)), w / (2 + h), h / w),
    ],
    "pairs": lambda h, w: [f(h, h[::-1] * w) for f in (jnp.arctan2, jnp.hypot, jnp.logaddexp)],
    "jax.nn": each(
        nn.gelu, lambda h: nn.gelu(h, False), nn.silu, nn.softplus, nn.mish, nn.log_sigmoid
    ),
    "jax.nn, once smooth": each(nn.elu, nn.celu, nn.soft_sign, nn.glu, nn.standardize),
    "ours": lambda h, w: [
        st.gelu(h),
        st.get_activation("tanh").tower(h, 2),
        st.get_activation("softabs", eps=1 + w[0] ** 2).forward(h),
        jax.grad(lambda z: st.silu(z * w).sum())(h),
    ],
    "softmax": lambda h, w: [
        f(3 * h.reshape(3, 4), axis)
        for f, axis in ((nn.softmax, 0), (nn.log_softmax, 1), (nn.logsumexp, None))
    ],
    "masked softmax": lambda h, w: nn.softmax(h, where=np.arange(12) % 3 > 0),
    "no softmax": lambda h, w: (e := jnp.exp(h[:9].reshape(3, 3))) / e.sum(1),
    "shapes": lambda h, w: [
        h.reshape(2, 3, 2).transpose(2, 0, 1)[:, ::-1, 1:],
        jnp.stack([h, w], 1),
        jnp.concatenate([w[:2], *jnp.split(h, [5])[::-1]]),
        jnp.pad(h, (1, 2), constant_values=w[0]),
        jnp.roll(jnp.tile(h, 2), 5),
        jnp.broadcast_to(h[:, None], (2, 12, 3)),
        jnp.diag(h) + jnp.tril(jnp.outer(h, w)),
        jnp.trace(square(h, w)),
    ],
    "indices": lambda h, w: [
        h[INDEX],
        h.at[INDEX + 5].get(mode="fill", fill_value=7),
        h.at[2:5].set(w[:3] * h[0]),
        w.at[INDEX].add(h[:5]),
        h.at[INDEX + 5].subtract(h[5:10]),
        h.at[INDEX[1:]].multiply(h[:4], unique_indices=True),
        lax.dynamic_update_slice(h, lax.dynamic_slice(h, (10,), (4,)) ** 2, (1,)),
    ],
    "indices from values": lambda h, w: [
        h[jnp.argmax(h)],
        w[jnp.argsort(h)] * h,
        h[jnp.argsort(w)],
        h.at[jnp.argmin(h)].set(h[0] ** 2),
    ],
    "sums": lambda h, w: [
        h.reshape(3, 4).sum(0),
        h.reshape(3, 4).prod(1),
        jnp.var(h),
        jnp.linalg.norm(h),
        jnp.cumsum(h),
        lax.cumprod(h.reshape(3, 4), 1, reverse=True),
        lax.cumlogsumexp(h[:5]),
        lax.reduce_window(h.reshape(3, 4), 0.0, lax.add, (2, 3), (1, 2), "SAME"),
    ],
    "products": lambda h, w: [
        w.reshape(4, 3) @ h.reshape(3, 4),
        h @ h,
        jnp.einsum("bij,bjk->kbi", h.reshape(2, 2, 3), h.reshape(2, 3, 2)),
        jnp.einsum("bi,bij->bj", h[:6].reshape(2, 3), w.reshape(2, 3, 2)),
        jnp.cross(h[:3], h[3:6]),
    ],
    "convolutions": convolved,
    "determinants": lambda h, w: [
        *jnp.linalg.slogdet(square(h, w)),
        jnp.linalg.det(jnp.outer(h[:4], h[4:8]) + jnp.diag(w[:4])),
        jax.vmap(jnp.linalg.slogdet)(h.reshape(3, 2, 2))[1],
    ],
    "systems": lambda h, w: [jnp.linalg.solve(square(h, w), h[9:]), jnp.linalg.inv(square(h, w))],
    "factorisations": lambda h, w: [
        jnp.linalg.eigvalsh(positive(h, w)),
        linalg.solve_triangular(jnp.linalg.cholesky(positive(h, w)), h[9:], lower=True),
    ],
    "special": each(lambda h: special.gammaln(2 + h), special.erfinv, jnp.cbrt, special.ndtr),
    "choices": lambda h, w: [
        jnp.where((h > 0) & ~(h > w) | (h < -0.9), h**3, jnp.sin(h)),
        jnp.where(w > 0, h, 0.0) * (h[::-1] > 0),
        h * lax.stop_gradient(h.max()),
        nn.relu(h) ** 3,
    ],
    "conditions": lambda h, w: [
        lax.cond(h[0] > 0, jnp.sin, jnp.exp, h),
        lax.cond(w[0] > 0, lambda: (h * w, 1), lambda: (w, 2))[0],
        lax.switch(jnp.argmax(h[:3]), [jnp.sin, jnp.cos, jnp.tanh], h),
    ],
    "scan": scanned,
    "loops and calls": lambda h, w: [
        lax.fori_loop(0, 3, lambda i, z: jnp.sin(z * w[i]), h),
        jax.checkpoint(lambda z: jnp.tanh(z * w))(h),
        jax.vmap(silu)(h),
    ],
    "custom_jvp": lambda h, w: [straight_through(3 * h) * h, cube_root(2 + h[0])],
    "jax.grad": lambda h, w: jax.grad(lambda z: nn.softplus(z * w).prod() + nn.silu(z).sum())(h),
    "random": lambda h, w: h * jax.random.normal(jax.random.key(1), (12,)),
}
KINKED = {
    "relu": lambda h, w: nn.relu(h),
    "leaky_relu": lambda h, w: nn.leaky_relu(h, 0.2),
    "elu": lambda h, w: nn.elu(h, 0.5),
    "selu": lambda h, w: nn.selu(h),
    "hardtanh": lambda h, w: nn.hard_tanh(2 * h),
    "abs": lambda h, w: abs(h),
    "max": lambda h, w: jnp.maximum(h, w),
    "min": lambda h, w: jnp.minimum(h, 0.3),
    "reduce_min": lambda h, w: h.reshape(3, 4).min(1),
    "sort": lambda h, w: jnp.sort(h),
    "floor": lambda h, w: h * jnp.floor(3 * h),
    "rem": lambda h, w: lax.rem(h, 0.3),
}


def on_features(function):
    return lambda w, p: function(jnp.tanh(p @ w["first"] + w["bias"] / 2), w["other"])


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth(name):
    check(on_features(SMOOTH[name]), WEIGHTS, tolerance=1e-9)


@pytest.mark.parametrize("name", ["custom_jvp", "special", "indices from values"])
def test_what_jax_differentiates_holds_at_order_three(name):
    check(on_features(SMOOTH[name]), WEIGHTS, operators=THIRD, tolerance=1e-8)


@pytest.mark.parametrize("name", KINKED)
def test_a_kink_is_refused_by_name_and_line(name):
    f, line = on_features(KINKED[name]), KINKED[name].__code__.co_firstlineno
    with pytest.raises(NotImplementedError, match=rf"^{name} at \S*test_rules.py:{line}\b.*Dirac"):
        laplacian(lambda p: f(WEIGHTS, p), POINTS)


def test_kinks_hold_almost_everywhere():
    f = on_features(lambda h, w: [function(h, w) for function in KINKED.values()])
    check(f, WEIGHTS, operators=SECOND, almost_everywhere=True)


@jax.custom_vjp
def reverse_only(z):
    return z


reverse_only.defvjp(lambda z: (z, None), lambda _, g: (2 * g,))

REFUSED = {
    "reverse_only": lambda p: reverse_only(p),
    "pure_callback": lambda p: jax.pure_callback(np.sin, p, p),
    "while": lambda p: lax.while_loop(lambda z: z[0] < 2, lambda z: z + 1, p),
    "complex": lambda p: lax.complex(p, p).real,
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_rule_is_refused_by_name_and_line(name):
    line = REFUSED[name].__code__.co_firstlineno
    with pytest.raises(NotImplementedError, match=rf"^{name} at \S*test_rules.py:{line}\b"):
        laplacian(REFUSED[name], POINTS)


def test_a_loop_whose_length_is_known_is_unrolled():
    def fourth(p):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] ** 2), (0, p[0]))[1]

    np.testing.assert_allclose(
        jax.jit(laplacian, static_argnums=0)(fourth, POINTS), 12 * POINTS[:, 0] ** 2
    )


@pytest.mark.parametrize(
    ("function", "z", "expected"),
    [  # second derivatives, by mpmath
        (nn.softplus, 40.0, 4.248354255291589e-18),
        (nn.sigmoid, 40.0, -4.248354255291589e-18),
        (nn.log_sigmoid, -40.0, -4.248354255291589e-18),
        (nn.silu, 40.0, -1.6143746170108038e-16),
        (jnp.tanh, 20.0, -3.398683404233271e-17),
        (lambda z: nn.softmax(jnp.stack([z, 0.0]))[0], 40.0, -4.248354255291589e-18),
        (lambda z: nn.log_softmax(jnp.stack([z, 0.0]))[0], 40.0, -4.248354255291589e-18),
        (lambda z: nn.logsumexp(jnp.stack([z, 0.0])), 40.0, 4.248354255291589e-18),
        (lambda z: nn.gelu(z, False), -10.0, -7.540706654172291e-21),
        (nn.gelu, -8.0, -7.0458213960972915e-19),
        (nn.mish, 20.0, -6.4574984070979e-16),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
def test_tails(function, z, expected, dtype, tolerance):
    (y,) = derivatives(lambda p: function(p[0]), np.array([z, 0], dtype), [DX**2])
    assert y.dtype == dtype
    np.testing.assert_allclose(y, expected, rtol=tolerance)
