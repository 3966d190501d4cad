"""Calls, loops and conditions. A loop is unrolled, and every branch that may be taken is run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sigmatower.backends.jax import chains
from sigmatower.backends.jax.primitives import MEANINGS
from sigmatower.jax.interpreter import Interpreter, rule, widened
from sigmatower.jax.recording import Rows, Term, is_float
from sigmatower.jax.rules.elementwise import chosen, number
from sigmatower.jets import graph
from sigmatower.jets.graph import Node

_MOST_TURNS = 10_000


@rule(
    "jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint", thin=True, dtypes=True
)
def _call(it: Interpreter, *terms: Term, **params: Any) -> list[Term]:
    return it.evaluate(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], terms)


@rule(chains.forward_p.name, chains.tangents_p.name, chains.backward_p.name, dtypes=True)
def _chain(it: Interpreter, *terms: Term, **params: Any) -> Any:
    """Inside f, JAX has differentiated or batched another call."""
    meaning = functools.partial(MEANINGS[it.equation.primitive], **params)
    return it.call(meaning, terms, it.inputs)


@rule("custom_vjp_call", dtypes=True)
def _custom_vjp(it: Interpreter, *terms: Term, **_: Any) -> None:
    if any(isinstance(term, Node) and term.variables for term in terms):
        raise it.refusal("a custom_vjp serves reverse mode only; give it a custom_jvp instead")


def _entry(term: Any, i: int) -> Any:
    if isinstance(term, Rows):
        return Rows(term.array[:, i])
    return graph.take(term, i) if isinstance(term, Node) else term[i, ...]


@rule("scan", dtypes=True)
def _scan(it: Interpreter, *terms: Term, jaxpr: Any, length: int, reverse: bool, **_: Any) -> Any:
    def same(inner: Any, outer: Any) -> int:
        return sum(a.ndim == atom.aval.ndim for a, atom in zip(inner, outer, strict=True))

    # What is scanned over, and what is stacked, has one more axis outside the body.
    whole, carried = (
        same(jaxpr.in_avals, it.equation.invars),
        same(jaxpr.out_avals, it.equation.outvars),
    )
    constants, carry = terms[: whole - carried], [*terms[whole - carried : whole]]
    steps = {}
    for i in range(length)[:: -1 if reverse else 1]:
        results = it.evaluate(jaxpr, [*constants, *carry, *(_entry(x, i) for x in terms[whole:])])
        carry, steps[i] = results[:carried], results[carried:]
    for k, aval in enumerate(jaxpr.out_avals[carried:]):
        entries = [steps[i][k] for i in range(length)]
        empty = np.zeros((0, *aval.shape), aval.dtype)
        carry += it.call(lambda *xs: jnp.stack(xs), entries, [aval] * length) if length else [empty]
    return carry


@rule("while", dtypes=True)
def _while(
    it: Interpreter,
    *terms: Term,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> list[Term]:
    start = cond_nconsts + body_nconsts
    carry = [*terms[start:]]
    for _ in range(_MOST_TURNS):
        going = number(it.evaluate(cond_jaxpr, [*terms[:cond_nconsts], *carry])[0])
        if going is None:
            break
        if not going:
            return carry
        carry = it.evaluate(body_jaxpr, [*terms[cond_nconsts:start], *carry])
    raise it.refusal(
        f"its number of turns must be known when it is traced, and below {_MOST_TURNS}; use scan, "
        "or give the loop's result a custom_jvp"
    )


@rule("cond", dtypes=True)
def _cond(it: Interpreter, index: Term, *terms: Term, branches: Any, **_: Any) -> list[Term]:
    if (fixed := number(index)) is not None:
        return it.evaluate(branches[int(fixed)], terms)
    results = []
    every = zip(*(it.evaluate(branch, terms) for branch in branches), strict=True)
    for cases, aval in zip(every, branches[0].out_avals, strict=True):
        if is_float(aval.dtype):
            results.append(chosen(it, index, *cases))
        else:
            avals = [it.inputs[0], *[aval] * len(cases)]
            results += it.call(
                jax.lax.select_n, [index, *(widened(x, aval.shape) for x in cases)], avals
            )
    return results
