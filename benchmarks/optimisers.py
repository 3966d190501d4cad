"""Time to a relative error of 1e-5 on smooth problems with soft boundary terms.

Every optimiser starts from the same float64 network, and minimises the same loss on the same
points. Only its steps are timed, after two that are thrown away. An optimiser that has not arrived
by `--cap` seconds gets a lower bound.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch_levenberg_marquardt as tlm
from matplotlib.figure import Figure
from omnibias.torch import optim as omnibias
from scimba_torch.approximation_space.nn_space import NNxSpace
from scimba_torch.domain.meshless_domain.domain_2d import Square2D
from scimba_torch.integration.monte_carlo import DomainSampler, TensorizedSampler
from scimba_torch.integration.monte_carlo_parameters import UniformParametricSampler
from scimba_torch.neural_nets.coordinates_based_nets.mlp import GenericMLP
from scimba_torch.numerical_solvers.elliptic_pde.pinns import NaturalGradientPinnsElliptic
from scimba_torch.physical_models.elliptic_pde.laplacians import Laplacian2DDirichletStrongForm
from scimba_torch.utils.scimba_tensors import LabelTensor
from torch import nn
from torch.func import grad, jacrev, vmap

import sigmatower as st
from benchmarks.timing import hardware, print_table, some_of
from sigmatower.torch import derivatives
from sigmatower.torch.optim import GaussNewton, weight_jacobian

GOAL, INSIDE, BORDER, WIDTH = 1e-5, 900, 200, 20
DX, DY = st.partials(2)


class Equation(NamedTuple):
    """Δu + reaction(u) = f on the unit square, with f and the border's values from `exact`."""

    exact: Callable
    reaction: Callable


EQUATIONS = {
    "poisson": Equation(lambda x: (math.pi * x).sin().prod(-1, keepdim=True), lambda u: 0),
    "cubic": Equation(
        lambda x: x[..., :1].exp() * (2 * math.pi * x[..., 1:]).sin(), lambda u: -(u**3)
    ),
}


def point_laplacian(f, x):
    """The value and the Laplacian at one point."""

    def slope(x):
        return grad(lambda x: (f(x)[0],) * 2, has_aux=True)(x)

    hessian, value = jacrev(slope, has_aux=True)(x)
    return value[None], hessian.trace()[None]


def nested_laplacian(f, x):
    x = x.detach().requires_grad_()
    u = f(x)
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return u, sum(
        torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i, None] for i in (0, 1)
    )


class Problem(nn.Module):
    """As a module, it is the residual vector whose square is the loss, written for `torch.func`."""

    def __init__(self, equation, seed, inside=INSIDE, widths=(WIDTH, WIDTH)):
        super().__init__()
        torch.manual_seed(seed)
        self.exact, self.reaction = equation
        self.inside, self.border, self.test = (torch.rand(n, 2) for n in (inside, BORDER, 2000))
        for axis, side in enumerate(self.border.chunk(2)):
            side[:, axis].round_()
        u, laplacian = nested_laplacian(self.exact, self.inside)
        self.source, self.values = (laplacian + self.reaction(u)).detach(), self.exact(self.border)
        layers = [(nn.Linear(*sizes), nn.Tanh()) for sizes in itertools.pairwise([2, *widths, 1])]
        self.net = nn.Sequential(*itertools.chain(*layers))[:-1]

    def residuals(self, u, laplacian):
        return laplacian + self.reaction(u) - self.source, self.net(self.border) - self.values

    def by_jets(self):
        return self.residuals(*derivatives(self.net, self.inside, [1, DX**2 + DY**2]))

    def by_autograd(self):
        return self.residuals(*nested_laplacian(self.net, self.inside))

    def forward(self):
        parts = self.residuals(*vmap(functools.partial(point_laplacian, self.net))(self.inside))
        return torch.cat([part[:, 0] / len(part) ** 0.5 for part in parts])

    @torch.no_grad()
    def error(self):
        exact = self.exact(self.test)
        return float((self.net(self.test) - exact).norm() / exact.norm())


class PerPoint(nn.Module):
    """One residual from each row (x, y, weight of the equation, weight of the value)."""

    def __init__(self, problem):
        super().__init__()
        self.net, self.reaction = problem.net, problem.reaction

    def forward(self, rows):
        u, laplacian = vmap(functools.partial(point_laplacian, self.net))(rows[:, :2])
        return rows[:, 2:3] * (laplacian + self.reaction(u)) + rows[:, 3:] * u


# Each of these takes a problem, and returns a function that makes one step.


def ours(problem, closure):
    return functools.partial(GaussNewton(problem.parameters()).step, getattr(problem, closure))


def levenberg_marquardt(problem, **damping):
    a, b = (math.sqrt((INSIDE + BORDER) / count) for count in (INSIDE, BORDER))
    weights = torch.tensor([[a, 0]] * INSIDE + [[0, b]] * BORDER)
    rows = torch.cat([torch.cat([problem.inside, problem.border]), weights], 1)
    module = tlm.training.LevenbergMarquardtModule(
        PerPoint(problem),
        damping_strategy=tlm.damping.StandardDampingStrategy(min_value=1e-14, **damping),
        solve_method="cholesky",
    )
    targets = torch.cat([a * problem.source, b * problem.values])
    return functools.partial(module.training_step, rows, targets)


def omnibias_gauss_newton(problem, **options):
    weights, residual = omnibias.functional_residual_fn(problem)
    optimiser = omnibias.GaussNewton(min_damping=1e-14, **options)

    def step():
        nonlocal weights
        weights = optimiser.step(residual, weights)[0]
        nn.utils.vector_to_parameters(weights, problem.parameters())

    return step


def natural_gradient(problem, **options):
    class Pde(Laplacian2DDirichletStrongForm):
        def operator(self, w, x, mu):
            u = w.get_components()
            u_x, u_y = self.grad(u, x)
            (u_xx, _), (_, u_yy) = self.grad(u_x, x), self.grad(u_y, x)
            return u_xx + u_yy + problem.reaction(u)

        def functional_operator(self, func, x, mu, theta):
            u, laplacian = point_laplacian(lambda x: func(x, mu, theta), x)
            return laplacian + problem.reaction(u)

    square = Square2D([(0.0, 1.0), (0.0, 1.0)], is_main_domain=True)
    sampler = TensorizedSampler([DomainSampler(square), UniformParametricSampler([])])
    shape = {"layer_sizes": [WIDTH, WIDTH], "last_layer_has_bias": True}
    space = NNxSpace(1, 0, GenericMLP, square, sampler, **shape)
    space.set_dof(nn.utils.parameters_to_vector(problem.parameters()).detach())
    pde = Pde(space, f=lambda x, mu: problem.source, g=lambda x, mu: problem.values)
    solver = NaturalGradientPinnsElliptic(pde, bc_type="weak", bc_weight=1.0, **options)
    x, border = problem.inside.clone().requires_grad_(), problem.border
    points = tuple(map(LabelTensor, (x, x[:, :0], border, border, border[:, :0])))
    solver.sample_all_vars = lambda **_: points
    started = False

    def step():
        nonlocal started
        solver.best_loss = math.inf
        solver.solve_nnstep(first_call=not started, epochs=1, silent=True)
        started = True
        nn.utils.vector_to_parameters(space.get_dof(flag_format="tensor"), problem.parameters())

    return step


def lbfgs(problem, **options):
    exhaustive = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimiser = torch.optim.LBFGS(problem.parameters(), **exhaustive, **options)

    def closure():
        optimiser.zero_grad()
        loss = sum(residual.square().mean() for residual in problem.by_autograd())
        loss.backward()
        return loss

    return functools.partial(optimiser.step, closure)


#: The settings that `--tune` tries. The first did best on the whole, and is raced.
OPTIMISERS = {
    "GaussNewton": (ours, [{"closure": "by_jets"}]),
    "GaussNewton on autograd": (ours, [{"closure": "by_autograd"}]),
    "torch-levenberg-marquardt": (
        levenberg_marquardt,
        [{"dec_factor": 1 / 3, "inc_factor": 2}, {}, {"damping_mode": "adaptive"}],
    ),
    "scimba": (
        natural_gradient,
        [
            {"matrix_regularization": 1e-8, "data_linesearch": {"n_step_max": 40}},
            {"matrix_regularization": 1e-9},
            {"matrix_regularization": 1e-10},
            {"matrix_regularization": 1e-8, "adaptive_matrix_regularization": True},
            {"matrix_regularization": 1e-8, "type_linesearch": "logarithmic_grid"},
            {},
            {"ng_algo": "ANaGRAM"},
        ],
    ),
    "omnibias": (
        omnibias_gauss_newton,
        [{"solver": "cgls", "damping_strategy": "nielsen"}, {"damping_strategy": "nielsen"}],
    ),
    "L-BFGS": (lbfgs, [{"history_size": 100}, {"history_size": 500}]),
}


def history(make, problem, cap, clock, goal=GOAL, steps=math.inf):
    """The seconds and the error, at the start and after each step."""
    found, seconds = [(0.0, problem.error())], 0.0
    with contextlib.suppress(torch.linalg.LinAlgError):  # a peer that has diverged
        warm = make(copy.deepcopy(problem))
        warm(), warm()
        problem = copy.deepcopy(problem)
        step = make(problem)
        while seconds < cap and len(found) <= steps and found[-1][1] >= goal:
            start = clock()
            step()
            seconds += clock() - start
            found.append((seconds, problem.error()))
    return found


def race_jacobians(problem, clock):
    """The equation's rows alone."""
    per_point = PerPoint(problem)
    weights = {name: p.detach() for name, p in per_point.named_parameters()}
    rows = torch.cat([problem.inside, torch.tensor([[1.0, 0]] * len(problem.inside))], 1)

    def residual(weights, row):
        return torch.func.functional_call(per_point, weights, row[None])[0, 0]

    def theirs():
        parts = vmap(jacrev(residual), (None, 0))(weights, rows).values()
        return torch.cat([part.flatten(1) for part in parts], 1)

    def equation():
        u, laplacian = derivatives(problem.net, problem.inside, [1, DX**2 + DY**2])
        return laplacian + problem.reaction(u)

    def mine():
        return weight_jacobian(equation, problem.parameters())

    torch.testing.assert_close(mine(), theirs())
    best = dict.fromkeys((mine, theirs), math.inf)
    for call in ([mine] * 4 + [theirs] * 4) * 3:
        start = clock()
        call()
        best[call] = min(best[call], clock() - start)
    return 1e3 * best[mine], 1e3 * best[theirs], best[theirs] / best[mine]


def plot(curves, path):
    figure = Figure(figsize=(5 * len(curves), 3.8), layout="constrained")
    panels = figure.subplots(1, len(curves), sharey=True, squeeze=False)[0]
    for panel, (title, lines) in zip(panels, curves.items(), strict=True):
        for name, line in lines.items():
            panel.loglog(*zip(*line[1:], strict=True), label=name)
        panel.axhline(GOAL, color="grey", linestyle=":")
        panel.set(title=title, xlabel="seconds", ylim=(1e-9, 10))
    panels[0].set_ylabel("relative L2 error")
    panels[0].legend(fontsize="small")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", **some_of(list(EQUATIONS)))
    parser.add_argument("--optimisers", **some_of(list(OPTIMISERS)))
    parser.add_argument("--cap", type=float, default=12, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tune", action="store_true", help="try each optimiser's other settings")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    parser.add_argument("--plot", help="a file for the error against time")
    flags = parser.parse_args()
    clock = time.process_time if flags.cpu_time else time.perf_counter
    torch.set_default_dtype(torch.float64)
    torch.set_default_device(None)  # scimba sets one, which slows every call to torch
    print(hardware())

    curves = {}
    for title in flags.problems:
        problem, rows, curves[title] = Problem(EQUATIONS[title], flags.seed), [], {}
        for name in flags.optimisers:
            optimiser, settings = OPTIMISERS[name]
            until = {"goal": 0, "steps": 150} if name == "GaussNewton" else {}
            for options in settings if flags.tune else settings[:1]:
                make = functools.partial(optimiser, **options)
                line = history(make, problem, flags.cap, clock, **until)
                curves[title].setdefault(name, line)
                steps = next((i for i, (_, e) in enumerate(line) if e < GOAL), len(line) - 1)
                seconds, error = line[steps]
                bound, first = "> " * (not error < GOAL), rows[0][-1] if rows else seconds or 1
                label = f"{name} {options}" if flags.tune else name
                least = f"{min(error for _, error in line):.1e} in {len(line) - 1} steps"
                times = f"{bound}{seconds:.3g}", f"{bound}{seconds / first:.3g}"
                rows.append((label, f"{bound}{steps}", *times, least, seconds))
                print(f"{title}, {label}: {bound}{steps} steps, {times[0]} s", flush=True)
        header = "", "Steps", "Seconds", "Ratio", "Least error"
        print_table(f"{title}: to an error of {GOAL:g}", header, [row[:-1] for row in rows])
    jacobians = [
        (*size, *race_jacobians(Problem(EQUATIONS["poisson"], 0, *size), clock))
        for size in [(INSIDE, (WIDTH, WIDTH)), (4000, (16,) * 4), (2000, (32,) * 3)]
    ]
    header = "Points", "Widths", "weight_jacobian, ms", "vmap(jacrev), ms", "Ratio"
    print_table("The equation's Jacobian", header, jacobians)
    if flags.plot:
        plot(curves, flags.plot)


if __name__ == "__main__":
    main()
