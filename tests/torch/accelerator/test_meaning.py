"""A program means what it meant, wherever jets cannot follow and whenever it reads a value."""

import copy
import gc
import io
import pickle
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.autograd.graph import GradientEdge, get_gradient_edge, register_multi_grad_hook
from torch.utils.checkpoint import checkpoint

from sigmatower.torch import accelerate
from tests.torch.accelerator.twice import d, mlp, outcomes, points, trained, twice


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z**3

    @staticmethod
    def backward(ctx, seed):
        return 3 * ctx.saved_tensors[0] ** 2 * seed


class Opinionated(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(
            torch.cos if func is torch.sin else func, types, args, kwargs
        )


MIDDLES = {
    "mean over points": lambda h: h - h.mean(0),
    "batch norm": lambda h: nn.functional.batch_norm(h, None, None, training=True),
    "neighbours": lambda h: h * h.roll(1, 0),
    "complex": lambda h: torch.exp(1j * h).real,
    "custom function": Cube.apply,
    "dropout": lambda h: nn.functional.dropout(h, 0.3),
    "noise": lambda h: h + torch.randn_like(h),
    "detach": lambda h: h * h.detach(),
    "mask": lambda h: torch.where(h > 0, h, 0.1 * h**2),
    "masked rows": lambda h: h * h[h[:, 0] > -9].sum(1, keepdim=True),
    "write through a view": lambda h: (g := h.clone(), g[:, :2].mul_(3))[0],
    "assignment": lambda h: (g := h * 1, g.__setitem__((slice(None), 0), h[:, 1] ** 2))[0],
    "checkpoint": lambda h: checkpoint(lambda z: torch.sin(z) * z, h, use_reentrant=False),
    "vmap": torch.func.vmap(lambda z: z * z.sum()),
    "subclass with rules": lambda h: torch.sin(h.as_subclass(Opinionated)).as_subclass(
        torch.Tensor
    ),
    "float32": lambda h: h + 0 * h.float().double(),
    "numpy scalar": lambda h: h * h.detach().numpy().max(),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_anything_between_layers(name):
    def program():
        net, x = mlp(), points()
        u = net[2:](MIDDLES[name](net[:2](x)))
        g = d(u, x)
        return trained((u + g[:, :1] * d(g[:, 1], x)).square().mean(), net, x), u, g

    twice(program)


@pytest.mark.parametrize(
    ("name", "reason"), [("mean over points", "points"), ("custom function", "custom Function")]
)
def test_the_report_has_the_line_and_the_reason(name, reason):
    def program():
        x = points()
        return grad(MIDDLES[name](mlp()(x)).square().sum(), x, create_graph=True)[0] + 0

    (entry,) = twice(program).entries
    assert entry[:3] == (__file__, program.__code__.co_firstlineno + 2, False)
    assert reason in entry.detail


CHANGES = {
    "optimiser": lambda net, x: torch.optim.SGD(net.parameters(), 1.0).step(),
    "weights through data": lambda net, x: net[0].weight.data.mul_(2),
    "points through numpy": lambda net, x: x.detach().numpy().fill(0.5),
    "new memory": lambda net, x: setattr(x, "data", torch.zeros_like(x)),
    "dtype": lambda net, x: net.float(),
    "frozen": lambda net, x: (net.requires_grad_(False), x.requires_grad_(False)),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("middle", ["noise", "mean over points"])
def test_a_late_read_gives_the_value_from_before(name, middle):
    def program():
        net, x = mlp(), points()
        hidden = MIDDLES[middle](net[:2](x))
        u = net[2:](hidden)
        g = d(u, x)
        unused = d(g[:, 1], x)
        g.square().mean().backward()
        CHANGES[name](net, x)
        return hidden, u, g, unused

    twice(program)


@pytest.mark.parametrize(
    "changing",
    [
        lambda u, x, step: u * (1.5 + step),
        lambda u, x, step: u * torch.rand(12, 1, dtype=u.dtype) + torch.sin(x.detach()[:, :1]),
        lambda u, x, step: u / torch.tensor(2.0 + step, dtype=u.dtype),
        lambda u, x, step: (2 + u) ** torch.tensor(float(step), dtype=u.dtype),
        lambda u, x, step: torch.where(torch.rand(12, 1) > 0.5, u, u**2),
        lambda u, x, step: torch.cat([u, u**2], 1)[:, torch.tensor([step % 2])],
        lambda u, x, step: torch.cat([u, u**2], 1) @ torch.rand(3, 2, dtype=u.dtype).T,
        lambda u, x, step: d(u, x, grad_outputs=torch.full_like(u, 1.0 + step)),
        lambda u, x, step: u.clamp(max=0.3 * step) * u,
    ],
)
def test_constants_that_change_from_step_to_step(changing):
    def program():
        net, found = mlp(), []
        for step in range(3):
            x = points()
            loss = d(changing(net(x), x, step), x).square().mean()
            found.append([loss, copy.deepcopy(trained(loss, net, x)[1])])
            net[0].weight.data *= 2
        return found

    assert not outcomes(twice(program), on_jets=False)


PROGRAMS = []
program = PROGRAMS.append


@program
def gradients_in_weights():
    net, x = mlp(), points()
    loss = d(d(net(x), x)[:, 0], x).square().mean()
    first = grad(loss, net[0].weight, create_graph=True)[0]
    return first, trained(loss + first.square().sum(), net, x)


@program
def gradient_in_a_value_on_the_way():
    net, x = mlp(), points()
    u = net(x)
    g = d(u, x)
    loss = (u * g).square().mean()
    loss.backward(retain_graph=True)
    return loss.item(), grad(loss, u, retain_graph=True), grad(loss, g, retain_graph=True)


@program
def gradient_in_a_value_and_a_weight_after_the_loss_was_read():
    net, x = mlp(), points()
    u = net(x).tanh()
    loss = (u * d(u, x)).square().mean()
    return loss.item(), grad(loss, [u, net[0].weight])


@program
def stress_from_an_energy():
    net, x = mlp(), points()
    strain = d(net(x), x)
    stress = d(Cube.apply(strain).sum(1) + (strain**4).sum(1), strain)
    return trained(d(stress[:, 0], x).square().mean(), net, x)


@program
def hooks_and_retained_gradients():
    net, x, seen = mlp(), points(), []
    hidden = net[:2](x)
    u = net[2:](hidden)
    g = d(u, x)
    loss = (u * g).square().mean()
    u.retain_grad()
    hidden.register_hook(lambda seed: seen.append(seed) or 2 * seed)
    return trained(loss + d(u, x).sum(), net, x), u.grad, seen


@program
def hook_on_a_node_of_the_graph():
    net, x = mlp(), points()
    u = net(x)
    u.grad_fn.register_prehook(lambda seeds: (2 * seeds[0],))
    return d(u, x)


@program
def a_node_of_the_graph_is_used_later():
    net, x, seen = mlp(), points(), []
    u = net(x)
    g = d(u, x) * 1
    first, second = u.grad_fn, g.grad_fn
    g += 1
    loss = (u * d(g[:, 0], x) + g).square().mean()
    logged = loss.item()
    first.register_prehook(lambda seeds: seen.append(seeds[0]))
    second.register_prehook(lambda seeds: (2 * seeds[0],))
    return logged, trained(loss, net, x), seen, first.name(), first == u.grad_fn


@program
def edges_of_the_graph():
    net, x, seen = mlp(), points(), []
    u, v, w = net(x), net(2 * x), net(3 * x)
    edges = GradientEdge(u.grad_fn, 0), get_gradient_edge(v)
    register_multi_grad_hook([w], seen.extend)
    loss = (u * v * w * d(u, x)).sum()
    return grad(loss, edges, retain_graph=True), trained(loss, net), seen


@program
def constant_slopes_have_no_grad_fn():
    net, x = mlp(), points()
    outputs = 2 * x, x**2, net(x), net(x.sign()), net[0](x), net[0].requires_grad_(False)(x)
    return [d(u, x).grad_fn is None for u in outputs]


@program
def lazy_layers():
    first, last = nn.LazyLinear(4, dtype=torch.float64), nn.LazyLinear(1, dtype=torch.float64)
    x = points()
    return trained(d(last(first(x).tanh()), x).square().mean(), first, last, x)


@program
def nested_and_sparse_tensors():
    with warnings.catch_warnings(action="ignore"):  # that nested tensors are a prototype
        x = torch.nested.nested_tensor([torch.rand(3, 2), torch.rand(4, 2)], requires_grad=True)
    y = torch.rand(4, 2).to_sparse().requires_grad_()
    return d((x * x).to_padded_tensor(0), x).unbind(), d((y * y).to_dense(), y).to_dense()


@program
def a_custom_function_returns_a_derivative():
    net, x = mlp(), points()

    class Force(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            with torch.enable_grad():
                z = z.detach().requires_grad_()
                return d(net(z), z, create_graph=False)

        @staticmethod
        def backward(ctx, seed):
            return 3 * seed

    return trained((x * Force.apply(x)).sum(), x)


@program
def rows_of_a_jacobian_in_weights():
    net, x = mlp(), points()
    u = net(x)
    seeds, weights = torch.eye(12, dtype=torch.float64), list(net.parameters())
    return grad(d(u, x)[:, 0], weights, seeds, is_grads_batched=True, allow_unused=True), u


@program
def split_at_places_in_a_tensor():
    net, x = mlp(), points()
    parts = d(net(x), x).tensor_split(torch.tensor([3, 8]))
    return [len(part) for part in parts], trained(sum(part.mean() for part in parts), net, x)


@program
def powers_that_reach_other_weights():
    net, x, found = mlp(), points(), []
    for power in 0, 2:
        u = net(x)
        seeds, bias = torch.eye(12, dtype=torch.float64), net[-1].bias
        found += grad(
            d(u + u**power, x)[:, 0], bias, seeds, is_grads_batched=True, allow_unused=True
        )
        found.append(d(x ** (2 - power), x).grad_fn is None)
    return found


@program
def a_number_that_sets_a_shape():
    x = points(2, 2, 6)
    images = [nn.functional.interpolate(x.sin(), scale_factor=factor) for factor in (2.0, 3.0)]
    return [image.shape for image in images], trained(torch.cat(images, 2).sum(), x)


@program
def data_that_is_replaced_shares_memory():
    net, x, y = mlp(), points(), torch.zeros(12, 2, dtype=torch.float64)
    y.data = g = d(net(x), x, create_graph=False)
    g.mul_(2)
    return y


@program
def torchscript_traces_a_network():
    net, x = mlp(), points()
    first, second = (
        torch.jit.trace(net, x),
        torch.jit.trace(lambda z: z.sin(), 2 * x, check_trace=False),
    )
    return trained(d(first(x) * second(3 * x), x).square().mean(), net, x)


@program
def points_without_numbers():
    x = torch.empty(12, 2, device="meta", requires_grad=True)
    return d(x.sin(), x).shape


@program
def a_constant_slope_does_not_require_grad():
    net, x = mlp(), points()
    line = 2 * x[:, :1] + x[:, 1:]
    slope = d(line, x)
    loss = (slope * d(line * net(x), x)).square().mean()
    return slope.requires_grad, trained(loss, net, x), slope.numpy().tolist()


@program
def running_statistics():
    norms = nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True)
    net, x = nn.Sequential(nn.Conv1d(2, 3, 1), *norms).double(), points(4, 2, 5)
    return trained(net(x).sin().sum(), net, x), list(net.buffers())


@program
def norms_of_zero_vectors():
    net, x = mlp(), points()
    x.data[0] = 0
    inside = d(net(x) * x.norm(dim=1, keepdim=True), x).detach()
    nn.init.zeros_(net[-1].weight)
    return inside, trained((d(net(x), x).norm(dim=1) - 1).square().mean(), net, x)


@program
def half_precision_on_the_way():
    net, x = mlp(), points()
    return d(net(x).half().double() ** 2, x)


@program
def hook_on_the_points():
    net, x = mlp(), points()
    x.register_hook(lambda seed: 3 * seed)
    return trained(d(net(x), x).square().mean(), net, x)


@program
def backward_into_chosen_inputs():
    net, x = mlp(), points()
    u = net(x)
    (u * d(u, x)).sum().backward(inputs=[u, net[0].weight])
    return u.grad, net[0].weight.grad, x.grad


@program
def seeds_that_are_not_ones():
    net, x, v = mlp(2, 2), points(), points()
    u = net(x)
    pulled = d(u, x, grad_outputs=v)
    pushed = d(pulled, v, grad_outputs=torch.randn(12, 2, dtype=torch.float64))
    both = grad([u, u[:, 0].mean()], x, [u, None], create_graph=True)[0]
    return trained((pushed * d(both, x)).sum(), net, x, v)


@program
def seed_changed_afterwards():
    net, x, v = mlp(), points(), torch.ones(12, 1, dtype=torch.float64)
    g = d(net(x), x, grad_outputs=v)
    v *= 2
    return g


@program
def unused_inputs():
    net, x, t = mlp(), points(), points()
    u = net(x)
    with pytest.raises(RuntimeError, match="not have been used"):
        d(u, t)
    return d(u, t, allow_unused=True), d(u, t, materialize_grads=True), d(u, x)


@program
def errors_come_on_their_own_line():
    net, x = mlp(), points()
    u = net(x)
    for bad in (lambda: u @ u, lambda: grad(u, x), lambda: d(u, x, grad_outputs=x), u.numpy):
        with pytest.raises(RuntimeError):
            bad()
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.cholesky(-(u[..., None] ** 2))
    return u


@program
def two_networks_with_a_backward_pass_each():
    first, second, x = mlp(), mlp(), points()
    losses = [d(net(x), x).square().mean() for net in (first, second)]
    return (losses[0] + losses[1]).item(), trained(losses[0], first), trained(losses[1], second, x)


@program
def backward_twice_with_the_graph_kept():
    net, x = mlp(), points()
    u = net(x)
    g = d(u, x)
    g.square().mean().backward(retain_graph=True)
    return trained(d(g[:, 0], x).square().mean() + u.mean(), net, x)


@program
def views_go_on_sharing_memory():
    net, x = mlp(), points()
    g = d(net(x), x)
    left, whole = g[:, 0], g.view(-1)
    before = left * 2
    before.sum().item()
    with torch.no_grad():
        left += 1
    total = torch.zeros(12, 2, dtype=torch.float64)
    row, array = total[0], torch.zeros(12, dtype=torch.float64).numpy()
    total += g * 2
    torch.from_numpy(array).add_(d(net(x), x, create_graph=False)[:, 0])
    return g, left, whole, before, row, array.tolist()


@program
def a_view_of_points_that_are_drawn_again():
    net, both, losses = mlp(), points(), []
    x, t = both[:, :1], both[:, 1:]
    for _ in range(2):
        losses.append(trained(d(d(net(torch.cat([x, t], 1)), x), t).square().mean(), net)[0])
        both.data.uniform_()
    return losses, both.grad


@program
def a_derivative_without_a_graph_is_a_constant():
    net, x = mlp(), points()
    u = net(x)
    weight = d(u, x, create_graph=False, retain_graph=True) ** 2
    return trained(d(weight * u, x).square().mean() + (weight * u).sum(), net, x)


@program
def differentiated_in_a_tensor_and_its_column():
    net, both = mlp(), points()
    x = both[:, :1]
    u = net(torch.cat([x, both[:, 1:]], 1))
    return trained(d(d(u, both)[:, 1], x).square().mean(), net, both)


@program
def read_in_other_states():
    net, x, found = mlp(), points(), []
    for state in (
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast("cpu"),
        torch.device("meta"),
    ):
        g = d(net(x), x)
        with state:
            found.append(g.sum().item())
        found.append(trained(g.square().sum(), net, x)[0])
    return found, x.grad


@program
def read_in_another_thread():
    net, x, found = mlp(), points(), []
    g = d(net(x), x)
    thread = threading.Thread(target=lambda: found.append(g + 1))
    thread.start()
    thread.join()
    return found


@program
def saved_and_copied():
    net, x, file = mlp(), points(), io.BytesIO()
    new = lambda: d(net(x), x, create_graph=False)  # noqa: E731
    torch.save(new(), file)
    file.seek(0)
    copies = torch.load(file), copy.deepcopy(new()), pickle.loads(pickle.dumps(new()))
    return copies, nn.Parameter(new()).data, f"{new().sum():.5f}", repr(d(net(x), x).shape)


@program
def functional_jacobians():
    net, x = mlp(), points(3, 2)
    jacobian = torch.autograd.functional.jacobian
    return jacobian(net, x), jacobian(net, x, vectorize=True), torch.func.jvp(net, (x,), (x,))


@program
def torchscript_takes_the_gradient():
    unit = torch.jit.CompilationUnit("""
def gradient(u: Tensor, x: Tensor):
    seeds: List[Optional[Tensor]] = [torch.ones_like(u)]
    g = torch.autograd.grad([u], [x], seeds, create_graph=True)[0]
    assert g is not None
    return g
""")
    net, x = mlp(), points()
    scripted = unit.gradient(unit.gradient(net(x), x)[:, 0], x)
    return trained((scripted * unit.gradient(d(net(x), x)[:, 1], x)).sum(), net, x)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_program(program):
    twice(program)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("order", [1, 2])
def test_weight_decay_skips_the_weights_that_autograd_does_not_reach(activation, order):
    def program():
        net, unreached = mlp(activation=activation), []
        optimizer = torch.optim.AdamW(net.parameters(), 0.1, weight_decay=1)
        for step in range(4):
            x = points()
            u = net(x)
            g = d(u, x) if order == 1 else d(d(u, x)[:, 0], x)
            losses = [g.square().mean(), 0 * u.mean()]
            logged = sum(losses).item()
            optimizer.zero_grad()
            sum(losses[: 1 + step % 2]).backward()
            optimizer.step()
            unreached.append([p.grad is None for p in net.parameters()])
        assert unreached[0][-1] and not unreached[1][-1]
        return logged, unreached, list(net.parameters())

    assert not outcomes(twice(program, tolerance=1e-7), on_jets=False)


CLIPPING = [
    lambda weight: weight.register_hook(lambda seed: seed.clamp(-0.1, 0.1)),
    lambda weight: weight.register_post_accumulate_grad_hook(
        lambda w: setattr(w, "grad", w.grad / 2)
    ),
]


@pytest.mark.parametrize("hook", CLIPPING)
@pytest.mark.parametrize("is_late", [False, True])
def test_a_hook_on_a_weight_is_never_given_none(hook, is_late):
    def program():
        net, x = mlp(), points()
        u = net(x)
        loss = d(u, x).square().mean()
        logged = is_late and loss.item()
        for weight in net.parameters():
            hook(weight)
        return logged, trained(loss, net[:-1] if is_late else net), u

    twice(program)


@pytest.mark.parametrize(
    "activation", [nn.ELU, lambda: nn.ELU(2.0, inplace=True), nn.CELU, nn.SELU, nn.Softsign]
)
def test_exactly_where_a_higher_derivative_jumps(activation):
    def program():
        net, x = mlp(1, activation=activation), points(12, 1)
        x.data[0] = 0
        for layer in net[::2]:
            nn.init.zeros_(layer.bias)
        second = d(first := d(net(x), x), x)
        return trained((first + second).square().mean(), net, x), first, second

    assert not outcomes(twice(program), on_jets=False)


ASKING = {
    "retain_grad": lambda value, seen: value.retain_grad(),
    "hook": lambda value, seen: value.register_hook(lambda seed: seen.append(seed) or 2 * seed),
    "inputs": lambda value, seen: None,
}


@pytest.mark.parametrize("asking", ASKING)
@pytest.mark.parametrize(
    "names",
    ["scaled", "hidden", "both", "u", "g", "u_x", "residual", "g u hidden", "loss residual both"],
)
def test_the_gradient_of_a_value_is_asked_for_after_the_loss_was_read(asking, names):
    def program():
        net, x, seen = mlp(2, 2), points(), []
        scaled = 2 * x[:, :] - 1
        hidden = net[:2](scaled)
        both = net[2:](hidden).tanh()
        u, v = both.split(1, 1)
        g = d(u, x)
        u_x = g[:, :1]
        residual = (u + v) * u_x + d(u_x, x)[:, :1]
        seen.append(residual.square().mean().item())
        loss = residual.square().mean() + both.sin().mean()
        values = [*map(locals().get, names.split())]
        for value in values:
            ASKING[asking](value, seen)
        loss.backward(inputs=[*values, net[0].weight] if asking == "inputs" else None)
        kept = [] if asking == "hook" else [value.grad for value in values]
        return kept, seen, [p.grad for p in net.parameters()], x.grad, u, g

    twice(program)


@pytest.mark.parametrize("middle", ["custom function", "dropout"])
def test_a_gradient_that_would_be_incomplete_is_an_error(middle):
    with accelerate(always=True):
        net, x = mlp(), points()
        u = net(x)
        loss = MIDDLES[middle](u * d(u, x)).sum()
        u.retain_grad()
        with pytest.raises(RuntimeError, match="asked for too late"):
            loss.backward()


@pytest.mark.parametrize(
    "call",
    [
        lambda u, i: u[i],
        lambda u, i: u.index_select(0, i),
        lambda u, i: u.gather(0, i[:, None]),
        lambda u, i: u.clone().index_put_((i,), u[:2]),
        lambda u, i: nn.functional.cross_entropy(u.view(2, 6), i),
        lambda u, i: nn.functional.binary_cross_entropy(u[:2, 0].sigmoid(), i.double()),
    ],
)
def test_a_value_out_of_range_raises_on_its_own_line(call):
    def program():
        net, x = mlp(), points()
        u = d(net(x), x)[:, :1]
        found = call(u, torch.tensor([0, 1]))
        with pytest.raises((IndexError, RuntimeError)) as error:
            call(u, torch.tensor([0, 12]))
        return error.type, str(error.value), trained(found.square().sum(), net, x)

    twice(program)


def test_a_value_that_leaves_the_block_pending():
    def run(block):
        torch.manual_seed(0)
        net, x = mlp(), points()
        with block:
            u = net(x)
            g = d(u, x)
            h = d(g[:, 0], x)
        return trained((Cube.apply(h) * d(g[:, 1], x) + u).square().mean(), net, x)

    torch.testing.assert_close(run(accelerate(always=True)), run(torch.enable_grad()))


def test_nothing_is_kept_from_step_to_step():
    net, history, total, sizes = mlp(), [], 0, []
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    gc.collect()
    gc.disable()
    try:
        with accelerate(always=True) as report:
            for _ in range(8):
                x = points()
                loss = d(d(net(x), x)[:, 0], x).square().mean()
                total = total + loss
                loss.backward()
                optimizer.step()
                history.append(loss)
                sizes.append(sum(type(o) is torch.Tensor and o.ndim > 0 for o in gc.get_objects()))
            x = points()
            d(net(x), x).sum().item()
            last = weakref.ref(x)
            del x
            assert last() is None
    finally:
        gc.enable()
    assert not outcomes(report, on_jets=False)
    assert sizes[-1] - sizes[3] <= 4  # autograd's graph of each loss holds that step's x
