"""Compare `derivatives` with nested `jax.jvp`, in value and in gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import sigmatower as st
from sigmatower.jax import derivatives

DX, DY = st.partials(2)
POINTS = np.array([[0.3, -0.7], [-0.45, 0.2], [0.8, 0.55]])
#: Operators as the columns that each of their terms differentiates in.
SECOND = [[()], [(0,)], [(0, 1)], [(0, 0), (1, 1)]]
THIRD = [[(1,)], [(0, 0, 1)]]

# The references are large and run once, so optimising them would take most of the time.
_QUICK = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    _QUICK["xla_cpu_use_fusion_emitters"] = False
quickly = functools.partial(jax.jit, compiler_options=_QUICK)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def nested(f, x, operators):
    """Every term is a row of directions, padded with zeros, so that one nest serves them all."""
    terms = [term for operator in operators for term in operator]
    order, axes = max(map(len, terms)), np.eye(x.shape[-1] + 1, x.shape[-1], dtype=x.dtype)

    def orders(point, directions):
        def raised(lower, direction):
            def function(p):
                values, slopes = jax.jvp(lower, (p,), (direction,))
                return [*values, slopes[-1]]

            return function

        function = lambda p: [f(p)]  # noqa: E731
        for direction in directions:
            function = raised(function, direction)
        return function(point)

    directions = axes[np.array([[*term, *[-1] * (order - len(term))] for term in terms], int)]
    found = jax.vmap(jax.vmap(orders, (0, None)), (None, 0))(x, directions)
    each = iter(jax.tree.map(lambda y, i=i: y[i], found[len(t)]) for i, t in enumerate(terms))
    return tuple(
        jax.tree.map(lambda *ys: sum(ys), *(next(each) for _ in operator)) for operator in operators
    )


def symbolic(operators, dimension):
    d = st.partials(dimension)
    return [sum(np.prod([1, *(d[i] for i in term)]) for term in terms) for terms in operators]


def close(ours, theirs, tolerance=1e-10):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert a.shape == b.shape and a.dtype == b.dtype
        assert np.isfinite(b).all()
        scale = 1e-3 + np.abs(b).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale)


def with_gradient(apply):
    def loss(weights, x):
        results = apply(weights, x)
        return sum(jnp.log1p((1 + y) ** 2).sum() for y in jax.tree.leaves(results)), results

    return quickly(jax.grad(loss, (0, 1), has_aux=True))


def check(f, weights, x=POINTS, operators=SECOND, tolerance=1e-10, reference=None, **options):
    """`f` takes (weights, one point)."""
    symbols, reference = symbolic(operators, x.shape[-1]), reference or f
    ours = with_gradient(lambda w, x: derivatives(lambda p: f(w, p), x, symbols, **options))
    theirs = with_gradient(lambda w, x: nested(lambda p: reference(w, p), x, operators))
    close(ours(weights, x), theirs(weights, x), tolerance)
