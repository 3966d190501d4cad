"""What a plan did, in words."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sigmatower.algebra.operators import describe
from sigmatower.jets.lowering import Foreign
from sigmatower.jets.planning import Plan
from sigmatower.kernels.chain import Apply, Chain, Linear
from sigmatower.program.values import in_order


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it, or read its fields."""

    #: The operator that each channel carries.
    channels: tuple[str, ...]
    #: The steps of each chain that ran tile by tile in cache.
    fused: tuple[str, ...]
    #: Everything else that ran, each with the reason.
    unfused: tuple[str, ...]
    #: Whether first derivatives were taken by reverse mode, in place of channels.
    in_reverse: bool = False

    def __repr__(self) -> str:
        lines = [f"{len(self.channels)} channels: {', '.join(self.channels)}"]
        lines += ["first derivatives by reverse mode"] * self.in_reverse
        lines += [f"fused: {chain}" for chain in self.fused]
        return "\n".join(lines + [f"not fused: {item}" for item in self.unfused])


def explained(plan: Plan, ran: Iterable[tuple[Chain, str]], names: Sequence[str]) -> Explanation:
    """`ran` has each chain with why it was not fused, and `names` the foreign functions."""
    chains = [(_steps(chain), obstacle) for chain, obstacle in ran]
    foreign = [stage.work.function for stage in plan.stages if isinstance(stage.work, Foreign)]
    return Explanation(
        tuple(map(describe, plan.channels.basis.values())),
        tuple(steps for steps, obstacle in chains if not obstacle),
        tuple(f"{steps} ({obstacle})" for steps, obstacle in chains if obstacle)
        + tuple(f"{names[i]} (it has no fused form)" for i in foreign),
        plan.in_reverse,
    )


def _steps(chain: Chain) -> str:
    """Those that work on every point. Moving features about is left out."""
    names = []
    for op, _, output in chain.steps:
        if isinstance(op, Linear) and chain.slots[output].per_row:
            names.append(f"linear({op.inputs}, {op.outputs})")
        elif isinstance(op, Apply) and chain.slots[output].per_row:
            calls = (v.data[0].name for v in in_order(op.program.values[:1]) if v.op == "call")
            own = [*dict.fromkeys(calls), *[op.reduction] * bool(op.axes)]
            names.append("+".join(own) or "arithmetic")
    return " → ".join(names) or "copies"
