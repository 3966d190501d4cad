"""What a GPU asks of `derivatives`. The meta device stands for one, and cannot be read."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sigmatower as st
from benchmarks.architectures import ARCHITECTURES, build, mlp
from sigmatower.backends.torch import chains, cuda, op
from sigmatower.torch import derivatives, laplacian, precision

COPIES = torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default


class Watch(TorchDispatchMode):
    """With `kernels`, a program counts as one launch, and else it takes the portable path."""

    def __init__(self, kernels=False):
        super().__init__()
        self.kernels = kernels
        self.launches, self.copies, self.dtypes = [], [], set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is op.operator and not self.kernels:
            with self:
                return cuda.on_cuda(*args)
        if (
            function is COPIES[0]
            and args[0].is_meta
            and kwargs.get("device") == torch.device("cpu")
        ):
            result = torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        else:
            result = function(*args, **kwargs)
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        if any(x.is_meta for x in tensors):
            # A number goes to a kernel by value. `lift_fresh` follows a copy of Python's data.
            on_host = [x for x in tensors if x.is_cpu and (x.ndim or function in COPIES)]
            if on_host or function is torch.ops.aten.lift_fresh.default:
                self.copies.append(function)
            self.dtypes |= {x.dtype for x in tensors if x.is_meta}
            name = function.overloadpacket.__name__
            if not (function.is_view or "empty" in name or name == "_unsafe_view"):
                self.launches.append(name)
        return result


def warm(step, **options):
    step()
    with Watch(**options) as watch:
        step()
    return watch


def check(net):
    x = torch.empty(9, 2, device="meta", requires_grad=True)
    watch = warm(lambda: laplacian(net, x).sum().backward())
    assert x.grad.is_meta and not watch.copies
    assert torch.float64 not in watch.dtypes


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_step_leaves_the_host_alone_and_makes_no_float64(name):
    check(build(name, 2, 8).to("meta"))


INDEX = torch.tensor([1, 0, 1], device="meta")


def assigned(z):
    out = z.new_zeros(len(z), 3)
    out[:, 0], out[:, 1:] = 2.0, z
    out[:, [0, 2]] = z * z
    return out


def matrices(z, n):
    return (z @ torch.ones(2, n * n, device="meta")).sin().view(-1, n, n)


OPERATIONS = {
    "a list as an index": lambda z: z[:, [1, 0, 1]],
    "a tensor as an index": lambda z: z[:, INDEX] + z.index_select(1, INDEX),
    "assignment": assigned,
    "gather": lambda z: z.gather(1, INDEX.expand(len(z), 3)),
    "roll": lambda z: z.roll(1, -1).flip(1).repeat(1, 2),
    "pad": lambda z: F.pad(z, (1, 2)) + F.pad(z, (2, 1), value=0.5),
    "circular pad": lambda z: F.pad(z[:, None], (1, 1), "circular"),
    "where": lambda z: torch.where(z > 0, z**3, 0.0) + z.masked_fill(z < 1, 2.0),
    "causal attention": lambda z: F.scaled_dot_product_attention(
        *[matrices(z, 3)] * 3, is_causal=True
    ),
    "det": lambda z: torch.linalg.det(matrices(z, 3)),
    "solve": lambda z: torch.linalg.solve(matrices(z, 2), z),
    "cumsum": lambda z: z.cumsum(1),
    "numbers": lambda z: F.softplus(2 / z, beta=3.0) ** 1.5 + 2**z,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_so_does_an_operation(name):
    check(lambda z: OPERATIONS[name](z).sin())


@pytest.mark.parametrize("net", [torch.lgamma, lambda z: torch.special.zeta(2.0, z)])
def test_what_needs_float64_goes_through_the_cpu_if_the_device_has_none(net, monkeypatch):
    x = torch.empty(9, 2, device="meta", requires_grad=True)
    assert not warm(lambda: laplacian(net, x)).copies
    monkeypatch.setattr(precision, "_WITHOUT_DOUBLE", {"meta"})
    with Watch() as watch:
        laplacian(net, x).sum().backward()
    assert x.grad.is_meta and watch.copies and torch.float64 not in watch.dtypes


def burgers_step(activation):
    net, x = mlp(2, 64, activation, depth=4).to("meta"), torch.empty(99, 2, device="meta")
    dt, dx = st.partials(2)

    def step():
        u, u_x, linear = derivatives(net, x, [1, dx, dt - 0.01 * dx**2])
        torch.autograd.grad((linear + u * u_x).square().mean(), [*net.parameters()])

    return step


@pytest.mark.parametrize(("kernels", "most"), [(True, 49), (False, 301)])
def test_the_launches_of_a_step(kernels, most, monkeypatch):
    monkeypatch.setattr(chains, "_has_kernels", lambda arrays: kernels)
    assert len(warm(burgers_step(torch.nn.Tanh), kernels=kernels).launches) <= most
