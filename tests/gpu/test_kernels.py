"""The GPU kernels give the CPU kernels' results, and compile for sm_80 and sm_90."""

import math
import random
import re
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import sigmatower as st
from sigmatower.backends.torch import cuda, evaluate, op
from sigmatower.kernels.cuda import elementwise
from sigmatower.program import values
from sigmatower.program.programs import Program, Result, operands
from sigmatower.program.recipes import build, recipe
from sigmatower.torch import OMBU, OperatorBlock, laplacian
from tests import reference
from tests.gpu.cases import assert_close, assert_identical, burgers, network, random_values

triton = pytest.importorskip("triton")
PRECISIONS = [torch.float32, torch.float64]
EDGES = [0.0, 1e-310, 1e-40, 1e-30, 1e-4, 0.5, 1.5, 2.5, 10, 50, 100, 720, 2**23 - 0.5, 1e30, 1e300]


def awkward_values(dtype):
    edges = torch.tensor([*EDGES, math.inf, math.nan], dtype=torch.float64)
    return torch.cat([edges, -edges, random_values(62, dtype=torch.float64)]).to(dtype)


def with_gradients(function, *tensors):
    """The result, and each tensor's gradient for a fixed seed."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, random_values(*y.shape).to(y))]


def huber(z, tau):
    return evaluate("derivative(huber, 0)", z, [tau])


@recipe
def every_operation():
    x, y = operands((0, 0))
    whole = values.nearest(values.clamp(values.keep_nan(x, x), 100))
    results = (
        *(x + y, x * y, x * y + x, x / y, -x, abs(x), values.sqrt(x), values.copysign(x, y)),
        *(values.nearest(x), values.node("exponent", abs(x)), values.constant(-0.0)),
        *(values.keep_nan(x, values.node("pow2", whole)), values.constant(0.1) * x),
        values.select((x < y) | ~values.equal(x, x) & (y <= 1), math.inf, math.nan),
        values.branch(x > 1e20, values.branch(y < 0, x * 3, y) + y * y, x) + x * 3,
        values.branch(x < -math.inf, y * y, 1e-40),
    )
    return Program((0, 0), (Result(results, stacked=True),))


@pytest.mark.parametrize("dtype", PRECISIONS)
def test_every_operation_rounds_as_on_the_cpu(kernels, device, dtype, monkeypatch):
    monkeypatch.setattr(cuda, "as_aten", cuda._on_host)  # the portable path needs fewer of them
    edges = awkward_values(dtype)[:40]
    x, y = torch.cartesian_prod(edges, edges).T
    with kernels():
        (found,) = op.run(every_operation().key, [x.to(device), y.to(device)])
    assert_identical(found, op.run(every_operation().key, [x, y])[0])


@pytest.mark.parametrize("name", st.list_activations())
def test_towers_are_the_cpus_bit_for_bit(kernels, device, name):
    spec = st.get_activation(name)
    # On a GPU each of these is a compilation, so the precisions take turns.
    z = awkward_values(PRECISIONS[st.list_activations().index(name) % 2])
    with kernels():
        found = spec.tower(z.to(device), 4, almost_everywhere=True)
    expected = spec.tower(z, 4, almost_everywhere=True)
    if name in ("sin", "cos", "tan", "cot", "snake"):  # large arguments go to each platform's sine
        large = z.abs() > 1e4
        torch.testing.assert_close(found.cpu(), expected, rtol=1e-5, atol=1e-5, equal_nan=True)
        found, expected = found[:, ~large], expected[:, ~large]
    assert_identical(found, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "name", ["tanh", "sigmoid", "softplus", "gaussian", "gelu", "arctan", "sin"]
)
def test_accuracy_against_mpmath(kernels, device, name, dtype):
    n, count = (8, 2) if device == "cpu" else (32, 5)
    points = reference.sample(0, count).astype(dtype)
    with kernels():
        tower = st.get_activation(name).tower(torch.tensor(points, device=device), n)
    errors = reference.errors(tower.cpu().numpy(), reference.DEFINITIONS[name], points, dtype)
    assert (errors.max(1) <= 8 * np.arange(1, n + 2)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *PRECISIONS])
@pytest.mark.parametrize("order", [3, 40])  # 40 is computed in float64
def test_one_order_in_every_dtype(kernels, device, dtype, order):
    sigmoid, z = st.get_activation("sigmoid"), awkward_values(dtype)
    with kernels():
        found = sigmoid.fastpath(z.to(device), order)
    assert_identical(found, sigmoid.fastpath(z, order))


@pytest.fixture
def few_lanes(monkeypatch):
    """So that small arrays take several turns of a summing kernel's loop."""
    monkeypatch.setattr(elementwise, "SUMMING_LANES", 256)
    cuda._plan.cache_clear()
    yield
    cuda._plan.cache_clear()


LAYOUTS = [
    ((5, 3, 36), (5, 3, 36)),
    ((1001,), ()),
    ((1000,), (1,)),
    ((37, 20), (20,)),
    ((101, 7), (7,)),
    ((3, 600), (600,)),
    ((7, 3, 36), (3, 1)),
    ((2, 3, 333), (3, 1)),
    ((21, 33), (21, 1)),
    ((30, 3, 5), (3, 1)),
    ((3, 2, 4, 40), (3, 1, 4, 1)),
    ((9, 1), (11,)),
    ((1,), ()),
    ((), ()),
]


@pytest.mark.parametrize(("shape", "parameter"), LAYOUTS, ids=str)
def test_parameters_broadcast_and_their_gradients_are_summed(
    kernels, device, few_lanes, shape, parameter
):
    z, tau = random_values(*shape), random_values(*parameter).abs()
    with kernels():
        found = with_gradients(huber, z.to(device), tau.to(device))
    assert_close(found, with_gradients(huber, z, tau))


def test_random_layouts(kernels, device, few_lanes):
    rng = random.Random(0)
    for _ in range(25):
        full = [*rng.choices([1, 2, 3, 4], k=rng.randrange(3)), rng.choice([5, 8, 32, 50, 132])]
        z, tau = (random_values(*(n if rng.random() < p else 1 for n in full)) for p in (0.9, 0.5))
        with kernels():
            found = with_gradients(huber, z.to(device), tau.abs().to(device))
        assert_close(found, with_gradients(huber, z, tau.abs()))


def test_sums_keep_what_float32_would_lose(kernels, device, few_lanes):
    tau = torch.ones(1, device=device, requires_grad=True)
    seed = torch.tensor([2.0**30, 1, -(2.0**30)], device=device).repeat_interleave(512)
    with kernels():
        huber(torch.full_like(seed, 2), tau).backward(seed)  # the slope in tau is |z| - tau = 1
    assert tau.grad.item() == 512


@pytest.mark.parametrize("parameter", [(1,), (64,), (3, 1), (2**20, 3, 1)])
def test_partial_sums_are_bounded(parameter):
    program = build("vjp(derivative(huber, 0), (1,), (0,))")
    shape = (2**20, 3, 64)
    launch = elementwise.Launch(program, [shape, parameter, shape], ["float32"] * 3, [False] * 3)
    assert launch.written <= elementwise.SUMMING_LANES + 2 * math.prod(parameter) + 1024


def twice_differentiated(module, z):
    return torch.autograd.grad(module(z).sum(), z, create_graph=True)[0]


def call(module, z):
    return module(z)


# What is computed, by which module, on what input.
KINDS = {
    "tower": (lambda _, z: st.get_activation("tanh").tower(z, 8), nn.Identity, (40,)),
    "derivative": (lambda _, z: st.get_activation("sin").fastpath(z, 3), nn.Identity, (41,)),
    "unit": (call, lambda: OMBU(12, K=3, learnable_signs=True), (50, 12)),
    "image unit": (call, lambda: OMBU(3, K=2, base="huber", channel_axis=1), (4, 3, 6, 7)),
    "second order": (twice_differentiated, lambda: OperatorBlock("grad", "tanh", 4), (9, 4)),
    "window": (call, lambda: OperatorBlock("band", "sigmoid", 4, init_delta=1e-3), (9, 4)),
    "quadrature": (call, lambda: OperatorBlock("band", "arctan", 4, init_delta=1e-3), (9, 4)),
    "burgers": (burgers, lambda: network(torch.float32), (33, 2)),
    "biharmonic": (lambda net, x: laplacian(net, x, 2), lambda: network(torch.float64), (7, 2)),
}


def both_passes(kind, device):
    function, make, shape = KINDS[kind]
    module = make().to(device)
    dtype = next(module.parameters(), torch.zeros(())).dtype
    z = random_values(*shape, dtype=dtype).to(device).requires_grad_()
    y = function(module, z)
    leaves = [z, *module.parameters()]
    seed = random_values(*y.shape).to(y)
    return [y.detach(), *torch.autograd.grad(y, leaves, seed, materialize_grads=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_matches_the_cpu_and_compiles(kernels, device, few_lanes, kind, tmp_path):
    from sigmatower.kernels.cuda import machine

    with kernels() as sources:
        found = both_passes(kind, device)
    assert_close(found, both_passes(kind, "cpu"), 64 if kind in ("burgers", "biharmonic") else 4)

    for source in dict.fromkeys(sources):
        for capability in (80, 90):
            compiled = machine.build(source, capability)
            ptx = compiled.asm["ptx"]
            assert f".target sm_{capability}" in ptx
            assert not re.findall(r"\S*\.(?:approx|ftz|full)\.\S*|\s(?:atom|red)\.", ptx)
            # Only an operation with no rounding mode may be contracted by the assembler.
            assert not re.findall(r"\s(?:add|sub|mul)\.f(?:32|64)", ptx)
            assert source.vector == 1 or re.search(r"ld\.global\.v[24]", ptx)
            (cubin := tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
            usage = subprocess.check_output(command, text=True)
            # Spilled registers go to the stack, where the library's sine keeps up to 48 bytes too.
            assert int(re.search(r"STACK:(\d+)", usage)[1]) <= 48
