"""Arrays of features to test rules on, in which every element has derivatives of its own."""

import math

import torch

from sigmatower import partials
from sigmatower.kernels.chain import Linear
from sigmatower.torch.jet.running import Inputs
from sigmatower.torch.networks import applied
from tests.torch.jet.checker import check, points


def fixed(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed + 17 * sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def check_on(shape, function, reference=None, weights=(), **options):
    """`check` a function of an array of shape (points, *shape), behind a layer with weights."""
    size = math.prod(shape)
    weight, bias = fixed(2, size).requires_grad_(), fixed(size, seed=1)

    def behind(f):
        return lambda x: f(torch.sin(x @ weight + bias).reshape(len(x), *shape).clone())

    check(
        behind(function),
        reference=reference and behind(reference),
        weights=[weight, *weights],
        **options,
    )


def plan_of(net, x, operators):
    inputs = Inputs(x, None, False)
    plans = []
    inputs.accept = lambda call, plan: plans.append(plan)
    applied(net, inputs, operators)
    return plans[0]


def layers_of(plan):
    """How many channels each linear layer takes at each point."""
    chains = [stage.work for stage in plan.stages]
    slots = [c.slots[s.output] for c in chains for s in c.steps if isinstance(s.op, Linear)]
    return [slot.size or 1 for slot in slots if slot.per_row]


def channels_into_the_first_layer(function):
    def net(x):
        y = function(x).reshape(len(x), -1)
        return (y @ fixed(y.shape[1], 3)).tanh()

    return sum(layers_of(plan_of(net, points(), partials(2))))
