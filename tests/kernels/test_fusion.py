"""Fused chains against the same chains run step by step, and against nested autograd."""

import random
import re
import tracemalloc
from itertools import pairwise

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import sigmatower as st
from sigmatower.backends.torch import fused, steps
from sigmatower.kernels.chain import Linear
from sigmatower.kernels.cpu import fusion, memory
from sigmatower.torch import derivatives, explain, laplacian

DT, DX = st.partials(2)
BURGERS = [1, DX, DT - 0.01 * DX**2]


def mlp(*widths, dtype=torch.float64):
    torch.manual_seed(0)
    layers = [m for pair in pairwise(widths) for m in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).to(dtype)


def points(count, columns=2, dtype=torch.float64):
    return torch.rand(count, columns, dtype=dtype, generator=torch.Generator().manual_seed(1))


def loss_of(results):
    return sum(result.square().mean() for result in results)


def gradients(loss, inputs, **options):
    inputs = [x for x in inputs if x.requires_grad]
    return torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True, **options)


def nested_burgers(net, x):
    def along(u):
        return torch.autograd.grad(u.sum(), x, create_graph=True)[0].split(1, 1)

    u_t, u_x = along(u := net(x))
    return u, u_x, u_t - 0.01 * along(u_x)[1]


def random_problem(seed, place):
    """A graph of layers with gates, skips, concatenations and parameters of every shape."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtype, columns = pick.choice([torch.float32, torch.float64]), pick.randint(1, 3)
    tensors = []

    def new(*shape, scale=1.0):
        tensor = (scale * torch.randn(shape, dtype=dtype)).requires_grad_(pick.random() < 0.8)
        tensors.append(place(tensor))
        return tensors[-1]

    rows = pick.choice([1, 2, 15, 33, 64, 131])
    x, widths, layers = new(rows, columns), [columns], []
    for _ in range(pick.randint(2, 6)):
        i, j = len(widths) - 1, pick.randrange(len(widths))
        kind, width = pick.choice("llllgcsp"), pick.choice([1, 3, 9, 16, 21, 50])
        if kind == "g" and widths[j] in (1, widths[i]):
            layers.append(lambda h, j=j: h[-1] * h[j] + h[-1])
            width = widths[i]
        elif kind == "c":
            layers.append(lambda h, j=j: torch.cat([h[-1], torch.sin(h[j])], 1))
            width = widths[i] + widths[j]
        elif kind in "sp":
            shape = pick.choice(
                [(), (widths[i],)] if kind == "s" else [(rows, 1), (rows, widths[i])]
            )
            layers.append(lambda h, factor=new(*shape): torch.tanh(h[-1] * factor))  # noqa: B008
            width = widths[i]
        else:
            weight = new(width, widths[i], scale=widths[i] ** -0.5)
            bias, act = (
                pick.choice([None, new(width)]),
                pick.choice([torch.tanh, F.silu, torch.clone]),
            )
            layers.append(lambda h, w=weight, b=bias, act=act: act(F.linear(h[-1], w, b)))
        widths.append(width)
    head, second = new(2, widths[-1], scale=0.3), pick.randrange(1, len(widths))

    def net(x):
        values = [x]
        for layer in layers:
            values.append(layer(values))
        return F.linear(values[-1], head), values[second]

    d = st.partials(columns)
    operators = pick.choice([[1], d, [1, d[0] - 0.3 * d[-1] ** 2], [sum(a**2 for a in d) ** 2]])
    head.requires_grad_()
    return net, x, operators, tensors


@pytest.mark.parametrize("seed", range(16))
def test_fused_and_stepwise_agree_and_stay_inside_their_buffers(seed, guarded, monkeypatch):
    net, x, operators, tensors = random_problem(seed, guarded)

    def step():
        results = [y for pair in derivatives(net, x, operators) for y in pair]
        return *results, *gradients(loss_of(results), tensors)

    assert explain(net, x, operators).fused
    found = step()
    monkeypatch.setattr(fusion.Profile, "obstacle", lambda *_: "the reference")
    for ours, theirs in zip(found, step(), strict=True):
        bound = 500 * torch.finfo(x.dtype).eps * max(theirs.abs().max().item(), 1e-2)
        assert_close(ours, theirs, rtol=0, atol=bound)


def test_shared_layers_hooks_and_a_value_used_twice():
    net, x, seen = mlp(2, 12, 12, 1), points(70).requires_grad_(), []
    net[2].register_forward_hook(lambda module, args, output: 2 * output)
    net[2].register_forward_pre_hook(lambda module, args: seen.append(args[0].shape))
    net[0].weight.requires_grad_(False)

    def model(x):
        h = net[:2](x)
        return net[4](net[2:4](net[2:4](h)) * h) + h[:, :1]

    inputs = [x, *net.parameters()]
    ours, theirs = derivatives(model, x, BURGERS), nested_burgers(model, x)
    assert_close(ours, theirs)
    assert_close(gradients(loss_of(ours), inputs), gradients(loss_of(theirs), inputs))
    assert seen == [(70, 12)] * 4


def test_a_second_differentiation_a_second_backward_pass_and_batched_gradients():
    net, x = mlp(2, 10, 10, 1), points(20).requires_grad_()
    inputs, found = [x, *net.parameters()], []
    for results in (derivatives(net, x, BURGERS), nested_burgers(net, x)):
        first = gradients(loss_of(results), inputs, create_graph=True)
        seeds = torch.eye(20, dtype=x.dtype)[:3, :, None]
        batched = torch.autograd.grad(results[2], net[2].weight, seeds, True, is_grads_batched=True)
        again = gradients(loss_of(results), inputs, retain_graph=True)
        found.append((first, batched, again, gradients(loss_of(first), inputs)))
    assert_close(*found)


def test_unused_lanes_of_the_last_tile_make_no_nan():
    layer, x = nn.Linear(2, 3, bias=False).double(), (1 + points(5)).requires_grad_()

    def net(x):
        return (1 / layer(x * x)).sum(1, keepdim=True)

    ours, theirs = (loss_of(r) for r in (derivatives(net, x, BURGERS), nested_burgers(net, x)))
    assert_close(gradients(ours, [layer.weight]), gradients(theirs, [layer.weight]))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_gradients_repeat_bit_for_bit(threads, set_threads):
    set_threads(threads)
    net, x = mlp(2, 20, 20, 1, dtype=torch.float32), points(3001, dtype=torch.float32)
    runs = [gradients(loss_of(derivatives(net, x, BURGERS)), net.parameters()) for _ in range(4)]
    assert_close(runs[1:], runs[:-1], rtol=0, atol=0)


def test_gradients_summed_over_a_million_points_keep_their_digits():
    x, found = points(1_000_000, dtype=torch.float32), []
    net = mlp(2, 12, 12, 1, dtype=torch.float32)
    for dtype in (torch.float32, torch.float64):
        found.append(
            gradients(loss_of(derivatives(net.to(dtype), x.to(dtype), BURGERS)), net.parameters())
        )
    for single, double in zip(*found, strict=True):
        assert (single - double).abs().max() < 1e-6 * double.abs().max()


@pytest.mark.parametrize("fused", [True, False])
def test_no_grad_needs_no_memory_per_point_beyond_the_output(fused, monkeypatch, set_threads):
    """torch's profiler sees only torch's allocations, and tracemalloc only NumPy's."""
    set_threads(1)
    if not fused:
        monkeypatch.setattr(fusion.Profile, "obstacle", lambda *_: "the test's choice")
        monkeypatch.setattr(steps, "_LARGEST_BATCH", 1 << 16)
    net, x = mlp(2, 64, 64, 1), points(30_001)
    with torch.no_grad():
        expected = laplacian(net, x[-9:])
        laplacian(net, x)
        memory._idle.clear()
        with torch.profiler.profile(profile_memory=True) as profile:
            tracemalloc.start()
            result = laplacian(net, x)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    peak += max(event.self_cpu_memory_usage for event in profile.events())
    assert peak <= 8 * result.nbytes  # one layer takes 256 times the result
    assert_close(result[-9:], expected)


def shrink(net):
    net[2].weight.data = torch.empty(0, dtype=torch.float32)


@pytest.mark.parametrize(
    "change",
    [
        nn.Module.double,
        shrink,
        lambda net: net[2].weight.detach().mul_(2),
        lambda net: nn.utils.vector_to_parameters(torch.zeros(151), net.parameters()),
        lambda net: net[2].weight.untyped_storage().resize_(0),
    ],
)
def test_a_weight_changed_before_the_backward_pass_is_an_error_or_harmless(change):
    net, x = mlp(2, 10, 10, 1, dtype=torch.float32), points(5, dtype=torch.float32)
    expected = torch.autograd.grad(loss_of(derivatives(net, x.requires_grad_(), BURGERS)), x)
    loss = loss_of(derivatives(net, x, BURGERS))
    change(net)
    try:
        found = torch.autograd.grad(loss, x)
    except RuntimeError as error:
        assert re.search("replaced|freed|inplace", str(error))
    else:
        assert_close(found, expected)


def test_points_replaced_before_the_backward_pass_are_an_error():
    net, x = mlp(2, 10, 10, 1), points(5).requires_grad_()
    loss = loss_of(derivatives(net, x, BURGERS))
    x.data = torch.zeros_like(x)
    with pytest.raises(RuntimeError, match="an input was replaced"):
        loss.backward()


def test_hooks_may_keep_saved_tensors_in_half_precision():
    net, x = mlp(2, 20, 20, 1, dtype=torch.float32), points(100, dtype=torch.float32)
    expected = gradients(loss_of(derivatives(net, x, BURGERS)), net.parameters())
    hooks = torch.autograd.graph.saved_tensors_hooks
    with hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        loss = loss_of(derivatives(net, x, BURGERS))
    for ours, theirs in zip(gradients(loss, net.parameters()), expected, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_explain_names_channels_fusion_and_obstacles():
    told = explain(mlp(2, 8, 1), points(3), BURGERS)
    assert told.channels == ("1", "∂0 - 0.01·∂1^2", "∂1")
    assert told.fused == ("linear(2, 8) → tanh → linear(8, 1) → arithmetic",)
    assert not told.unfused
    told = explain(mlp(2, 2049, 2049, 1), points(3), BURGERS)
    assert not told.fused and "left to BLAS" in repr(told)


def test_saved_memory_is_reused_only_once_its_graph_is_gone():
    net, x = mlp(2, 64, 64, 1), points(4000)
    expected = gradients(loss_of(derivatives(net, x, BURGERS)), net.parameters())
    first = loss_of(derivatives(net, x, BURGERS))
    gradients(loss_of(derivatives(net, 1 - x, BURGERS)), net.parameters())
    assert_close(gradients(first, net.parameters()), expected, rtol=0, atol=0)
    for count in range(4200, 6000, 200):
        gradients(loss_of(derivatives(net, points(count), BURGERS)), net.parameters())
        assert sum(map(len, memory._idle.values())) == 1


def test_the_last_layer_carries_only_the_channels_that_are_read():
    net, x = mlp(3, 10, 10, 1), points(20, 3)
    result = laplacian(net, x)  # in older torch, only this keeps the node's saved tensors
    graph = [result.grad_fn]
    while not (found := fused.recorded(graph[-1])):
        graph.append(graph[-1].next_functions[0][0])
    chain = found[0]
    layers = [chain.slots[step.output] for step in chain.steps if isinstance(step.op, Linear)]
    assert [slot.size for slot in layers if slot.per_row] == [0, 5, 2]
