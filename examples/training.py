"""What the examples share: their flags, a small network, the training loop and the report."""

import functools
import itertools
import time
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path

import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

from sigmatower.torch.optim import GaussNewton

ROUND = 4  # steps between new collocation points


def start(description, steps, plot, **switches):
    """Read the flags, seed torch, and make float64 the default."""
    parser = ArgumentParser(description=description, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=steps, help="default: %(default)s")
    parser.add_argument("--plot", type=Path, default=plot, help="default: %(default)s")
    for name, text in switches.items():
        parser.add_argument(f"--{name}", action="store_true", help=text)
    flags = parser.parse_args()
    if flags.steps < 1:
        parser.error(f"--steps must be at least 1, got {flags.steps}")
    if not flags.plot.parent.is_dir():
        parser.error(f"--plot: there is no folder {flags.plot.parent}")
    torch.manual_seed(flags.seed)
    torch.set_default_dtype(torch.float64)
    return flags


def mlp(*widths):
    layers = [(nn.Linear(a, b), nn.Tanh()) for a, b in itertools.pairwise(widths)]
    for linear, _ in layers:
        nn.init.xavier_normal_(linear.weight)
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def relative_error(found, reference):
    return float((found - reference).norm() / reference.norm())


def minimise(residuals, parameters, sample, error, steps):
    """Minimise the mean squares of `residuals(points)`, on new points from `sample()` every round.

    `error()` is only watched. Returns the seconds of training and the error after each round.
    """
    optimiser, seconds, history = GaussNewton(parameters), 0.0, []
    with tqdm(total=steps, unit="step") as bar:
        for done in range(0, steps, ROUND):
            began, count = time.perf_counter(), min(ROUND, steps - done)
            closure = functools.partial(residuals, sample())
            for _ in range(count):
                optimiser.step(closure)
            seconds += time.perf_counter() - began
            with torch.no_grad():
                history.append((seconds, error()))
            bar.set_postfix_str(f"error {history[-1][1]:.1e}", refresh=False)
            bar.update(count)
    return history


def report(path, history, axes, found, reference, title):
    """Save the result, its error and the history, and print the last line.

    `axes` names the two coordinates of a grid, on which `found` and `reference` are given.
    """
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    (across, x), (up, y) = axes.items()
    fields = {title: found, "minus the reference": found - reference}
    for panel, (name, field) in zip(maps, fields.items(), strict=True):
        field = field.detach().reshape(len(x), len(y)).T.numpy()
        signed = field.min() < -0.01 * field.max()
        colours = {"cmap": "RdBu_r", "norm": CenteredNorm()} if signed else {}
        figure.colorbar(panel.pcolormesh(x.numpy(), y.numpy(), field, **colours))
        panel.set(title=name, xlabel=across, ylabel=up)
    curve.semilogy(*zip(*history, strict=True), marker=".")
    curve.set(title="relative L2 error", xlabel="seconds of training")
    figure.savefig(path)
    print(f"saved {path}")
    print(f"relative L2 error: {history[-1][1]:.2e}")
