"""The mathematics of each primitive: the steps that carry its channels.

A node becomes a few arrays, its parts, each with some of its channels. A channel in no part is
zero, and a channel that is the same at every point is in a part with no rows. So the input's slopes
go through the first layer once, and what does not depend on t has no channels in t.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sigmatower.algebra.channels import Channels
from sigmatower.algebra.lifting import Parts, carried, components, restacking
from sigmatower.jets import expressions, functions, graph
from sigmatower.jets.graph import Node, Table
from sigmatower.kernels.chain import Apply, Gather, Linear, Op, Slot, Step, Unstack
from sigmatower.kernels.layout import Shape
from sigmatower.program.programs import Program, operand
from sigmatower.program.serial import serialise
from sigmatower.program.values import ZERO, Value, in_order
from sigmatower.program.values import node as operation


class Part(NamedTuple):
    slot: int
    channels: tuple[int, ...]


class Foreign(NamedTuple):
    """A step that the front end runs: its function, on stacks that have the same channels."""

    function: int


class Coefficients(NamedTuple):
    """These channels of some variables, or without any variables the product table's numbers."""

    dtype: str
    variables: tuple[int, ...] = ()
    channels: tuple[int, ...] = ()

    def table(self, carried: Channels) -> Table:
        slopes = [*carried.slopes(self.variables, self.channels).values()]
        return Table.of(slopes or carried.numbers, self.dtype)


class Lowering:
    """Slots and steps, as in a chain, but for several sets of rows and with foreign steps."""

    def __init__(self, channels: Channels) -> None:
        self.channels = channels
        self.slots: list[Slot] = []
        self.rows: list[int | None] = []
        #: What each slot that no step makes is: an input's place, a table or a known node.
        self.sources: dict[int, Hashable] = {}
        self.steps: list[Step] = []
        self.parts: dict[Node, list[Part]] = {}
        self._made: dict[Hashable, int] = {}

    def _slot(self, key: Hashable, size: int, width: int, dtype: str, rows: int | None) -> int:
        if key not in self._made:
            self._made[key] = len(self.slots)
            self.slots.append(Slot(size, width, rows is not None, dtype))
            self.rows.append(rows)
        return self._made[key]

    def source(self, source: Hashable, like: Node) -> int:
        slot = self._slot((source, 0), 0, like.width, like.dtype, like.rows)
        self.sources[slot] = source
        return slot

    def _shared_stack(self, source: Table | Coefficients) -> int:
        size, *shape = (source if isinstance(source, Table) else source.table(self.channels)).shape
        slot = self._slot((source, size), size * (size > 1), math.prod(shape), source.dtype, None)
        self.sources[slot] = source
        return slot

    def step(
        self, op: Op | Foreign, inputs: Sequence[int], size: int, width: int, dtype: str
    ) -> int:
        count = len(self.slots)
        rows = next((self.rows[i] for i in inputs if self.rows[i] is not None), None)
        slot = self._slot((type(op).__name__, op, *inputs, dtype), size, width, dtype, rows)
        if slot == count:
            self.steps.append(Step(op, tuple(inputs), slot))  # type: ignore[arg-type]
        return slot

    def lower(self, group: Sequence[Node], wanted: Collection[int]) -> None:
        """Make the `wanted` channels of the last node. The others are computed inside its step."""
        node = group[-1]
        match node.op:
            case "input" | "number" | "constant":
                parts = [Part(self.source(node.data, node), (0,))]
            case "variable":
                parts = self._variable(node, wanted)
            case "pointwise" | "sum" | "max":
                parts = self._pointwise(group, (0,) if node.op == "max" else sorted(wanted))
            case "linear":
                x, weight = node.args
                op = Linear(x.shape[-1], node.shape[-1], node.data)
                inputs = self.parts[weight][0].slot
                parts = [self._each(op, [p.slot, inputs], p, node) for p in self._within(x, wanted)]
            case "gather":
                parts = self._gather(node, wanted)
            case "foreign":
                have = self._channels(p for arg in node.args for p in self._within(arg, wanted))
                stacks = [self.stacked(arg, have, arg) for arg in node.args]
                parts = [self._each(Foreign(node.data), stacks, Part(stacks[0], have), node)]
                self.rows[parts[0].slot] = node.rows
            case _:
                parts = [Part(self._read(node), (0,))]
        self.parts[node] = parts

    def _each(self, op: Op | Foreign, inputs: Sequence[int], like: Part, node: Node) -> Part:
        """A linear map acts on each channel alone."""
        size = self.slots[like.slot].size
        return like._replace(slot=self.step(op, inputs, size, node.width, node.dtype))

    def _within(self, node: Node, wanted: Collection[int]) -> list[Part]:
        return [part for part in self.parts[node] if any(k in wanted for k in part.channels)]

    def _channels(self, parts: Iterable[Part]) -> tuple[int, ...]:
        return tuple(sorted({k for part in parts for k in part.channels}))

    def _has_rows(self, part: Part) -> bool:
        return self.slots[part.slot].per_row

    def stacked(self, node: Node, channels: tuple[int, ...], like: Node | None) -> int:
        """One slot with these channels of the node, with the rows of `like` if that is given."""
        parts = self._within(node, channels)
        slots, shapes = [part.slot for part in parts], [(node.width,)] * len(parts)
        if like and like.rows is not None and not any(map(self._has_rows, parts)):
            rows = next(part for part in self.parts[like] if self._has_rows(part)).slot
            slots += [self.step(Gather((-1,)), [rows], self.slots[rows].size, 1, like.dtype)]
            shapes += [(1,)]
        elif [part.channels for part in parts] == [channels]:
            return slots[0]
        places = {k: (i, j) for i, part in enumerate(parts) for j, k in enumerate(part.channels)}
        sizes = tuple(self.slots[slot].size for slot in slots)
        program = restacking(sizes, tuple(map(places.get, channels)))
        return self._apply(program, slots, shapes, (), node)

    def _apply(
        self, program: Program, slots: list[int], shapes: Sequence[Shape], axes: Shape, node: Node
    ) -> int:
        op = Apply(program, tuple(shapes), axes, "max" if node.op == "max" and axes else "sum")
        return self.step(op, slots, program.results[0].size, node.width, node.dtype)

    def _variable(self, node: Node, wanted: Collection[int]) -> list[Part]:
        (at,), moving = node.args, node.data.array.ravel().tolist()
        slopes = {} if node.derived else self.channels.slopes(moving, wanted)
        if not slopes:
            return self.parts[at]
        own = Part(
            self._shared_stack(Coefficients(node.dtype, tuple(moving), tuple(slopes))),
            tuple(slopes),
        )
        if not at.variables:
            return [*self.parts[at], own]
        # The points of a nested call move with the outer variables too.
        shift = graph.with_args(node, (graph.constant(np.zeros(node.shape), node.dtype),))
        self.parts[shift] = [own]
        return self._pointwise([functions.add(at, shift)], sorted(wanted))

    def _gather(self, node: Node, wanted: Collection[int]) -> list[Part]:
        index = node.data.array.ravel()
        if len(node.args) == 1 and np.array_equal(index, range(node.args[0].width)):
            return self.parts[node.args[0]]
        parts = [part for arg in node.args for part in self._within(arg, wanted)]
        with_rows = self._channels(filter(self._has_rows, parts))
        shared = tuple(k for k in self._channels(parts) if k not in with_rows)
        like = next((arg for arg in node.args if arg.rows is not None), None)
        found = []
        for channels, rows in (with_rows, like), (shared, None):
            # An argument with none of these channels gives zeros.
            held = [any(k in channels for k in self._channels(self.parts[a])) for a in node.args]
            if any(held):
                kept = np.repeat(held, [arg.width for arg in node.args])
                places = np.append(np.where(kept, np.cumsum(kept) - 1, -1), -1)[index]
                args = [arg for arg, holds in zip(node.args, held, strict=True) if holds]
                slots = [self.stacked(arg, channels, rows) for arg in args]
                op = Gather(tuple(places.tolist()))
                found.append(self._each(op, slots, Part(slots[0], channels), node))
        return found

    def _read(self, node: Node) -> int:
        """Channels as features."""
        (arg,) = node.args
        parts = self._within(arg, node.data) or self.parts[arg][:1]
        channels = self._channels(parts)
        slot = self.stacked(arg, channels, arg)
        if self.slots[slot].size:
            slot = self.step(Unstack(), [slot], 0, arg.width * len(channels), node.dtype)
        if channels == node.data:
            return slot
        place = {k: i for i, k in enumerate(channels)}
        columns = np.array([place.get(k, -1) for k in node.data], int)
        index = np.where(columns < 0, -1, np.arange(arg.width)[:, None] * len(channels) + columns)
        return self.step(Gather(tuple(index.ravel().tolist())), [slot], 0, node.width, node.dtype)

    def _pointwise(self, group: Sequence[Node], wanted: Sequence[int]) -> list[Part]:
        """One program for all these nodes, of which the last may be a reduction."""
        node = group[-1]
        reduces = node.op != "pointwise"
        shape = node.args[0].shape if reduces else node.shape
        needed = sorted(self.channels.behind(wanted))
        values: dict[Node, Value] = {}
        jets: list[tuple[Shape, list[Part]]] = []

        def read(own: Shape, parts: list[Part]) -> Value:
            jets.append(((1,) * (len(shape) - len(own)) + own, parts))
            return operand(len(jets) - 1)[0]

        for member in group:
            for arg in member.args:
                if arg not in values:
                    values[arg] = read(arg.shape, self._within(arg, needed))
            args = [values[arg] for arg in member.args]
            if member.op != "pointwise":
                values[member] = args[0] if member.op == "sum" else expressions.still(args[0])
                continue
            values[member] = expressions.substituted(member.data[0], args)
            if absent := self._absent(member, needed):
                mask = read(member.dependence.shape, [absent])
                values[member] = operation("without", values[member], mask)

        def program(wanted: Sequence[int], rows: bool) -> tuple[Program, list[int], list[Shape]]:
            """With `rows` false, the parts that have rows are left out."""
            slots: list[int] = []
            shapes: list[Shape] = []
            described: list[Parts] = []
            for own, parts in jets:
                parts = [part for part in parts if rows or not self._has_rows(part)]
                described.append(tuple(part.channels for part in parts))
                slots += [part.slot for part in parts]
                shapes += [own] * len(parts)
            sizes = tuple(self.slots[slot].size for slot in slots)
            algebra = self.channels.algebra
            made = carried(algebra, serialise(values[node]), tuple(described), sizes, tuple(wanted))
            if len(made.sizes) > len(slots):
                slots.append(self._shared_stack(Coefficients(node.dtype)))
                shapes.append((1,) * len(shape))
            return made, slots, shapes

        axes = node.data if reduces else ()
        whole, slots, shapes = program(wanted, True)
        made = {k: v for k, v in zip(wanted, whole.values, strict=True) if not k or v is not ZERO}
        parts = []
        # A part that comes through as it is, such as the slopes when a bias is added, is no work.
        for i, part in enumerate(part for _, own in jets for part in own):
            same = [made.get(k) for k in part.channels] == [*operand(i, whole.sizes[i])]
            rows = 0 not in part.channels or self.rows[part.slot] == node.rows
            if (
                same
                and rows
                and not reduces
                and (shapes[i], self.slots[part.slot].dtype) == (shape, node.dtype)
            ):
                parts.append(part)
                made = {k: v for k, v in made.items() if k not in part.channels}
        shared = self._shared(made, slots, shapes, shape) if node.rows is not None else []
        if shared:
            apart, own_slots, own_shapes = program(wanted, False)
            picked = components(apart, tuple(map(wanted.index, shared)))
            parts.append(
                Part(self._apply(picked, own_slots, own_shapes, axes, node), tuple(shared))
            )
        if rest := tuple(k for k in made if k not in shared):
            picked = components(whole, tuple(map(wanted.index, rest)))
            parts.insert(0, Part(self._apply(picked, slots, shapes, axes, node), rest))
        return parts

    def _shared(
        self, made: dict[int, Value], slots: list[int], shapes: list[Shape], shape: Shape
    ) -> list[int]:
        """The channels that are the same at every point."""
        rows = [self.slots[slot].per_row for slot in slots]
        own = [own for own, has_rows in zip(shapes, rows, strict=True) if not has_rows]
        if not own or np.broadcast_shapes(*own) != shape:
            return []
        varying: set[Value] = set()
        for value in in_order(made.values()):
            if rows[value.data[0]] if value.op == "operand" else not varying.isdisjoint(value.args):
                varying.add(value)
        return [k for k, value in made.items() if k and value not in varying]

    def _absent(self, node: Node, wanted: Sequence[int]) -> Part | None:
        """The channels that some elements lack, which must stay 0 where a tower is not finite."""
        if node.derived or not node.singular or not node.dependence.ndim:
            return None
        kinds, which = np.unique(node.dependence, return_inverse=True)
        lacks = np.array([self.channels.beyond(variables) for variables in kinds])
        channels = tuple(k for k in wanted if lacks[:, k].any() and not lacks[:, k].all())
        masks = [lacks[which.ravel(), k] for k in channels]
        return Part(self._shared_stack(Table.of(masks, node.dtype)), channels) if channels else None
