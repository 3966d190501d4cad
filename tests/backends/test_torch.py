"""Order n differentiates to order n + 1, however torch is asked."""

import io
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import sigmatower as st
from sigmatower.backends.torch import aten, op
from sigmatower.torch import decompositions

TANH = st.get_activation("tanh")
SILU = st.get_activation("silu")


def points(*shape):
    torch.manual_seed(0)
    return torch.randn(*shape, dtype=torch.float64)


def reverse(f):
    return func.grad(f)


def forward(f):
    return lambda x: func.jvp(f, (x,), (torch.ones_like(x),))[1]


@pytest.mark.parametrize("a", [reverse, forward])
@pytest.mark.parametrize("b", [reverse, forward])
@pytest.mark.parametrize("c", [reverse, forward])
def test_every_nesting_of_modes(a, b, c):
    z = points(5)
    ours, torchs = (func.vmap(a(b(c(f))))(z) for f in (st.silu, lambda x: x * x.sigmoid()))
    assert_close(ours, torchs)


def test_nested_backward_is_the_tower_even_at_zero():
    z = torch.tensor([0.0, 10.0, -0.3], requires_grad=True)
    y = st.tanh_act(z)
    for n in range(1, 7):
        (y,) = torch.autograd.grad(y.sum(), z, create_graph=True)
        assert torch.equal(y, TANH.fastpath(z, n))
        if n == 3:
            assert y[0] == -2


def test_dual_numbers():
    z = points(4)
    with forward_ad.dual_level():
        y = TANH.fastpath(forward_ad.make_dual(z, 2 * torch.ones_like(z)), 2)
        assert_close(forward_ad.unpack_dual(y).tangent, 2 * TANH.fastpath(z, 3))


def test_hessian_and_batched_gradients():
    z = points(4)
    expected = torch.diag(SILU.fastpath(z, 2))
    assert_close(func.hessian(lambda x: st.silu(x).sum())(z), expected)
    total = lambda x: st.silu(x).sum()  # noqa: E731
    assert_close(torch.autograd.functional.hessian(total, z, vectorize=True), expected)


def test_tower_and_learned_parameter_pass_gradcheck():
    def towers(z, tau):
        return SILU.tower(z, 3), st.get_activation("huber", tau=tau).tower(z, 1)

    inputs = points(2, 3).requires_grad_(), torch.tensor([0.5, 0.9, 1.3]).double().requires_grad_()
    assert torch.autograd.gradcheck(towers, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(towers, inputs, check_fwd_over_rev=True)


def test_per_sample_gradients_of_a_parameter():
    def loss(tau, z):
        return st.get_activation("huber", tau=tau).forward(z).sum()

    z, tau = 2 * points(3, 6), torch.tensor(0.7, dtype=torch.float64)
    expected = (z.abs() - tau).relu().sum(1)
    assert_close(func.vmap(func.grad(loss), (None, 0))(tau, z), expected)
    assert_close(func.vmap(lambda x: TANH.tower(x, 2), 1, 2)(z), TANH.tower(z, 2))


class Model(nn.Module):
    def forward(self, z):
        return TANH.tower(st.gelu(z), 2) + st.get_activation("huber").fastpath(z, 1)


@pytest.mark.parametrize(("backend", "dynamic"), [("aot_eager", True), ("inductor", False)])
def test_compiles_whole(backend, dynamic):
    compiled = torch.compile(Model(), fullgraph=True, backend=backend, dynamic=dynamic)
    for size in (5, 7)[: 1 + dynamic]:
        z = points(size, 3).requires_grad_()
        results = [
            (y, *torch.autograd.grad(y.square().sum(), z)) for y in (compiled(z), Model()(z))
        ]
        assert_close(*results)


def test_compiles_with_a_changing_order_and_under_hessian():
    z = points(4)
    compiled = torch.compile(SILU.fastpath, fullgraph=True, backend="aot_eager")
    for n in range(4):
        assert torch.equal(compiled(z, n), SILU.fastpath(z, n))
    hessian = torch.compile(func.hessian(lambda x: st.silu(x).sum()), backend="aot_eager")
    assert_close(hessian(z), torch.diag(SILU.fastpath(z, 2)))


def test_the_first_call_of_a_process_may_be_compiled():
    code = (
        "import torch, sigmatower as st\n"
        "f = torch.compile(lambda z: st.sigmoid(z), fullgraph=True, backend='eager')\n"
        "assert f(torch.zeros(1)) == 0.5"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_loads_and_decomposes(strict):
    shapes = {"z": {0: torch.export.Dim("points")}}
    exported = torch.export.export(Model(), (points(5, 3),), dynamic_shapes=shapes, strict=strict)
    assert "sigmatower.run" in str(exported.graph)
    torch.export.save(exported, file := io.BytesIO())
    z = points(9, 3)
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(z), Model()(z))
    plain = exported.run_decompositions(decompositions())
    assert "sigmatower" not in str(plain.graph)
    assert_close(plain.module()(z), Model()(z))


def test_tracing_records_the_operator():
    z = points(4)
    assert torch.equal(make_fx(Model())(z)(z + 1), Model()(z + 1))


def test_autocast_keeps_the_dtype_and_gradients_flow():
    layer, x = nn.Linear(3, 3), torch.randn(4, 3)
    with torch.autocast("cpu", torch.bfloat16):
        z = layer(x)
        y = st.gelu(z)
        assert st.gelu(x).dtype == torch.float32
    assert torch.equal(y, st.gelu(z.float()).bfloat16())
    y.sum().backward()
    assert layer.weight.grad.abs().sum() > 0


class Towers(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, n):
        z = torch.linspace(-3, 3, 300_000)
        return TANH.fastpath(z, n), TANH.fastpath(z.numpy(), n)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_dataloader_workers_after_the_parent_has_used_its_threads():
    expected = [Towers()[n][0] for n in range(4)]
    loader = torch.utils.data.DataLoader(Towers(), batch_size=None, num_workers=2, timeout=60)
    for (a, b), c in zip(loader, expected, strict=True):
        assert torch.equal(a, c) and torch.equal(b, c)


def test_several_threads_compile_and_run_at_once():
    z = torch.linspace(-9, 9, 200_001)
    orders = [17, 18, 19, 20] * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: SILU.fastpath(z, n), orders))
    assert all(torch.equal(y, SILU.fastpath(z, n)) for y, n in zip(results, orders, strict=True))


def test_a_device_with_no_kernel():
    y = TANH.tower(torch.empty(2, 5, device="meta", dtype=torch.float16), 3)
    assert (y.shape, y.dtype, y.device.type) == ((4, 2, 5), torch.float16, "meta")
    z = points(7)
    assert_close(aten.as_aten("tower(tanh, 3)", [z])[0], TANH.tower(z, 3))


def test_a_default_device_does_not_move_the_result():
    z = torch.zeros(3)
    with torch.device("meta"):
        assert st.get_activation("huber", tau=0.125).forward(z + 1).tolist() == [0.1171875] * 3


@pytest.mark.parametrize(
    "view",
    [
        lambda z: z.permute(2, 0, 1),
        lambda z: z[1:, ::2, 1:],
        lambda z: z[:, :1].expand(4, 5, 6),
        lambda z: z[0, 0, 0],
        lambda z: z[:0],
        lambda z: torch.complex(z, z).conj().imag,
        lambda z: torch.complex(z, z).conj().imag[:1, 0, 0],
    ],
)
def test_views(view):
    z = view(points(4, 5, 6))
    assert_close(st.tanh_act(z), torch.tanh(z))


def test_memory_format_is_kept():
    z = points(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    y = st.silu(z)
    assert y.stride() == z.stride()
    assert_close(y, nn.functional.silu(z))
    seed = points(2, 3, 4, 5)
    assert_close(torch.autograd.grad(y, z, seed)[0], seed * SILU.derivative(z))


def test_changing_the_input_before_backward_is_an_error_and_the_output_is_not():
    z = points(3).requires_grad_()
    st.silu(z).mul_(2).sum().backward()
    assert_close(z.grad, 2 * SILU.derivative(z))
    y = st.silu(changed := z * 1)
    changed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_number_first_seen_in_inference_mode_can_be_saved_later():
    huber = st.get_activation("huber", tau=0.375)
    with torch.inference_mode():
        huber.forward(torch.ones(2))
    z = torch.ones(2, requires_grad=True)
    huber.forward(z).sum().backward()
    assert z.grad.tolist() == [0.375, 0.375]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool])
def test_integers_become_the_default_dtype(dtype):
    assert_close(st.sigmoid(torch.ones(2, dtype=dtype)), torch.full((2,), 1 / (1 + math.exp(-1))))


@pytest.mark.parametrize(
    ("z", "cause"),
    [
        (torch.tensor([1j]), "complex"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.ones(2).to(torch.float8_e5m2), "float8"),
    ],
)
def test_bad_tensors(z, cause):
    with pytest.raises((TypeError, NotImplementedError), match=f"(?i){cause}"):
        st.sigmoid(z)


def test_a_remembered_plan_serves_only_the_same_call():
    """Each of these follows a plain call of the same shape, whose plan would be wrong for it."""
    z = torch.linspace(-2, 2, 9).view(3, 3)
    true = st.tanh_act(z)
    assert torch.equal(st.tanh_act(z._neg_view()), -true)
    assert torch.equal(op.run("derivative(tanh, 0)", [z.T])[0], true.T)
    assert st.tanh_act(z.double()).dtype == torch.float64
    assert st.tanh_act(z.to("meta")).is_meta
    assert not st.tanh_act(torch._efficientzerotensor(3, 3)).any()
    assert torch.equal(torch.vmap(st.tanh_act)(z.expand(2, 3, 3))[1], true)
    for before_dispatch in (False, True):
        graph = make_fx(st.tanh_act, pre_dispatch=before_dispatch)(z)
        assert torch.equal(graph(-z), -true)
