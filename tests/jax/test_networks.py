import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sigmatower.jax as sj
from tests.jax.checker import DX, DY, POINTS, close, normal


def field(p):
    return jnp.sin(p) * p[0] ** 2


def scalar(p):
    return field(p).sum()


def test_the_usual_operators():
    jacobian = jax.vmap(jax.jacfwd(field))(POINTS)
    hessian = jax.vmap(jax.hessian(field))(POINTS)
    close(sj.jacobian(field, POINTS), jacobian)
    close(sj.gradient(scalar, POINTS), jacobian.sum(1))
    close(sj.divergence(field, POINTS), jacobian.trace(0, 1, 2))
    close(sj.hessian(field, POINTS), hessian)
    close(sj.laplacian(field, POINTS[0]), hessian[0].trace(0, 1, 2))
    assert sj.laplacian(lambda p: (p @ p) ** 2, POINTS, 2) == pytest.approx(64)


def test_trees_dicts_and_constants():
    found = sj.derivatives(
        lambda p: {"u": (p[0] ** 3, None), "c": jnp.ones(2)}, POINTS, {"v": 1, "s": DX, "z": 0 * DY}
    )
    x, ones = POINTS[:, 0], np.ones((3, 2))
    close(found["v"], {"u": (x**3, None), "c": ones})
    close(found["s"], {"u": (3 * x**2, None), "c": 0 * ones})
    close(found["z"], {"u": (0 * x, None), "c": 0 * ones})


def test_a_learned_coefficient():
    def total(nu):
        return sj.derivatives(lambda p: p[0] * p[1] ** 2, POINTS, [DX - nu * DY**2])[0].sum()

    assert jax.jit(jax.grad(total))(0.3) == pytest.approx(-2 * POINTS[:, 0].sum())


def test_several_arguments_and_points_with_axes():
    t, x = normal(4), normal(4, 3)
    close(sj.gradient(lambda t, x: t * x @ x, (t, x)), ((x**2).sum(1), 2 * t[:, None] * x))
    close(sj.gradient(jnp.sin, t, point_axes=1), np.cos(t))
    close(sj.gradient(jnp.sin, 0.5), np.cos(np.array(0.5)))
    particles = normal(4, 2, 3)
    close(sj.divergence(jnp.square, particles, point_axes=1), 2 * particles.sum((1, 2)))


def test_vmap_over_what_f_closes_over_stays_fused():
    def residual(t, index, p):
        return sj.laplacian(lambda p: jnp.sin(t * p[0]) * jnp.arange(5.0)[index], p)

    step, t, index = jax.jit(jax.vmap(residual)), normal(3), np.array([4, 1, 2])
    close(step(t, index, POINTS), -(t**2) * np.sin(t * POINTS[:, 0]) * index)
    assert step.lower(t, index, POINTS).as_text().count("custom_call") == 1


def test_a_distance_to_itself():
    def energy(p):
        return jnp.exp(-jnp.linalg.norm(p[:, None] - p[None], axis=-1)).sum()

    found = sj.gradient(energy, np.array([[0.0], [1.0]]), point_axes=0)
    np.testing.assert_allclose(found, [[2 / np.e], [-2 / np.e]])


def test_debug_print_shows_values(capsys):
    def f(p):
        jax.debug.print("at {}", p[0])
        return p[0] ** 2

    found = jax.jit(lambda x: sj.laplacian(f, x))(np.array([[1.5]]))
    jax.effects_barrier()
    assert found == 2 and "at 1.5" in capsys.readouterr().out


def test_an_export_takes_any_number_of_points():
    def f(p):
        return jnp.tanh(p @ normal(2, 3)).sum() * jax.lax.lgamma(2 + p[0]) + jnp.abs(p @ p) ** 2

    step = jax.jit(jax.grad(lambda x: sj.laplacian(f, x).sum()))
    exported = jax.export.export(step)(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), float)
    )
    for x in POINTS, POINTS[:1]:
        close(exported.call(x), step(POINTS)[: len(x)])


def test_explain():
    found = sj.explain(lambda p: jnp.tanh(p @ normal(2, 40)) @ normal(40), POINTS, [DX**2 + DY**2])
    assert found.channels == ("1", "∂0", "∂1", "∂0^2 + ∂1^2")
    assert found.fused == ("linear(2, 40) → tanh → linear(40, 1)",) and not found.unfused


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sj.laplacian(scalar, np.arange(2)), TypeError, "floating-point.*int64"),
        (lambda: sj.laplacian(scalar, [0.5, 1.0]), TypeError, "array"),
        (lambda: sj.laplacian(scalar, np.zeros((3, 0))), ValueError, "at least one column"),
        (lambda: sj.laplacian(scalar, POINTS, point_axes=3), ValueError, "3 leading axes"),
        (lambda: sj.laplacian(scalar, POINTS, point_axes=-1), ValueError, "point_axes"),
        (lambda: sj.laplacian(jnp.dot, (POINTS, POINTS[:2])), ValueError, "alike in every array"),
        (lambda: sj.laplacian(scalar, {"x": POINTS}), TypeError, "array.*got dict"),
        (lambda: sj.laplacian(jnp.multiply, (*POINTS.T,)), ValueError, "pass point_axes=1"),
        (lambda: sj.laplacian(jnp.argmax, POINTS), TypeError, "f must return.*int64"),
        (lambda: sj.derivatives(scalar, POINTS, DX), TypeError, "must be a list"),
        (lambda: sj.derivatives(scalar, normal(3), [DX]), ValueError, r"partials\(3\)"),
        (lambda: sj.gradient(field, POINTS), ValueError, "one output per point"),
        (lambda: sj.divergence(scalar, POINTS), ValueError, "2 outputs per point"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
