import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import sigmatower as st
from benchmarks.architectures import mlp
from sigmatower.torch import explain, laplacian, rule
from sigmatower.torch.jet import registry
from tests.torch.jet.checker import assert_close, bent, check, each, points


def network():
    torch.manual_seed(0)
    return mlp(2, 4, depth=2).double()


@each(
    lambda x: (x.shape, x.size(), x.size(-1), x.size(dim=0), x.ndim, x.dim(), x.numel(), len(x)),
    lambda x: (x.dtype, x.device, x.layout, x.is_cuda, x.is_cpu, x.is_nested, x.is_sparse),
    lambda x: (x.is_floating_point(), torch.is_complex(x), torch.numel(x), x.element_size()),
    lambda x: (x.requires_grad_() is x, x.requires_grad, hasattr(x, "nonsense"), x in {x}),
    lambda x: [(x > 0).tolist(), (x <= x * x).tolist(), (torch.zeros(2) < x).tolist()],
    lambda x: [(x == x).tolist(), (x != 0).tolist(), x.isnan().any().item(), x.detach().tolist()],
    lambda x: [column.shape for column in x.T],
)
def test_what_has_no_derivatives_is_as_for_a_tensor(function):
    seen = []
    laplacian(lambda x: seen.append(function(x * 2)) or x, points())
    assert seen == [function(points() * 2)]


def test_detach_gives_a_constant():
    check(lambda x: bent(x) * x.exp().detach().mul_(2), order=2)


def test_a_plain_result_may_go_to_a_plain_tensor():
    mask = torch.zeros(5, 2, dtype=torch.bool)
    laplacian(lambda x: x * torch.gt(x, 0, out=mask), points())
    assert torch.equal(mask, points() > 0)


def test_keyword_forms():
    check(lambda x: torch.mul(input=torch.sin(input=x), other=x).sum(axis=1, keepdims=True))


def operators_in_place(x):
    y = alias = bent(x)
    y += x
    y -= 0.3
    y *= x.cos()
    y /= 2 + x
    y **= 2
    return alias


def plain_sum(x):
    total = torch.ones(len(x), 2, dtype=x.dtype)
    total += bent(x)
    total *= x
    return total


def with_out(x):
    y = x * 1
    torch.mul(bent(x), x, out=y)
    return y


@pytest.mark.parametrize(
    ("function", "reference"),
    [
        (operators_in_place, lambda x: ((bent(x) + x - 0.3) * x.cos() / (2 + x)) ** 2),
        (plain_sum, lambda x: (1 + bent(x)) * x),
        (with_out, lambda x: bent(x) * x),
        (lambda x: bent(x).add_(x, alpha=2).tanh_(), lambda x: (bent(x) + 2 * x).tanh()),
        (lambda x: (y := x * 2, F.silu(y, True))[0], lambda x: F.silu(x * 2)),
    ],
)
def test_in_place_forms(function, reference):
    check(function, reference=reference)


def test_in_place_keeps_the_shape_and_dtype():
    wide = torch.ones(2, dtype=torch.float64)
    assert laplacian(lambda x: x.sin().mul_(wide), points().float()).dtype == torch.float32
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        laplacian(lambda x: x[:, :1].sin().add_(x), points())


def method_on_plain(x):
    total = torch.zeros(5, 2).double()
    total.add_(x)
    return total


def column_of_plain(x):
    out = torch.zeros(5, 2).double()
    out[:, 0] = x[:, 0]
    return out


def view_of_plain(x):
    out = torch.zeros(5, 2).double()
    column = out[:, 0]
    column += x[:, 0]
    return out


def out_is_plain(x):
    return torch.sin(x, out=torch.zeros(5, 2).double())


def copy_to_plain(x):
    return torch.zeros(5, 2).double().copy_(x)


def used_after_method(x):
    total = torch.zeros(5, 2).double()
    total.add_(x)
    return x * total


@each(
    method_on_plain, column_of_plain, view_of_plain, out_is_plain, copy_to_plain, used_after_method
)
def test_a_plain_tensor_never_swallows_derivatives(function):
    with pytest.raises(RuntimeError, match=r"plain tensor.*torch\.(cat|stack)"):
        laplacian(function, points())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.special.airy_ai, r"airy_ai has no rule.*sigmatower.torch.rule"),
        (lambda x: x.numpy(), "numpy.*detach"),
        (lambda x: x.data, "data.*detach"),
        (lambda x: setattr(x, "data", 0), "data"),
        (lambda x: x.item(), "item.*detach"),
        (lambda x: x.tolist(), "tolist.*detach"),
        (float, "float.*detach"),
        (math.sin, "float.*detach"),
        (lambda x: x if x else -x, "bool.*torch.where"),
        (np.asarray, "array.*detach"),
        (np.sin, "numpy.sin.*torch's own"),
        (torch.tensor, "out of torch.*torch.stack"),
        (lambda x: torch.tensor([x[:, 0], x[:, 1]]), "torch.stack"),
        (lambda x: x.detach().requires_grad_().sin(), "remove the detach"),
        (lambda x: torch.autograd.grad(x.sin(), x), "grad needs grad_outputs"),
        (lambda x: torch.autograd.grad(y := x.sin(), y), "own.*arguments"),
        (lambda x: x.sin().backward(), "backward needs"),
        (lambda x: torch.exp(1j * x), "mul got complex.*two real"),
        (lambda x: x + torch.ones(2).cfloat(), "add got complex"),
        (lambda x: x.to(torch.cfloat), "to got complex"),
        (torch.bernoulli, "bernoulli draws random"),
        (lambda x: torch.normal(x, 1.0), "normal draws random"),
        (nn.RReLU(), "rrelu in training.*eval"),
        (lambda x: x - x.mean(0), "mean.*points"),
        (lambda x: x[:, 0] * x[:, :1], "mul.*points"),
        (nn.BatchNorm1d(2).double(), "eval"),
        (torch.no_grad()(torch.sin), "sin.*switched off.*detach"),
    ],
)
def test_refusals(function, message):
    with pytest.raises((RuntimeError, ValueError, TypeError, AttributeError), match=message):
        laplacian(function, points())


class Cube(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x**3)


class InNumpy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.from_numpy(np.sin(x.detach().numpy())))


@pytest.mark.parametrize("custom", [Cube, InNumpy])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_custom_function_is_refused(custom, mode):
    with mode(), pytest.raises(RuntimeError, match=r"custom autograd\.Function"):
        laplacian(lambda x: x + custom.apply(x), points())


def test_derivatives_inside_a_custom_function():
    class Outer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: laplacian(torch.sin, x))

    assert_close(Outer.apply(points()), -points().sin())


def test_jets_of_two_calls():
    kept = []
    laplacian(lambda x: kept.append(x.sin()) or x, points())
    assert_close(kept[0].detach(), points().sin())
    for function in (lambda x: x + kept[0]), (lambda x: kept[0]), (lambda x: kept[0].cos()):
        with pytest.raises(RuntimeError, match=r"calls? to derivatives"):
            laplacian(function, points())


def test_the_legacy_backward_hook_is_refused_by_name():
    net = network()
    net[0].register_backward_hook(lambda *args: None)
    for count in 1, 5:
        with pytest.raises(RuntimeError, match="register_backward_hook"):
            laplacian(net, points(count))


def test_a_full_backward_hook_is_refused_and_not_skipped():
    net = network()
    net[1].register_full_backward_hook(lambda *args: None)
    with pytest.raises(RuntimeError, match="full backward hook"):
        laplacian(net, points())


def test_forward_hooks():
    net, seen = network(), []
    net[0].register_forward_pre_hook(lambda module, args: 2 * args[0])
    net[1].register_forward_hook(lambda module, args, output: seen.append(output.detach()))
    check(net, order=2)
    assert_close(seen[0], seen[1])


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpointing_inside_the_network():
    net = network()

    def inner(x):
        return net(x).sigmoid() * x

    check(
        lambda x: checkpoint(inner, x, use_reentrant=False),
        reference=inner,
        weights=[*net.parameters()],
        order=2,
    )
    with pytest.raises(RuntimeError, match="checkpoint"):
        laplacian(lambda x: checkpoint(inner, x, use_reentrant=True), points())


def test_checkpointing_the_whole_call():
    net = network()
    results = laplacian(net, points()), checkpoint(laplacian, net, points(), use_reentrant=False)
    assert_close(*(torch.autograd.grad(result.sum(), net[0].weight)[0] for result in results))


def test_a_compiled_module_runs_as_written():
    net = network()
    assert torch.equal(
        laplacian(torch.compile(net, backend="eager"), points()), laplacian(net, points())
    )


@pytest.mark.filterwarnings("ignore:Dynamo detected")
def test_a_compiled_step():
    net = network()
    step = torch.compile(lambda x: laplacian(net, 2 * x).square(), backend="eager")
    assert_close(step(points()), laplacian(net, 2 * points()).square())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@each(lambda net: torch.jit.script(net), lambda net: torch.jit.trace(net, points()))
def test_torchscript_is_refused(function):
    with pytest.raises(NotImplementedError, match=r"TorchScript.*original"):
        laplacian(function(network()), points())


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_distributed_data_parallel():
    def halve(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer() / 2)
        return future

    alone, wrapped = network(), nn.parallel.DistributedDataParallel(network())
    wrapped.register_comm_hook(None, halve)
    for net in alone, wrapped:
        laplacian(net, points()).sum().backward()
    assert_close(2 * wrapped.module[0].weight.grad, alone[0].weight.grad)

    for option in "static_graph", "find_unused_parameters":
        wrapped = nn.parallel.DistributedDataParallel(network(), **{option: True})
        with pytest.raises(RuntimeError, match=option):
            laplacian(lambda x, net=wrapped: net(x), points())
    outside = nn.parallel.DistributedDataParallel(Residual(), static_graph=True)
    assert_close(outside(points()), laplacian(alone, points()))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return laplacian(self.net, x)


def test_explain_names_what_is_not_fused():
    found = explain(lambda x: F.avg_pool1d(x.sin(), 2), points(), [st.partials(2)[0]])
    assert "avg_pool1d (it has no fused form)" in found.unfused


def test_a_users_rule_serves_every_form(monkeypatch):
    for table in registry.RULES, registry.SECTIONS:
        for operation in torch.sinh, torch.Tensor.sinh:
            monkeypatch.setitem(table, operation, table[operation])
    rule("sinh")(lambda input: input * input)
    check(lambda x: torch.sinh(x).sinh().sinh_(), reference=lambda x: x**8)
    with pytest.raises(ValueError, match="no operation called 'shin'"):
        rule("shin")
