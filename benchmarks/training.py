"""Race one training step of a physics-informed network: python -m benchmarks.training --help"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter

import numpy as np
import torch

from benchmarks.peers import CONTENDERS, Array, Step
from benchmarks.timing import geometric_mean, hardware, print_table, race, some_of
from benchmarks.workloads import SUITES, Workload

OURS, BASELINE = "sigmatower", "nested"
# Of the gradient's norm. Rounding reaches 3e-6 and 1e-15.
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-12}


@dataclass
class Result:
    """What was measured on one workload, by contender."""

    seconds: dict[str, float] = field(default_factory=dict)
    first_call: dict[str, float] = field(default_factory=dict)
    saved_bytes: dict[str, float] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # the reason
    disagreement: float = 0.0


def flatten(gradients: Sequence[Array]) -> np.ndarray:
    return np.concatenate([np.ravel(g.cpu() if torch.is_tensor(g) else g) for g in gradients])


def saved_bytes(step: Step) -> int:
    """The size of the distinct storages that autograd saves for the backward pass."""
    storages = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        step()
    return sum(storage.nbytes() for storage in storages.values())


def finished(step: Step, device: str) -> Sequence[Array]:
    gradients = step()
    torch.get_device_module(device).synchronize()
    return gradients


def measure(workload: Workload, names: Sequence[str], device: str, rounds: int) -> Result:
    """Build each contender's step, check its gradient against nested autograd's, and race them."""
    torch.compiler.reset()
    net, x = workload.build(device)
    reference = flatten(CONTENDERS[BASELINE](workload, net, x)())
    result, steps = Result(), {}
    for name in names:
        start = perf_counter()
        try:
            step = partial(finished, CONTENDERS[name](workload, net, x), device)
        except (ModuleNotFoundError, NotImplementedError) as error:
            result.absent[name] = "not installed" if isinstance(error, ImportError) else "cannot"
            continue
        gradient = flatten(step())
        result.first_call[name] = perf_counter() - start
        difference = float(np.linalg.norm(gradient - reference) / np.linalg.norm(reference))
        if not difference < TOLERANCE[workload.dtype]:
            raise SystemExit(f"{name}'s gradient is off by {difference:.1e} on {workload!r}")
        result.disagreement = max(result.disagreement, difference)
        steps[name] = step
    result.saved_bytes = {n: saved_bytes(steps[n]) for n in (BASELINE, OURS) if n in steps}
    result.seconds = race(steps, rounds, burst=0.05)
    return result


def gain(costs: Mapping[str, float], peers: Sequence[str] = tuple(CONTENDERS)) -> float | None:
    """The least cost among `peers` over ours, or None if either is missing."""
    theirs = [costs[name] for name in peers if name in costs and name != OURS]
    return min(theirs) / costs[OURS] if theirs and OURS in costs else None


def run_suite(
    title: str, workloads: Mapping[str, Workload], names: Sequence[str], device: str, rounds: int
) -> dict[str, Result]:
    """Measure the workloads and print their tables."""
    results, steps, first_calls, gains = {}, [], [], []
    pair = [name for name in names if name in (BASELINE, OURS)]
    for label, workload in workloads.items():
        result = results[label] = measure(workload, names, device, rounds)
        few_points = measure(replace(workload, points=256), pair, device, rounds)
        times = [result.absent.get(name) or 1e3 * result.seconds[name] for name in names]
        steps.append([label, workload, *times, f"{result.disagreement:.0e}"])
        # A whole run with cold compilers takes a quarter of an hour.
        row = (f"{name} {1e3 * time:.1f} ms" for name, time in result.seconds.items())
        print(f"{label} ({workload}): {', '.join(row)}", flush=True)
        first_calls.append([label, *map(result.first_call.get, names)])
        costs = (result.seconds, few_points.seconds, result.saved_bytes)
        gains.append([label, gain(result.seconds), *(gain(cost, [BASELINE]) for cost in costs)])
    gains.append(["geometric mean", *map(geometric_mean, list(zip(*gains, strict=True))[1:])])
    print_table(
        f"{title}: milliseconds a step",
        ["workload", "width × layers, points", *names, "gradients differ by"],
        steps,
    )
    print_table(
        f"{title}: seconds to the first gradient (peers' compilers may read their disk caches)",
        ["workload", *names],
        first_calls,
    )
    print_table(
        f"{title}: their cost over {OURS}'s",
        ["workload", "best peer", "nested", "nested, 256 points", "nested, bytes saved"],
        gains,
    )
    return results


def save_chart(results: Mapping[str, Result], caption: str, path: str) -> None:
    """Bars of each contender's speed, as a multiple of the first's."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 1.3 * len(results), 4), layout="constrained")
    axes = figure.subplots()
    times = [result.seconds for result in results.values()]
    names = [name for name in CONTENDERS if any(name in row for row in times)]
    width = 0.85 / len(names)
    for i, name in enumerate(names):
        speeds = [row[names[0]] / row.get(name, np.nan) for row in times]
        places = np.arange(len(times)) + (i - (len(names) - 1) / 2) * width
        bars = axes.bar(places, speeds, width, label=name, color="black" if name == OURS else None)
        if name == OURS:
            axes.bar_label(bars, fmt="{:.1f}×")
    axes.set_xticks(range(len(times)), [label.replace("-", "\n") for label in results])
    axes.set_ylabel(f"training steps a second ({names[0]} = 1)")
    axes.set_title(caption, fontsize="small")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    labels = [*SUITES, *(label for suite in SUITES.values() for label in suite)]
    parser.add_argument("--workloads", **some_of(labels))
    parser.add_argument("--only", **some_of(list(CONTENDERS)))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", metavar="PNG", help="save a bar chart of the first suite run")
    args = parser.parse_args()

    print(hardware(args.device))
    results = []
    for title, suite in SUITES.items():
        chosen = {label: suite[label] for label in suite if {title, label} & set(args.workloads)}
        if chosen:
            results.append(run_suite(title, chosen, args.only, args.device, args.rounds))
    if args.chart:
        save_chart(results[0], hardware(args.device), args.chart)


if __name__ == "__main__":
    main()
