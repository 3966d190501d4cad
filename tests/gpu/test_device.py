"""What a GPU asks beyond right arithmetic. Without one, each test goes as far as the CPU allows."""

import contextlib
import dataclasses
import functools
import importlib.util

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sigmatower as st
from sigmatower.backends.torch import aten, cuda, op
from sigmatower.torch import OMBU, Activation, OperatorBlock, use_triton
from tests.gpu.cases import assert_close, assert_identical, burgers, network, random_values

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TANH, HUBER = st.get_activation("tanh"), st.get_activation("huber")


def training_step(device):
    """An input, and a function of it that uses every kind of kernel and a parameter as a number."""
    net = network(torch.float32).to(device)
    unit, block = OMBU(2, K=3, device=device), OperatorBlock("band", "sigmoid", 2, device=device)
    weights = [*net.parameters(), *unit.parameters(), *block.parameters()]
    x = random_values(40, 2).to(device)

    def step():
        tower = HUBER.with_parameters(tau=0.3).tower(block(unit(x)), 1)
        loss = burgers(net, x).square().mean() + tower.sum()
        return [loss.detach(), *torch.autograd.grad(loss, weights)]

    return x, step


@pytest.fixture(params=["triton", "portable"])
def either_path(request, kernels, device):
    """Runs the test's tensors on the kernels, and again on the portable path."""
    if request.param == "triton":
        return kernels
    return functools.partial(portable, device)


@contextlib.contextmanager
def portable(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "enabled", False)
        if device == "cpu":
            patch.setattr(op, "_cpu_plan", lambda *call: None)
            patch.setattr(op, "_launch", cuda.on_cuda)
        yield


def test_a_training_step_matches_the_cpu(either_path, device):
    with either_path():
        found = training_step(device)[1]()
    assert_close(found, training_step("cpu")[1](), 64)


def test_autocast_leaves_derivatives_in_full_precision(either_path, device):
    net, x = network(torch.float32).to(device), random_values(40, 2).to(device)
    with either_path():
        expected = [burgers(net, x), TANH.tower(x, 3), TANH.tower(x.bfloat16(), 3)]
        with torch.autocast(device, torch.bfloat16):
            found = [burgers(net, x), TANH.tower(x, 3), TANH.tower(x.bfloat16(), 3)]
    for y, same in zip(found, expected, strict=True):
        assert_identical(y, same.cpu())


VIEWS = {
    "transposed": lambda x: x.T,
    "every other": lambda x: x[::2, ::3],
    "expanded": lambda x: x[:1].expand(5, -1),
    "misaligned": lambda x: x.flatten()[1:41],
    "negated": lambda x: torch.complex(x, x).conj().imag,
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("view", VIEWS)
def test_views(kernels, device, view):
    x = random_values(8, 12)
    with kernels():
        TANH.tower(x.to(device), 3)
        found = TANH.tower(VIEWS[view](x.to(device)), 3)
    assert_identical(found, TANH.tower(VIEWS[view](x), 3))


def test_an_empty_batch_has_zero_gradients(kernels, device):
    unit = OMBU(4, device=device)
    with kernels():
        unit(torch.ones(1, 4, device=device))
        unit(torch.ones(0, 4, device=device)).sum().backward()
    assert_identical(unit.biases.grad, torch.zeros(4, 2))


def test_sizes_and_numbers_compile_nothing_and_numbers_keep_every_digit(kernels, device):
    cases = [(2, 0.1), (16, 1e-300), (17, 1 + 2**-52), (1024, 2.0), (1025, 5e-324)]
    with kernels() as sources:
        for size, tau in cases:
            z = torch.full((size,), 9.0, dtype=torch.float64, device=device)
            assert HUBER.with_parameters(tau=tau).derivative(z).tolist() == [tau] * size
    assert len(set(sources)) == 1


def test_a_scalar_on_the_cpu_gets_its_gradient_there(either_path, device):
    tau = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    with either_path():
        HUBER.with_parameters(tau=tau)(torch.full((7,), 2.0, device=device)).sum().backward()
    assert_identical(tau.grad, torch.tensor(7 * 1.5, dtype=torch.float64))


def test_elements_past_2_to_the_31(kernels, device, monkeypatch):
    size, tail = 2**31 + 1000, random_values(1000, dtype=torch.float16)
    if device == "cpu":  # the last block alone, so that the rest of the memory is never touched
        from tests.gpu import interpreter

        monkeypatch.setattr(interpreter.Kernel, "last_block_only", True)
    elif torch.cuda.mem_get_info()[0] < 5 * size:
        pytest.skip("needs 11 GB free")
    z = torch.empty(size, dtype=torch.float16, device=device)
    z[-1000:] = tail
    with kernels():
        found = TANH.derivative(z)[-1000:]
    assert_identical(found, TANH.derivative(tail))


@on_gpu
def test_sums_are_the_same_at_every_run(kernels):
    unit, z = OMBU(50, K=3).double(), random_values(30_001, 50, dtype=torch.float64)
    expected = torch.autograd.grad(unit(z).sum(), unit.biases)
    unit.cuda()
    with kernels():
        runs = [torch.autograd.grad(unit(z.cuda()).sum(), unit.biases) for _ in range(3)]
    assert_close(runs[0], expected, 1000)
    assert torch.equal(*runs[0], *runs[1]) and torch.equal(*runs[0], *runs[2])


@on_gpu
def test_tf32_only_when_torch_allows_it(kernels, request):
    net, x = network(torch.float64, width=128), random_values(4096, 2, dtype=torch.float64)
    exact, errors = burgers(net, x), []
    net.to("cuda", torch.float32)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    for precision in ("highest", "high"):
        torch.set_float32_matmul_precision(precision)
        with kernels():
            errors.append((burgers(net, x.float().cuda()).cpu() - exact).norm() / exact.norm())
    assert errors[0] < 1e-5
    assert errors[1] > 10 * errors[0] or torch.cuda.get_device_capability() < (8, 0)


@on_gpu
def test_work_goes_to_the_current_stream(either_path):
    x, step = training_step("cuda")
    with either_path():
        expected, points = step(), x.clone()
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)  # a kernel on another stream would run now, and see zeros
            x.copy_(points)
            found = step()
        torch.cuda.synchronize()
    assert_close(found, [y.cpu() for y in expected])


@on_gpu
def test_a_cuda_graph_replays_on_new_points(either_path):
    x, step = training_step("cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with either_path():
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            found = step()
        for viscosity in range(2, 40):  # other operators must not evict what the graph reads
            burgers(torch.sin, x, viscosity)
        x.mul_(0.5)
        graph.replay()
        assert_close(found, [y.cpu() for y in step()])


@on_gpu
def test_the_host_never_waits(either_path):
    _, step = training_step("cuda")
    with either_path():
        expected = step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_close(found, [y.cpu() for y in expected])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_of_another_gpu_than_the_current(kernels):
    z = random_values(100)
    with kernels():
        found = [TANH.tower(z.to(device), 3) for device in ("cuda:0", "cuda:1")]
    assert found[1].device.index == 1 and torch.cuda.current_device() == 0
    assert_identical(found[1], TANH.tower(z, 3))


@on_gpu
def test_the_dispatcher_reaches_the_kernels(kernels):
    z = random_values(100)
    with kernels():
        found = torch.vmap(torch.func.grad(TANH.forward))(z.cuda())
    assert_close([found], [TANH.derivative(z)])


class Watch(TorchDispatchMode):
    """The meta device stands for a GPU. To read one of its tensors is an error too."""

    def __init__(self):
        super().__init__()
        self.launches, self.dtypes = [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [x for x in tree_leaves((args, result)) if torch.is_tensor(x)]
        if function in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            assert len({x.device for x in tensors}) == 1
        self.dtypes |= {x.dtype for x in tensors if x.is_meta}
        if any(x.is_meta for x in tensors) and not function.is_view:
            self.launches.append(function.overloadpacket.__name__)
        return result


def test_on_the_portable_path_a_constant_costs_no_launch_and_no_copy():
    z, tau = torch.empty(5, device="meta"), torch.tensor(0.3, dtype=torch.float64)
    for _ in ("first", "again"):
        with Watch() as huber:
            assert cuda.on_cuda("derivative(huber, 1)", [z, tau])[0].is_meta
        with Watch() as gelu:
            assert cuda.on_cuda("tower(gelu, 3)", [z])[0].is_meta
    assert huber.launches[:4] == ["lt", "where", "lt", "where"] and len(huber.launches) == 5
    assert "full" not in gelu.launches
    assert all(y.is_meta for y in training_step("meta")[1]())


@pytest.mark.parametrize(
    "make",
    [
        lambda: Activation("softabs"),
        lambda: Activation("snake", learnable=True),
        lambda: OMBU(3, 3, "gelu"),
        lambda: OMBU(3, 5, "tanh", init_delta=0.01),
        lambda: OperatorBlock("band", "huber", 3),
    ],
)
def test_float32_makes_no_float64_on_the_device(make, monkeypatch):
    """Apple's GPUs have none."""
    monkeypatch.setattr(op, "_cpu_plan", lambda *call: None)
    monkeypatch.setattr(op, "_launch", aten.as_aten)
    monkeypatch.setattr(op, "is_plain", lambda *given: True)
    module, z = make().to("meta"), torch.empty(4, 3, device="meta", requires_grad=True)
    with torch.device("meta"), Watch() as watch:
        module(z).sum().backward()
    assert watch.dtypes <= {torch.float32, torch.bool} and len(watch.launches) > 10


def off_by_a_little(source):
    body = [line.replace("tl.fma(", "1.0001 * tl.fma(") for line in source.body]
    return dataclasses.replace(source, body=body)


def sums_one_turn(source):
    body = [line.replace("start += stride", "start += total") for line in source.body]
    return dataclasses.replace(source, body=body)


def wrong_if_unaligned(source):
    split = source.body.index("else:")
    body = source.body[:split] + off_by_a_little(source).body[split:]
    return dataclasses.replace(source, body=body)


def does_not_compile(source):
    return dataclasses.replace(source, body=["tl.no_such_function()"])


@pytest.mark.parametrize(
    "damage", [off_by_a_little, sums_one_turn, wrong_if_unaligned, does_not_compile]
)
def test_a_broken_kernel_is_not_used(kernels, device, damage, monkeypatch):
    key = "vjp(derivative(soft_step, 0), (0, 1), (0,))"
    operands = [random_values(300, 5), torch.ones(5), random_values(300, 5).flip(0)]
    monkeypatch.setattr(cuda, "_verdicts", functools.cache(lambda source: {}))
    with kernels(), pytest.MonkeyPatch.context() as patch, pytest.warns(RuntimeWarning) as caught:
        build = cuda._kernel
        patch.setattr(cuda, "_kernel", lambda source: build(damage(source)))
        found = [op.run(key, [x.to(device) for x in operands]) for _ in range(2)]
    assert len(caught) == 1 and "failed its check" in str(caught[0].message)
    for results in found:
        assert_close(results, op.run(key, operands), 16)


def test_the_kernels_are_the_default_where_triton_is_installed():
    assert cuda.enabled == (importlib.util.find_spec("triton") is not None)


def test_the_switch_names_the_missing_package(monkeypatch):
    monkeypatch.setattr(cuda, "enabled", True)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match="pip install triton"):
        use_triton()
    use_triton(False)
    assert not cuda.enabled
