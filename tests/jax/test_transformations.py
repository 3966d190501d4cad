"""What JAX's transformations make of a call, fused and as XLA's own operations."""

import functools
import gc
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import sigmatower as st
from sigmatower.backends.jax import chains, ffi
from sigmatower.jax import explain, gradient, jacobian, laplacian
from tests.jax.checker import DX, DY, close, nested, normal, quickly

WEIGHTS = [normal(2, 10), normal(10), normal(10, 10) / 3, normal(10, seed=1)]
X = normal(6, 2)


def network(weights, point):
    first, bias, second, last = weights
    return jnp.sin(jnp.tanh(point @ first + bias) @ second) @ last


def ours(weights, x):
    return laplacian(lambda point: network(weights, point), x)


def theirs(weights, x):
    rows = nested(lambda p: network(weights, p), x.reshape(-1, 2), [[(0, 0), (1, 1)]])
    return rows[0].reshape(x.shape[:-1])


def loss(f):
    return lambda weights, x: (f(weights, x) ** 2).sum()


def doubled(weights):
    return [np.stack([w, w / 2]) for w in weights]


TRANSFORMATIONS = {
    "one point": lambda f: f(WEIGHTS, X[0]),
    "several axes": lambda f: f(WEIGHTS, X.reshape(3, 2, 2)),
    "no points": lambda f: jax.grad(loss(f))(WEIGHTS, X[:0]),
    "grad": lambda f: jax.value_and_grad(loss(f), (0, 1))(WEIGHTS, X),
    "jvp": lambda f: jax.jvp(f, (WEIGHTS, X), (WEIGHTS, X[::-1])),
    "jacrev": lambda f: jax.jacrev(f)(WEIGHTS, X),
    "grad of vmap": lambda f: jax.grad(loss(jax.vmap(f, (None, 1))))(WEIGHTS, X.T),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f), (None, 0))(WEIGHTS, X),
    "weights in a batch": lambda f: jax.grad(loss(jax.vmap(f, (0, None))))(doubled(WEIGHTS), X),
    "weights for each point": lambda f: jax.grad(loss(jax.vmap(f)))(doubled(WEIGHTS), X[:2]),
    "jvp of grad": lambda f: jax.jvp(lambda w: jax.grad(loss(f))(w, X), [WEIGHTS], [WEIGHTS]),
    "grad of grad": lambda f: jax.grad(lambda w: jax.grad(loss(f), 1)(w, X).sum())(WEIGHTS),
    "grad of scan and remat": lambda f: jax.grad(
        lambda w: jax.lax.map(jax.checkpoint(lambda x: f(w, x)), X.reshape(2, 3, 2)).sum()
    )(WEIGHTS),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformation(name):
    close(*(quickly(lambda f=f: TRANSFORMATIONS[name](f))() for f in (ours, theirs)))


@pytest.fixture(scope="module")
def expected():
    with jax.enable_x64():
        return quickly(jax.grad(loss(theirs)))(WEIGHTS, X)


def test_without_jit(expected):
    close(jax.grad(loss(ours))(WEIGHTS, X), expected)
    with jax.disable_jit():
        close(jax.grad(loss(ours))(WEIGHTS, X), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.1)])
def test_lower_precision(dtype, tolerance, expected):
    with jax.enable_x64(False):
        weights, x = jax.tree.map(lambda a: jnp.asarray(a, dtype), (WEIGHTS, X))
        found = jax.jit(jax.grad(loss(ours)))(weights, x)
    assert {g.dtype.name for g in found} == {dtype}
    close([np.asarray(g, float) for g in found], expected, tolerance)


@pytest.mark.parametrize("count", [1, 3])
def test_any_number_of_threads(count, expected, monkeypatch):
    monkeypatch.setattr(chains.threads, "count", lambda: count)
    step, x = jax.jit(jax.grad(loss(ours))), np.tile(X, (101, 1))
    first = step(WEIGHTS, x)
    close([g / 101 for g in first], expected)
    for _ in range(50):
        assert all(map(np.array_equal, step(WEIGHTS, x), first))


def test_the_cpu_runs_two_kernels_and_other_devices_none(expected):
    for f in ours, jax.vmap(ours, (None, 0)):
        traced = jax.jit(jax.grad(loss(f))).trace(WEIGHTS, X)
        assert traced.lower().as_text().count("custom_call") == 2
    for platform in "cuda", "tpu":
        assert "custom_call" not in traced.lower(lowering_platforms=(platform,)).as_text()
    exported = jax.export.export(jax.jit(jax.grad(loss(ours))))(WEIGHTS, X)
    assert "custom_call" not in exported.mlir_module()
    close(exported.call(WEIGHTS, X), expected)


def test_an_executable_keeps_its_kernels(expected):
    step = jax.jit(jax.grad(loss(ours))).lower(WEIGHTS, X).compile()
    chains._pass.cache_clear()
    chains.fusion.fused.cache_clear()
    gc.collect()
    close(step(WEIGHTS, X), expected)


def test_an_executable_whose_kernel_is_gone_raises():
    step = jax.jit(ours).lower(WEIGHTS, X).compile()
    digests = ffi._PASSES[:, ffi._DIGEST]
    digests *= -1  # as in a process that has only unpickled the executable
    try:
        with pytest.raises(jax.errors.JaxRuntimeError, match="kernel of another process"):
            step(WEIGHTS, X).block_until_ready()
    finally:
        digests *= -1


def test_a_gradient_in_many_inputs():
    def total(call, w, x):
        return (call(lambda p: jax.lax.lgamma(2 + jnp.tanh(p @ w)).sum(), x) ** 2).sum()

    calls = gradient, lambda f, x: jax.vmap(jax.grad(f))(x)
    steps = (quickly(jax.value_and_grad(functools.partial(total, call))) for call in calls)
    close(*(step(normal(40, 8) / 6, normal(5, 40)) for step in steps))


def test_an_unused_branch_adds_no_nan_to_a_gradient():
    def total(w):
        f = lambda p: jnp.where(p[0] > 0, jnp.sqrt(w * p[0]), (w * p[0]) ** 3)  # noqa: E731
        return laplacian(f, jnp.array([[-2.0], [4.0]])).sum()

    assert jax.grad(total)(1.0) == pytest.approx(-36.015625)
    assert jax.export.export(jax.jit(jax.grad(total)))(1.0).call(1.0) == pytest.approx(-36.015625)


def flux(call):
    """div((1 + u²)∇u), with u inside the inner call as well as outside it."""

    def residual(weights, x):
        u = lambda p: network(weights, p)  # noqa: E731
        return call(lambda p: (1 + u(p) ** 2) * call(u, p), x).trace(0, -2, -1)

    return residual


NESTED = {
    "flux": flux,
    "moved points": lambda call: (
        lambda w, x: call(lambda p: call(lambda q: network(w, q * p[0]), jnp.sin(p)), x)
    ),
    "several inner points": lambda call: (
        lambda w, x: call(lambda p: call(lambda q: network(w, q), jnp.stack([p, p[::-1], X[0]])), x)
    ),
    "fixed inner points": lambda call: (
        lambda w, x: call(lambda p: call(lambda q: network(w, q * p), X[0]), x)
    ),
    "jax.grad between": lambda call: (
        lambda w, x: call(jax.grad(lambda p: call(lambda q: network(w, q), p)[0]), x)
    ),
}


@pytest.mark.parametrize("name", NESTED)
def test_calls_nest(name):
    def by_jax(f, x):
        return jax.jacfwd(f)(x) if x.ndim == 1 else jax.vmap(jax.jacfwd(f))(x)

    steps = (jax.value_and_grad(loss(NESTED[name](call))) for call in (jacobian, by_jax))
    close(*(quickly(step)(WEIGHTS, X) for step in steps))


def test_a_nested_call_shares_the_channels():
    inner = jax.jit(lambda p: ours(WEIGHTS, p))
    inner(X[0])  # so that its jaxpr comes from the cache
    both = explain(inner, X, [DX**2 + DY**2])
    direct = explain(lambda p: network(WEIGHTS, p), X, [(DX**2 + DY**2) ** 2])
    assert len(both.channels) == len(direct.channels) and len(both.fused) == 1


def on_two_devices():
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    unit = st.get_activation("softabs")

    def activated(weights, x):
        def moved(p):
            q = p[jnp.array([1, 0])] * jnp.arange(2.0) + jnp.exp(weights[1][:2] / 2)
            return network(weights, q) + jax.scipy.special.gammaln(2 + jnp.sin(p[0]))

        return laplacian(moved, x) + unit.with_parameters(eps=weights[1][0] ** 2).forward(x[:, 0])

    step = jax.value_and_grad(loss(activated))
    expected = jax.jit(step)(WEIGHTS, X)
    rows, whole = PartitionSpec("points"), PartitionSpec()
    for kind in AxisType.Auto, AxisType.Explicit:
        mesh = jax.make_mesh((2,), ("points",), (kind,))
        x = jax.device_put(X, NamedSharding(mesh, rows))
        with jax.set_mesh(mesh):
            close(jax.jit(step)(WEIGHTS, x), expected)
            assert jax.jit(ours)(WEIGHTS, x).sharding.is_equivalent_to(x.sharding, 1)
            mapped = jax.shard_map(activated, in_specs=(whole, rows), out_specs=rows)
            sharded = jax.jit(jax.value_and_grad(loss(mapped)))
            close(sharded(WEIGHTS, x), expected)
            assert sharded.lower(WEIGHTS, x).as_text().count("sigmatower_pass") >= 2
    found = jax.pmap(step, in_axes=(None, 0))(WEIGHTS, X.reshape(2, 3, 2))
    close(jax.tree.map(lambda y: np.sum(y, 0), found), expected)
    assert "torch" not in sys.modules


def with_work_left_running():
    x = jnp.ones((400_000, 2), "float32")
    for dropped in True, False:
        step = jax.jit(jax.grad(loss(ours))).lower(WEIGHTS, x).compile()
        for _ in range(8):
            step(WEIGHTS, x)
        if dropped:
            del step
            chains._pass.cache_clear()
            chains.fusion.fused.cache_clear()
            jax.clear_caches()
            gc.collect()


@pytest.mark.parametrize("name", ["on_two_devices", "with_work_left_running"])
def test_in_a_process_of_its_own(name):
    code = f"from tests.jax.test_transformations import {name}; {name}()"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
