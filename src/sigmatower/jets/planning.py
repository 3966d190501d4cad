"""From a graph to a plan: choose channels, merge pointwise nodes, and cut the steps into chains."""

import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sigmatower.algebra.channels import Channels, channels
from sigmatower.jets import graph, needs
from sigmatower.jets.expressions import FIRST, SECOND, degrees
from sigmatower.jets.folding import folded
from sigmatower.jets.graph import Node
from sigmatower.jets.lowering import Coefficients, Foreign, Lowering, Part
from sigmatower.jets.readout import Readout
from sigmatower.kernels.chain import Chain, Step, keyed
from sigmatower.program.programs import operand
from sigmatower.program.values import walk

# Nodes times (channels + products) in one program. Past this, compiling costs more than it saves.
_LARGEST_PROGRAM = 2500
# Past this many channels and products, the last layer shares the others' program, which saves up to
# a second of compiling.
_LARGEST_OWN_PROGRAM = 400


class Stage(NamedTuple):
    """A chain on one set of rows, or a foreign function. Its arrays are numbered as the plan's."""

    work: Chain | Foreign
    rows: int | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@dataclass(eq=False)
class Plan:
    channels: Channels
    #: The arrays to start from: the place of an input, a `Table`, or a node whose value is known.
    sources: dict[int, Hashable]
    stages: list[Stage]
    #: The array of each root, of shape (rows, width).
    outputs: tuple[int, ...]
    #: Whether first derivatives are taken by reverse mode, and not carried as channels.
    in_reverse: bool
    #: The tables as a front end's arrays, by device.
    constants: dict[Hashable, dict[int, Any]] = field(default_factory=dict)


numbers_in = functools.lru_cache(256)(needs.numbers_in)


@functools.lru_cache(256)
def plan(
    roots: tuple[Node, ...], numbers: tuple[float, ...], known: frozenset[Node], few_points: bool
) -> Plan:
    """How to compute the values of the roots. `numbers` are those that `numbers_in` names."""
    given = dict(zip(numbers_in(roots), numbers, strict=True))
    roots = tuple(map(graph.value, roots))
    readout = Readout(roots, channels(needs.operators(roots, given)), known)
    carried = readout.channels
    originals = tuple(readout.known.items())
    sources, stages, outputs = _lowered(readout.results, carried, originals, few_points)
    tables = {
        slot: source.table(carried)
        if type(source) is Coefficients
        else readout.tables.get(source, source)
        for slot, source in sources.items()
    }
    return Plan(carried, tables, stages, outputs, readout.in_reverse)


@functools.lru_cache(256)
def _lowered(
    results: tuple[Node, ...],
    carried: Channels,
    known: tuple[tuple[Node, Node], ...],
    few_points: bool,
) -> tuple[dict[int, Any], list[Stage], tuple[int, ...]]:
    """All of a plan that does not depend on the operators' coefficients."""
    results, originals = folded(results, carried.algebra.size, dict(known), few_points)
    wanted = _wanted(results, carried, originals)
    leaves = {new: old for new, old in originals.items() if wanted.get(new) == {0}}
    lowering = Lowering(carried)
    for group in _groups(results, wanted, leaves, carried):
        node = group[-1]
        if node in leaves:
            lowering.parts[node] = [Part(lowering.source(leaves[node], node), (0,))]
        else:
            lowering.lower(group, wanted[node])
    outputs = tuple(lowering.stacked(result, (0,), result) for result in results)
    stages = _stages(lowering, outputs, any(result.singular for result in results))
    used = {*outputs, *(slot for stage in stages for slot in stage.inputs)}
    return {i: source for i, source in lowering.sources.items() if i in used}, stages, outputs


def _wanted(
    roots: Sequence[Node], carried: Channels, known: Collection[Node]
) -> dict[Node, set[int]]:
    """The channels of each node that the roots need. Each node comes before its arguments."""
    wanted: dict[Node, set[int]] = defaultdict(set, {root: {0} for root in roots})
    found = {}
    for node in reversed(graph.in_order(roots)):
        if node in wanted:
            found[node] = own = wanted[node]
            if node not in known or own != {0}:
                passed, active = _passed(node, own, carried), node.active
                for arg in node.args:
                    wanted[arg] |= passed if arg.variables and arg in active else {0}
    return found


def _passed(node: Node, own: set[int], carried: Channels) -> Set[int]:
    """The channels that a node reads. So the last layer of a Laplacian makes no slopes."""
    if node.op == "channels":
        small = carried.algebra.size + len(carried.algebra.products) <= _LARGEST_OWN_PROGRAM
        return {0, *node.data} if small else carried.behind(node.data)
    if node.op != "pointwise" or own == {0}:
        return own
    moving = [operand(i)[0] for i, arg in enumerate(node.args) if arg.variables]
    return own if degrees(node.data[0], moving) <= {0, 1} else carried.behind(own)


def _groups(
    roots: Sequence[Node], wanted: dict[Node, set[int]], leaves: Collection[Node], carried: Channels
) -> list[list[Node]]:
    """The nodes in order, each after the pointwise nodes that are computed inside its step."""
    most = max(3, _LARGEST_PROGRAM // (carried.algebra.size + len(carried.algebra.products)))
    groups: dict[Node, list[Node]] = {}
    users: dict[Node, set[Node]] = defaultdict(set)

    def fits(node: Node, user: Node) -> bool:
        like = user if user.op == "pointwise" else user.args[0]
        alike = (node.shape, node.dtype, node.rows) == (like.shape, like.dtype, like.rows)
        takes = user.op in ("pointwise", "sum", "max") and len(groups[user]) < most
        return alike and takes and wanted[node] <= carried.behind(wanted[user])

    for node in wanted:
        inside = node.op == "pointwise" and not (node in roots or node in leaves)
        if inside and len(users[node]) > 1:  # adding a bias again costs less than keeping the sum
            inside = node.data[0] is FIRST + SECOND and node.args[1].rows is None
        steps = users[node] if inside and all(fits(node, user) for user in users[node]) else {node}
        for step in steps:
            groups.setdefault(step, []).append(node)
        for arg in () if node in leaves else node.args:
            users[arg] |= steps
    return [group[::-1] for group in reversed(groups.values())]


def _stages(lowering: Lowering, outputs: tuple[int, ...], singular: bool) -> list[Stage]:
    """Each foreign step ends a chain, and a chain has one set of rows."""
    making = {step.output: step for step in lowering.steps}
    needed = set(walk(outputs, lambda slot: making[slot].inputs if slot in making else ()))
    depth: dict[int, int] = defaultdict(int)
    groups: dict[tuple[int, int | None, int], list[Step]] = defaultdict(list)
    for step in (step for step in lowering.steps if step.output in needed):
        level, rows = max(depth[slot] for slot in step.inputs), lowering.rows[step.output]
        foreign = isinstance(step.op, Foreign)
        depth[step.output] = level + foreign
        groups[level, rows, step.output + 1 if foreign else 0].append(step)
    if len(groups) == 2 and not any(key[2] for key in groups) and (0, None, 0) in groups:
        shared = groups.pop((0, None, 0))  # what all rows share goes into the only chain
        next(iter(groups.values()))[:0] = shared

    stages = []
    for key in sorted(groups, key=lambda key: (key[0], key[2], key[1] is not None)):
        steps = groups[key]
        made = [step.output for step in steps]
        inputs = list(dict.fromkeys(slot for step in steps for slot in step.inputs))
        if isinstance(steps[0].op, Foreign):
            stages.append(Stage(steps[0].op, key[1], steps[0].inputs, tuple(made)))
            continue
        others = (step for own in groups.values() if own is not steps for step in own)
        kept = sorted({*outputs, *(slot for step in others for slot in step.inputs)} & set(made))
        inputs = [slot for slot in inputs if slot not in set(made)]
        place = {slot: i for i, slot in enumerate(inputs + made)}
        chain = keyed(
            [lowering.slots[slot] for slot in place],
            [Step(s.op, tuple(place[slot] for slot in s.inputs), place[s.output]) for s in steps],
            [place[slot] for slot in kept],
            singular,
        )
        stages.append(Stage(chain, key[1], tuple(inputs), tuple(kept)))
    return stages
