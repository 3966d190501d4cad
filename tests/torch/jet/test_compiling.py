"""A step that calls `derivatives` compiles whole, and for any number of points."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import sigmatower as st
from benchmarks.architectures import ARCHITECTURES, build, mlp
from sigmatower.torch import (
    OMBU,
    Activation,
    OperatorBlock,
    compose,
    derivatives,
    divergence,
    gradient,
    hessian,
    jacobian,
    laplacian,
)

pytestmark = pytest.mark.filterwarnings("error:Dynamo detected")


class Compiled:
    """A step, and the operators of each forward graph that is compiled for it."""

    def __init__(self, step, fullgraph=True, **options):
        torch._dynamo.reset()
        self.step, self.graphs = step, []
        backend = aot_autograd(fw_compiler=self._record, bw_compiler=self._boxed)
        self.run = torch.compile(step, backend=backend, fullgraph=fullgraph, **options)

    def _boxed(self, module, examples):
        return make_boxed_func(module.forward)

    def _record(self, module, examples):
        self.graphs.append([str(node.target) for node in module.graph.nodes])
        return self._boxed(module, examples)

    def check(self, *args, leaves=()):
        results = [self.run(*args), self.step(*args)]
        torch.testing.assert_close(*results)
        if leaves := list(leaves):
            losses = [
                sum(y.square().sum() for y in torch.utils._pytree.tree_leaves(r)) for r in results
            ]
            torch.testing.assert_close(
                *(torch.autograd.grad(y, leaves, materialize_grads=True) for y in losses)
            )

    def check_sizes(self, leaves=(), shape=(2,)):
        """8 is also the width of the networks."""
        leaves = list(leaves)
        for n in (8, 5, 33):
            self.check(points(n, *shape), leaves=leaves)


def points(*shape):
    x = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.1
    torch._dynamo.maybe_mark_dynamic(x, 0)
    return x


def network(name="tanh"):
    return build(name, 2, 8).double()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture(name):
    net = network(name)
    compiled = Compiled(lambda x: laplacian(net, x))
    compiled.check_sizes(net.parameters())
    (graph,) = compiled.graphs
    assert graph.count("sigmatower.chain_forward.default") == 1 + (name == "slogdet")
    assert "sigmatower.run.default" not in graph


def test_inductor_and_more_sizes_than_it_would_compile():
    torch._dynamo.reset()
    net, (dt, dx) = build("tanh", 2, 8), st.partials(2)

    def loss(tx):
        u, u_x, linear = derivatives(net, tx, [1, dx, dt - 0.01 * dx**2])
        return (linear + u * u_x).square().mean()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True)
    for n in range(3, 15):
        x = torch.rand(n, 2)
        slopes = (torch.autograd.grad(f(x), [*net.parameters()]) for f in (compiled, loss))
        torch.testing.assert_close(*slopes)


NET, FIELD = network(), mlp(2, 8, outputs=2, depth=1).double()
NU = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
UNITS = nn.Sequential(
    *(nn.Linear(2, 4), Activation("softabs", learnable=True), OMBU(4, 2, "tanh")),
    OperatorBlock("grad", "sigmoid", 4),
).double()
ORDER = torch.tensor([1, 0])


def burgers(tx):
    dt, dx = st.partials(2)
    return derivatives(NET, tx, {"u": 1, "rest": dt - NU * dx**2 + NU * dx / NU - NU})


def with_a_field(x):
    k, inside = x.detach().sum(1, keepdim=True), x[:, :1] > 0.5
    return laplacian(
        lambda z: torch.where(inside, k * NET(z), FIELD(torch.cat([z[:, :1], k], 1))), x
    )


def filled(z):
    out = z.new_zeros(len(z), 2)
    out[:, 0] = NET(z)[:, 0]
    out[:, 1:] += torch.ones_like(z[:, :1]) * z[:, 1:] ** 3
    return out


STEPS = {
    "operators made in the step": burgers,
    "many operators": lambda x: derivatives(NET, x, [k * st.partials(2)[k % 2] for k in range(20)]),
    "a closure": lambda x: laplacian(lambda z: NET(z) * FIELD(z.sin()), x, 2),
    "gradient": lambda x: gradient(NET, x),
    "divergence": lambda x: divergence(FIELD, x),
    "hessian": lambda x: hessian(lambda z: {"u": NET(z), "v": FIELD(z)}, x),
    "two arguments": lambda x: gradient(lambda t, z: NET(torch.stack([t, z], 1)), x.unbind(1)),
    "nested": lambda x: divergence(lambda z: (1 + NET(z) ** 2) * gradient(NET, z), x),
    "two calls": lambda x: laplacian(NET, x) + jacobian(NET, 2 * x).sum(-1),
    "a tensor at each point": with_a_field,
    "in place": lambda x: laplacian(filled, x),
    "units": lambda x: laplacian(UNITS, x),
    "detach": lambda x: laplacian(lambda z: NET(z) * NET(z).detach() * (z > 0.5), x),
    "moves": lambda x: laplacian(lambda z: F.pad(FIELD(z)[:, [1, 0]].roll(1, 1), (1, 0)), x),
    "an index that is a tensor": lambda x: laplacian(lambda z: FIELD(z)[:, ORDER].tanh(), x),
    "points on the last axis": lambda x: laplacian(lambda z: FIELD(z).T.reshape(2, 1, -1), x),
    "a special function": lambda x: laplacian(lambda z: z.lgamma(), x),
}


@pytest.mark.parametrize("name", STEPS)
def test_one_graph_serves_every_size(name):
    compiled = Compiled(STEPS[name])
    compiled.check_sizes(
        [NU, *NET.parameters(), *FIELD.parameters(), *UNITS.parameters()]
        * (name != "a special function")
    )
    (graph,) = compiled.graphs
    assert "sigmatower.chain_forward.default" in graph or name == "a special function"


def test_two_axes_of_points_and_a_gradient_in_x():
    compiled = Compiled(lambda x: laplacian(NET, x), dynamic=True)
    for shape in (3, 4), (5, 5), (7, 3):
        x = points(*shape, 2).requires_grad_()
        compiled.check(x, leaves=[x])
    assert len(compiled.graphs) == 1


@pytest.mark.parametrize(
    "net",
    [
        lambda z: NET(z / z.shape[0]) * z.numel(),
        lambda z: torch.addr(NU, NET(z)[:, 0], NU[None]),  # torch's decomposition expands NU
    ],
)
def test_a_network_that_uses_the_number_of_points(net):
    Compiled(lambda x: laplacian(net, x)).check_sizes()


@pytest.mark.parametrize("name", ["tanh", "multihead", "transformer"])
def test_without_gradients(name):
    net = network(name)
    with torch.no_grad():
        Compiled(lambda x: laplacian(net, x)).check_sizes()


def test_a_change_to_the_network_takes_effect():
    net, x = network("siren"), points(5, 2)
    compiled = Compiled(lambda net, x: laplacian(net, x))
    for change in (
        lambda: None,
        lambda: setattr(net, "omega", 2.0),
        lambda: setattr(net, "omega", 3.0),
        lambda: net.layers[0].weight.data.mul_(2),
        lambda: net.layers.insert(1, nn.Linear(8, 8).double()),
        lambda: net.layers[1].requires_grad_(False),
    ):
        change()
        compiled.check(net, x, leaves=[net.layers[0].weight])


def test_a_factor_in_the_network_may_change_at_every_step():
    net, x = network("siren"), points(5, 2)
    compiled = Compiled(lambda x: laplacian(net, x))
    for step in range(12):
        net.omega = 1.5 + step
        compiled.check(x, leaves=net.parameters())
    assert len(compiled.graphs) == 2


def test_a_network_that_is_called_twice_runs_once():
    once = Compiled(lambda x: laplacian(NET, x))
    once.check(points(5, 2))
    twice = Compiled(lambda x: laplacian(lambda z: NET(z) * NET(z), x))
    twice.check(points(5, 2))
    assert once.graphs == twice.graphs


@pytest.mark.parametrize("change", [lambda w: w.mul_(2), lambda w: w.data.mul_(2)])
def test_a_weight_that_changes_between_two_uses(change):
    weight, x = torch.ones(2, dtype=torch.float64), points(5, 2)

    def net(z):
        first = (weight * z) ** 3
        change(weight)
        return (weight * z) ** 3 - first

    torch.testing.assert_close(Compiled(lambda x: laplacian(net, x), False).run(x), 42 * x)


def test_a_coefficient_that_changes():
    dt, dx = st.partials(2)
    compiled = Compiled(lambda x, nu: derivatives(NET, x, [dt - nu * dx**2]))
    for nu in 0.1, 0.2, 0.3:
        compiled.check(points(5, 2), nu)


def test_a_value_that_the_network_keeps():
    kept = {}

    def net(z):
        kept["u"] = (u := NET(z)).detach()
        return u * u

    x = points(5, 2)
    torch.testing.assert_close(Compiled(lambda x: laplacian(net, x)).run(x), laplacian(net, x))
    Compiled(lambda x: laplacian(net, x)).run(2 * x)
    torch.testing.assert_close(kept["u"], NET(2 * x))


def masked(z):
    out, chosen = torch.zeros_like(z), z[:, 0] > 0.5
    out[chosen] = z[chosen] ** 3
    return out


@pytest.mark.parametrize(
    "net",
    [
        masked,
        lambda z: z**3 if z.detach().sum() > 0 else z,
        lambda z: torch.cat([NET(z[:2]), NET(z[2:])]),
        lambda z: compose(z, lambda value, n: [value.detach().exp()] * (n + 1)) * z,
    ],
)
def test_what_cannot_be_traced_runs_uncompiled(net):
    Compiled(lambda x: laplacian(net, 2 * x).sin(), fullgraph=False).check_sizes()


def test_a_refusal_keeps_its_message():
    for fullgraph in False, True:
        with pytest.raises(Exception, match="mixes, reorders or drops points"):
            Compiled(lambda x: laplacian(lambda z: z - z.mean(0), x), fullgraph).run(points(5, 2))
