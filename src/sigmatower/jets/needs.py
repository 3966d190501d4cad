"""The fewest operators that the derivatives in a graph must be known along.

In a·u_xx + a·u_yy the two derivatives matter only through their sum, so one channel serves for
both. Write the change of a result as Σ (a product of factors)·(a linear form in the derivatives).
A change of the derivatives that no form sees leaves the result as it is. So it is enough to carry
the forms: give each form's value to its pivot, and zero to the other derivatives in it.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from sigmatower.algebra.operators import Polynomial, Terms
from sigmatower.jets import expressions, graph
from sigmatower.jets.graph import Node
from sigmatower.program.programs import operand
from sigmatower.program.values import ZERO, Value, constant, in_order, walk

Element: TypeAlias = tuple[Node, int]
#: For each product of factors and each element that is differentiated, the operator on it.
Forms: TypeAlias = dict[tuple[tuple[int, ...], Element], Polynomial]

# Wider results, longer sums and values with more forms, are taken as wanted in every term.
_MOST_TERMS = 2048


def numbers_in(roots: Sequence[Node]) -> list[int]:
    """The inputs whose values `operators` needs."""
    derived = (item for item in graph.in_order(roots) if item.derived)
    return sorted({arg.data for item in derived for arg in item.args if arg.op == "number"})


def operators(roots: Sequence[Node], numbers: Mapping[int, float]) -> list[Terms]:
    found: dict[Terms, None] = {}
    wanted = list(roots)
    for item in graph.in_order(roots):
        if not _is_followed(item):
            wanted += item.args
    elements = []

    def is_taken_whole(item: Node) -> bool:
        """Following its elements would find nothing more, or take too long."""
        copies = item.op == "gather" and all(
            arg.op == "derivative" and len(arg.data) == 1 for arg in item.args
        )
        return _is_followed(item) and (copies or item.width > _MOST_TERMS)

    for item in walk(wanted, lambda item: item.args if is_taken_whole(item) else ()):
        if item.op == "derivative":
            found.update(dict.fromkeys(item.data))
        elif _is_followed(item) and not is_taken_whole(item):
            elements += [(item, i) for i in range(item.width)]
    values, atoms = _as_values(elements, numbers)
    for forms in _forms(values, atoms):
        for polynomial in forms.values():
            found[tuple(sorted((m, c) for m, c in polynomial.items() if c))] = None
    return list(found)


def _is_followed(item: Node) -> bool:
    if item.op == "sum":
        return item.derived and item.args[0].width <= _MOST_TERMS
    return item.derived and item.op in ("pointwise", "gather")


def _as_values(
    elements: list[Element], numbers: Mapping[int, float]
) -> tuple[list[Value], dict[Value, tuple[Element, Terms]]]:
    """These elements as expressions, and which of their operands are derivatives."""
    parts: dict[Element, list[Element]] = {}

    def children(element: Element) -> list[Element]:
        parts[element] = _parts(*element) if _is_followed(element[0]) else []
        return parts[element]

    values: dict[Element, Value] = {}
    names: dict[Hashable, Value] = {}
    atoms = {}
    for element in walk(elements, children):
        (item, i), args = element, [values[part] for part in parts[element]]
        if item.op == "number":
            values[element] = constant(numbers[item.data])
        elif item.op == "constant":
            values[element] = constant(item.data.array.flat[i])
        elif item.op == "derivative":
            place, column = divmod(i, len(item.data))
            source = item.args[0], place
            if item.args[0].op == "gather":
                source = next(iter(_parts(*source)), source)
            atom = source, item.data[column]
            values[element] = names.setdefault(atom, operand(len(names))[0])
            atoms[values[element]] = atom
        elif not _is_followed(item):
            values[element] = names.setdefault(element, operand(len(names))[0])
        elif item.op == "pointwise":
            values[element] = expressions.substituted(item.data[0], args)
        else:
            values[element] = sum(args, ZERO)
    return [values[element] for element in elements], atoms


def _parts(item: Node, i: int) -> list[Element]:
    """The elements that element i is made of."""
    if item.op == "gather":
        place = int(item.data.array.flat[i])
        for arg in item.args:
            if 0 <= place < arg.width:
                return [(arg, place)]
            place -= arg.width
        return []
    index = np.unravel_index(i, item.shape)
    if item.op == "sum":
        terms = tuple(slice(None) if axis in item.data else n for axis, n in enumerate(index))
        return [(item.args[0], j) for j in graph.places(item.args[0])[terms].ravel().tolist()]
    return [(a, int(np.broadcast_to(graph.places(a), item.shape)[index])) for a in item.args]


def _forms(values: list[Value], atoms: Mapping[Value, tuple[Element, Terms]]) -> list[Forms]:
    found: dict[Value, Forms] = {}
    #: Each value as a number times a product of unknown factors; -i divides by factor i.
    factored: dict[Value, tuple[float, tuple[int, ...]]] = {}
    wanted, unknown = [], itertools.count(1)
    for value in in_order(values):
        args = value.args
        factored[value] = 1.0, (next(unknown),)
        terms: list[tuple[Value, float, tuple[int, ...]]] = []
        if value.op == "constant" and abs(value.data) < np.inf:
            factored[value] = value.data, ()
        elif value.op in ("mul", "fma"):
            (a, left), (b, right) = factored[args[0]], factored[args[1]]
            terms = [(args[0], b, right), (args[1], a, left), *((x, 1.0, ()) for x in args[2:])]
            if value.op == "mul":
                factored[value] = a * b, left + right
        elif value.op == "neg":
            terms, (a, left) = [(args[0], -1.0, ())], factored[args[0]]
            factored[value] = -a, left
        elif value.op == "add":
            terms = [(arg, 1.0, ()) for arg in args]
        elif value.op == "div" and factored[args[1]][0]:
            (a, left), (b, right) = factored[args[0]], factored[args[1]]
            over = tuple(-factor for factor in right)
            terms = [(args[0], 1 / b, over), (args[1], 1.0, (next(unknown),))]
            factored[value] = a / b, left + over
        else:
            terms = [(arg, 1.0, (next(unknown),)) for arg in args]

        forms: Forms = {((), atoms[value][0]): dict(atoms[value][1])} if value in atoms else {}
        for arg, number, factors in terms:
            for (others, element), polynomial in found[arg].items():
                total = forms.setdefault((tuple(sorted(others + factors)), element), {})
                for monomial, c in polynomial.items():
                    total[monomial] = total.get(monomial, 0) + number * c
        if len(forms) > _MOST_TERMS:
            wanted.append(forms)
        found[value] = forms if len(forms) <= _MOST_TERMS else {}
    return wanted + [found[value] for value in values]
