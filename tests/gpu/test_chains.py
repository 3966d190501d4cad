"""Chains as a GPU runs them, against plain torch operations."""

import functools
import random

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from sigmatower.backends.torch import chains
from sigmatower.kernels.cuda.ending import cut
from tests.gpu.cases import assert_close, burgers, network, random_values
from tests.kernels.chain_samples import (
    Builder,
    assert_near,
    gradients,
    random_arrays,
    random_chain,
)

COUNT = 40 if torch.cuda.is_available() else 10


def moved(arrays, device):
    return [x.detach().to(device).requires_grad_(x.requires_grad) for x in arrays]


def both_passes(outputs, arrays):
    outputs = [y.add_(0) for y in outputs]  # a result is the caller's to change
    seeds = [torch.arange(y.numel()).cos().view(y.shape).to(y.device) for y in outputs]
    return [y.cpu() for y in (*outputs, *gradients(outputs, arrays, seeds))]


def check(chain, reference, arrays, rows, device):
    there = moved(arrays, device)
    found = both_passes(chains.run(chain, there, rows), there)
    assert_near(found, both_passes([y.clone() for y in reference(arrays, rows)], arrays), chain)


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_chains(kernels, device, seed):
    chain, reference = random_chain(seed)
    rows = random.Random(seed).choice([1, 3, 33, 64])
    with kernels():
        check(chain, reference, random_arrays(chain, rows, seed), rows, device)


def narrow(form="bounded", singular=False):
    b = Builder()
    x, bias = b.input(2, 3, True), b.input(0, 3, False)
    y = b.unstack(b.apply(form, (x, bias), ((3,), (3,)), 2))
    chain, reference = b.finish([b.gather((y,), [4]), b.gather((y,), [1, -1, 0])], singular)
    assert cut(chain)[0] is None
    return chain, reference


def test_a_row_with_no_gradient_adds_no_nan(kernels, device):
    chain, reference = narrow("root", singular=True)
    x, bias = (x.detach().abs().add(0.1).requires_grad_() for x in random_arrays(chain, 9))
    expected = torch.autograd.grad(reference([x[:, 1:], bias], 8)[1].sum(), bias)
    x.detach()[:, 0] = 0
    arrays = moved([x, bias], device)
    with kernels():
        y = chains.run(chain, arrays, 9)[1]
        found = torch.autograd.grad(y[1:].sum(), arrays[1])
        assert chains.run(chain, [arrays[0][:, :0], arrays[1]], 0)[1].shape == (0, 3)
    assert y[0, 0].isinf()
    assert_close(found, expected, 64)


def test_a_gradient_can_be_differentiated(kernels, device):
    chain, reference = narrow()
    arrays = [x.requires_grad_() for x in random_arrays(chain, 7)]

    def second(run, arrays):
        first = torch.autograd.grad(run(arrays, 7)[1].square().sum(), arrays, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), arrays)

    with kernels():
        found = second(functools.partial(chains.run, chain), moved(arrays, device))
    assert_close(found, second(reference, arrays), 64)


def test_a_compiled_step_keeps_its_ending_for_any_number_of_points(device, monkeypatch):
    def step(function, net, x):
        y = function(net, x)
        return [y.detach(), *torch.autograd.grad(y.square().mean(), [*net.parameters()])]

    net, batches = network(torch.float32), [random_values(count, 2) for count in (50, 33)]
    expected = [step(burgers, net, x) for x in batches]
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep)
    compiled = torch.compile(burgers, fullgraph=True, dynamic=True, backend=backend)
    monkeypatch.setattr(chains, "_has_kernels", lambda arrays: True)
    for x, exact in zip(batches, expected, strict=True):
        assert_close(step(compiled, net.to(device), x.to(device)), exact, 64)
    assert [graph.code.count("unrolled(") for graph in graphs] == [1, 1]  # one for each pass
