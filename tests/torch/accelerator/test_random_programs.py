"""Random programs of gradients, writes and late reads give the same numbers with and without it."""

import os
import random

import pytest
import torch

from tests.torch.accelerator.twice import d, mlp, outcomes, points, twice

SEEDS = int(os.environ.get("SIGMATOWER_RANDOM_PROGRAMS", "40"))


def program_of(seed, asking=0.0):
    """Every value has shape (6, 1). Writes avoid what autograd has saved, where it would raise."""

    def program():
        rng, read = random.Random(seed), []
        nets, both, t = [mlp(3, 2, width=4), mlp(3, 2, width=4)], points(6, 2), points(6, 1)
        weights = [p for net in nets for p in net.parameters()]
        columns = [both[:, :1], both[:, 1:]]
        variables = [t, *(columns if rng.random() < 0.3 else [both])]
        for _ in range(2):
            values = []
            for net in rng.sample(nets, rng.choice([1, 1, 2])):
                values += [(u, 0) for u in net(torch.cat([*columns, t], 1)).split(1, 1)]
            for _ in range(rng.randint(3, 10)):
                (a, order), (b, other) = rng.choice(values[-3:]), rng.choice(values)
                action = rng.random()
                if action < 0.4 and a.requires_grad and order < 3:
                    values.append(
                        (derivative(rng, a, b, rng.choice(variables)), max(order, other) + 1)
                    )
                elif action < 0.85:
                    values.append((rng.choice(OPERATIONS)(a, b, t), max(order, other)))
                else:
                    read.append(rng.choice(READS)(a))
            chosen = [a for a, _ in values[-2:] if a.requires_grad] or [values[0][0]]
            loss = sum(a[rng.randint(0, 2) :].square().mean() for a in chosen)
            if rng.random() < 0.3:
                read.append(loss.item())
            asked = [a for a, _ in values if rng.random() < asking and a.requires_grad]
            for a in asked:
                a.retain_grad()
            loss.backward()
            read += [a.grad for a in asked]
            for tensor in [*weights, both, t]:
                read.append(tensor.grad)
                tensor.grad = None
                tensor.data.mul_(0.9)
            late = [a for a, _ in rng.choices(values, k=3)]
            if rng.random() < 0.5:
                late[0].detach().add_(1)
            read += late
        return read

    return program


def derivative(rng, a, b, x):
    seeds = [torch.ones_like(a)] * 5 + [torch.rand_like(a), b, None]
    seed = rng.choice(seeds)
    options = {"create_graph": rng.random() < 0.9, "retain_graph": True, "materialize_grads": True}
    g = d(a.sum() if seed is None else a, x, grad_outputs=seed, **options)
    column = rng.randrange(x.shape[1])
    # Whether a derivative that is constant requires grad is an accident of autograd's formulas.
    return g[:, column : column + 1] + (0 * a if options["create_graph"] else 0)


def added_in_place(a, b, t):
    total = torch.zeros_like(a)
    total += a
    total -= 2 * b
    return total


def assigned(a, b, t):
    table = torch.cat([a, t], 1)
    column = table[:, 1:]
    table[:, 1] = b[:, 0]
    return column + table[:, :1]


OPERATIONS = [
    *[lambda a, b, t: a + 0.5 * b, lambda a, b, t: a * b, lambda a, b, t: torch.sin(a) * t] * 3,
    lambda a, b, t: a / (2 + b**2),
    lambda a, b, t: a.view(-1)[:, None],
    lambda a, b, t: a * b.detach().clone(),
    lambda a, b, t: a - b.mean(),
    lambda a, b, t: a + b.flip(0),
    lambda a, b, t: a * torch.rand_like(b),
    lambda a, b, t: torch.nn.functional.dropout(a, 0.2),
    lambda a, b, t: torch.where(t > 0.5, a, b),
    added_in_place,
    assigned,
]
READS = [
    lambda a: a.sum().item(),
    lambda a: a.detach().clone(),
    lambda a: a.tolist(),
    lambda a: bool(a.isnan().any()),
]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_program(seed):
    twice(program_of(seed), tolerance=1e-9)


@pytest.mark.parametrize("seed", [*range(SEEDS // 2), 115])
def test_a_gradient_asked_for_late_is_right_or_refused(seed):
    try:
        twice(program_of(seed, asking=0.2), tolerance=1e-9)
    except RuntimeError as error:
        assert "asked for too late" in str(error)


def test_most_of_them_reach_jets():
    assert sum(bool(outcomes(twice(program_of(seed)), True)) for seed in range(10)) >= 6
