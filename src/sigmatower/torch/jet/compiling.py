"""A call under `torch.compile`, whose first stage, Dynamo, reads Python's bytecode.

Dynamo cannot follow jets, so it traces the network on plain tensors, into a graph of its own with
marks for the points and the derivatives. It thereby finds the weights, and guards on everything
that the network has read. The compiler's next stage runs that graph on jets, and sees the chains.
"""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.compiler import is_dynamo_compiling

from sigmatower import backends
from sigmatower.algebra.operators import Terms
from sigmatower.backends.torch import op
from sigmatower.program.formula import Formula
from sigmatower.program.recipes import build
from sigmatower.torch.jet import guards, running
from sigmatower.torch.jet.registry import rule
from sigmatower.torch.jet.running import Inputs, Network
from sigmatower.torch.jet.tensor import Jet

# The marks have shapes and no values, since they are never run.
_library = torch.library.Library("sigmatower", "FRAGMENT")
_library.define("points(Tensor x, int axes, bool strict) -> Tensor")
_library.define(
    "differentiated(Tensor y, str monomials, float[] coefficients, bool stacked) -> Tensor"
)
_library.define("shaped(Tensor slopes, int place, SymInt[] shape) -> Tensor")
_SHAPED = torch.ops.sigmatower.shaped.default
_POINTS = torch.ops.sigmatower.points.default
_DIFFERENTIATED = torch.ops.sigmatower.differentiated.default


def _differentiated_shape(y: Tensor, monomials: str, coefficients: Any, stacked: bool) -> Tensor:
    return y.new_empty([*y.shape, *[len(ast.literal_eval(monomials))] * stacked])


torch.library.register_fake(_POINTS, lambda x, *options: x.new_empty(x.shape), lib=_library)
torch.library.register_fake(_SHAPED, lambda y, place, shape: y.new_empty(shape), lib=_library)
torch.library.register_fake(_DIFFERENTIATED, _differentiated_shape, lib=_library)


def remembered(function: Any, *args: Any) -> Any:
    """Call a function that has a cache, of which Dynamo would warn."""
    return (function.__wrapped__ if is_dynamo_compiling() else function)(*args)


def differentiated(y: Any, polynomials: Any, inputs: Inputs, stacked: bool = False) -> Any:
    if not is_dynamo_compiling():
        return running.differentiated(y, polynomials, inputs, stacked)
    every = polynomials if stacked else (polynomials,)
    monomials = repr(tuple([tuple([m for m, _ in terms]) for terms in every]))
    return _DIFFERENTIATED(y, monomials, [c for terms in every for _, c in terms], stacked)


def shaped(slopes: Tensor, inputs: Inputs, place: int) -> Any:
    if not is_dynamo_compiling():
        return inputs.shaped(slopes, place)
    return _SHAPED(slopes, place, inputs.xs[place].shape)


def run(
    net: Network, inputs: Inputs, polynomials: Sequence[Terms], results: Callable[[Any], Any]
) -> Any:
    return (_captured if is_dynamo_compiling() else running.run)(net, inputs, polynomials, results)


def _captured(
    net: Network, inputs: Inputs, polynomials: Sequence[Terms], results: Callable[[Any], Any]
) -> Any:
    if not is_dynamo_compiling():  # Dynamo has given up, and runs this function as it is
        return torch.compiler.disable(running.run)(net, inputs, polynomials, results)

    def marked() -> Any:
        return results(net(*[_POINTS(x, len(inputs.counts), inputs.strict) for x in inputs.xs]))

    def body() -> Any:  # a hook may set an attribute, as the older weight_norm does
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(marked)

    # Attention's fast path, which torch never takes with a jet, has no derivatives.
    fast = torch.backends.mha.get_fastpath_enabled()
    try:  # Dynamo cannot resume in here, so after a graph break it compiles no part of the call
        torch.backends.mha._is_fastpath_enabled = False
        found = dynamo_bypassing_wrapper(_on_jets, body)
        torch._dynamo.comptime.comptime(_rehearse)
    finally:
        torch.backends.mha._is_fastpath_enabled = fast
    return found


def require_jets() -> None:
    """For code that does something else with a jet than with a tensor, and so cannot be traced."""
    if is_dynamo_compiling():
        torch._dynamo.comptime.comptime(_break_in_a_network)


def _in_a_network(context: Any) -> bool:
    return any(node.target is _POINTS for node in context.graph().nodes)


def _break_in_a_network(context: Any) -> None:
    if _in_a_network(context):
        context.graph_break("a network that calls `compose` cannot be traced inside derivatives")


def _rehearse(context: Any) -> None:
    """What jets cannot do in a trace becomes a graph break, and is done or refused without one."""
    if _in_a_network(context):  # the outer call's rehearsal includes this one
        return
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    node = next(n for n in reversed(context.graph().nodes) if n.target is dynamo_bypassing_wrapper)
    _, body, *args = node.args
    examples = [arg.meta["example_value"] for arg in args]
    try:
        with tracer.fake_mode, tracer.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
            _on_jets(tracer.output.nn_modules[body.target])(*examples)
    except Exception as error:
        context.graph_break(f"derivatives cannot be traced: {type(error).__name__}: {error}")


class _Interpreter(fx.Interpreter):
    def map_nodes_to_values(self, args: Any, n: fx.Node) -> Any:
        """With Python's own lists, where fx has a class of its own."""
        return _thawed(super().map_nodes_to_values(args, n))


def _thawed(x: Any) -> Any:
    if isinstance(x, dict):
        return {key: _thawed(item) for key, item in x.items()}
    if isinstance(x, list):
        return [*map(_thawed, x)]
    return tuple(map(_thawed, x)) if type(x) is tuple else x


def _on_jets(module: fx.GraphModule) -> Callable[..., Any]:
    return functools.partial(_interpret, module)


def _interpret(module: fx.GraphModule, *args: Any) -> Any:
    """The graph is the network, and from the first derivative on, what is made of its output."""
    *nodes, output = module.graph.nodes
    interpreter = _Interpreter(module)
    values: dict[fx.Node, Any] = interpreter.env
    values |= zip(module.graph.find_nodes(op="placeholder"), args, strict=True)
    starts = [node for node in nodes if node.target is _POINTS]
    marks = [node for node in nodes if node.target is _DIFFERENTIATED]
    split = nodes.index(marks[0]) if marks else len(nodes)
    given = [interpreter.fetch_args_kwargs_from_env(node)[0] for node in starts]
    inputs = Inputs([x for x, _, _ in given], given[0][1], not given[0][2])
    polynomials: dict[fx.Node, Any] = {}

    def step(node: fx.Node) -> None:
        if node in marks:
            y, _, _, stacked = interpreter.fetch_args_kwargs_from_env(node)[0]
            own = polynomials[node] if stacked else polynomials[node][0]
            values[node] = running.differentiated(y, own, inputs, stacked)
        elif node.target is _SHAPED:
            values[node] = inputs.shaped(*interpreter.fetch_args_kwargs_from_env(node)[0][:2])
        elif node not in values:
            values[node] = interpreter.run_node(node)
        for dead in interpreter.user_to_last_uses.get(node, ()):
            del values[dead]

    def network(*jets: Tensor) -> list[Tensor]:
        values.update(zip(starts, jets, strict=True))
        for node in nodes[:split]:
            step(node)
        return [values[node.args[0]] for node in marks]

    def results(_: Any) -> dict[fx.Node, Tensor]:
        for node in nodes[split:]:
            step(node)
        made = (node for node in output.all_input_nodes if node in nodes[split:])
        return {node: values[node] for node in made if isinstance(values[node], Tensor)}

    def number(node: fx.Node) -> float:
        """A coefficient that Dynamo has made a symbol is fixed again, since it shapes the chain."""
        return float(known(node))

    def known(node: fx.Node) -> Any:
        if node not in values:
            fx.map_arg((node.args, node.kwargs), known)
            values[node] = interpreter.run_node(node)
        return values[node]

    for node in marks:
        monomials = ast.literal_eval(node.args[1])
        coefficients = iter(fx.map_arg(node.args[2], number))
        polynomials[node] = tuple(tuple((m, next(coefficients)) for m in p) for p in monomials)
    every = [terms for own in polynomials.values() for terms in own]
    found = running.run(network, inputs, every, results)
    # A network with side effects returns all its values. The compiler drops the unused ones.
    return fx.map_arg(output.args[0], lambda n: found[n] if n in found else _kept(values[n]))


def _kept(value: Any) -> Any:
    return value.value if type(value) is Jet and not value.call.is_open else value


@rule(op.operator)
def _program(key: str, operands: Sequence[Any]) -> list[Any]:
    """An activation of this library, which Dynamo has traced as for a plain tensor."""
    recipe, _, arguments = key.removesuffix(")").partition("(")
    if recipe not in ("derivative", "tower"):
        raise guards.no_rule(op.operator)
    formula, _, n = arguments.rpartition(", ")
    z, *parameters = operands
    return [getattr(backends, recipe)(build(formula, Formula), int(n), z, parameters)]
