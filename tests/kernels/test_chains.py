"""Chains, fused and step by step, against plain torch operations."""

import math
import random
import weakref

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from sigmatower.backends.torch import chains, decompositions, steps
from sigmatower.kernels.chain import Apply, Gather, Linear, Slot, Step, Unstack, keyed
from sigmatower.kernels.selections import select
from tests.kernels.chain_samples import (
    Builder,
    assert_near,
    gradients,
    network,
    random_arrays,
    random_chain,
    run_fused,
    sample_program,
)

RUNNERS = pytest.mark.parametrize("run", [run_fused, steps.whole])


def trainable(chain, rows):
    return [x.requires_grad_() for x in random_arrays(chain, rows)]


def with_gradients(outputs, arrays):
    seeds = [torch.arange(y.numel()).cos().view(y.shape) for y in outputs]
    return [*outputs, *gradients(outputs, arrays, seeds)]


@pytest.mark.parametrize("seed", range(20))
def test_random_chains_match_plain_torch_and_stay_inside_their_buffers(seed, guarded, set_threads):
    (chain, reference), pick = random_chain(seed), random.Random(seed)
    set_threads(pick.choice([1, 3]))
    rows = pick.choice([1, 3, 33, 64, 401])
    arrays = [guarded(x) for x in random_arrays(chain, rows, seed)]
    expected = reference(arrays, rows)
    seeds = [torch.randn_like(y) if pick.random() < 0.8 else None for y in expected]
    expected += gradients(expected, arrays, seeds)
    for run in (run_fused, steps.whole):
        outputs = [y.add_(0) for y in run(chain, arrays, rows)]
        assert_near([*outputs, *gradients(outputs, arrays, seeds)], expected, chain)


def two_layers_in_one(transposed, singular):
    b = Builder()
    x, left, right = b.input(2, 7, True), b.input(0, 3 * 10, False), b.input(0, 10 * 7, False)
    weight = b.linear(left, right, 10, 7, transposed)
    return b.finish([b.linear(x, weight, 7, 3)], singular)


@pytest.mark.parametrize("seed", range(20, 32))
def test_each_rows_own_gradients(seed, guarded):
    chain, reference = (
        random_chain(seed) if seed < 28 else two_layers_in_one(seed < 30, seed % 2 > 0)
    )
    rows = [5, 70][seed % 2]
    arrays = [guarded(x.requires_grad_()) for x in random_arrays(chain, rows, seed)]
    slots = [chain.slots[i] for i in chain.outputs]
    seeds = [torch.randn(slot.size or 1, rows, slot.width).double() for slot in slots]
    shared = [i for i in chain.inputs if not chain.slots[i].per_row]
    out = {
        i: guarded(torch.ones(arrays[i].numel(), rows + 3, dtype=arrays[i].dtype))[:, 3:]
        for i in shared
    }
    chains.row_gradients(chain, arrays, seeds, out)
    for row in (0, rows // 2, rows - 1):
        own = [
            x[..., row : row + 1, :] if slot.per_row else x
            for x, slot in zip(arrays, chain.slots, strict=False)
        ]
        outputs = reference(own, 1)
        given = [g[:, row].reshape(y.shape) for g, y in zip(seeds, outputs, strict=True)]
        expected = gradients(outputs, [arrays[i] for i in shared], given)
        assert_near([out[i][:, row] - 1 for i in shared], [g.flatten() for g in expected], chain)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("runs", "inputs", "outputs"), [(1, 37, 70), (3, 290, 131), (7, 9, 4)])
def test_wide_layers_and_layers_on_runs(runs, inputs, outputs, transposed, guarded):
    b = Builder("float32")
    x, weight = b.input(2, runs * inputs, True), b.input(0, inputs * outputs, False)
    chain, reference = b.finish([b.linear(x, weight, inputs, outputs, transposed)])
    arrays = [guarded(x) for x in trainable(chain, 77)]
    found = with_gradients(run_fused(chain, arrays, 77), arrays)
    assert_near(found, with_gradients(reference(arrays, 77), arrays), chain)


def test_a_padded_convolution_after_an_activation(guarded):
    b = Builder()
    x, weight = b.input(2, 5, True), b.input(0, 6, False)
    y = b.apply("bounded", (x, x), ((5,), (5,)), 2)
    patches = b.gather((y,), [i if 0 <= i < 5 else -1 for c in range(5) for i in (c - 1, c, c + 1)])
    chain, reference = b.finish([b.linear(patches, weight, 3, 2)])
    arrays = [guarded(x) for x in trainable(chain, 19)]
    found = with_gradients(run_fused(chain, arrays, 19), arrays)
    assert_near(found, with_gradients(reference(arrays, 19), arrays), chain)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "sizes", [(0, 16, 64, 32), (3, 10, 20, 50), (0, 7, 37, 74), (2, 12, 21, 6)]
)
def test_shared_matrices_are_multiplied_in_vectors(sizes, transposed, dtype, guarded):
    b, (size, runs, inputs, outputs) = Builder(dtype), sizes
    left, right = b.input(size, runs * inputs, False), b.input(0, inputs * outputs, False)
    x, scale = b.input(0, outputs, True), b.input(0, outputs, False)
    turned = b.gather((left,), torch.arange(runs * inputs).view(inputs, -1).T.ravel().tolist())
    products = [b.linear(one, right, inputs, outputs, transposed) for one in (left, turned)]
    scaled = b.apply("bounded", (right, scale), ((inputs, outputs), (1, outputs)), 0)
    chain, reference = b.finish([*products, b.linear(x, scaled, outputs, inputs)])
    arrays = [guarded(x) for x in trainable(chain, 9)]
    found = with_gradients(run_fused(chain, arrays, 9), arrays)
    assert_near(found, with_gradients(reference(arrays, 9), arrays), chain)


@pytest.mark.parametrize("sizes", [(16, 16), (19, 70), (130, 37)])
@pytest.mark.parametrize("size", [0, 3])
def test_one_weight_is_used_both_ways_and_on_scattered_features(sizes, size, guarded):
    b, (inputs, outputs) = Builder(), sizes
    x, weight = b.input(size, 2 * inputs, True), b.input(0, inputs * outputs, False)
    y = b.linear(x, weight, inputs, outputs)
    backwards = b.gather((y,), [*range(2 * outputs)][::-1])
    mixed = b.gather((y,), [i * i % (2 * outputs) for i in range(outputs)])
    results = [b.linear(one, weight, outputs, inputs, True) for one in (y, backwards, mixed)]
    chain, reference = b.finish([*results, b.linear(y, weight, outputs, inputs)])
    arrays = [guarded(x) for x in trainable(chain, 21)]
    found = with_gradients(run_fused(chain, arrays, 21), arrays)
    assert_near(found, with_gradients(reference(arrays, 21), arrays), chain)


def test_heavy_shared_steps_are_run_apart():
    chain, reference = network(60_000)
    arrays = trainable(chain, 9)
    outputs = chains.run(chain, arrays, 9)
    assert len(chains.recorded(outputs[1].grad_fn)[0].steps) == len(chain.steps) - 1
    outputs = [y.add_(0) for y in outputs]
    assert_near(
        with_gradients(outputs, arrays), with_gradients(reference(arrays, 9), arrays), chain
    )


@RUNNERS
@pytest.mark.parametrize("width", [3, 100])
def test_a_zero_gradient_adds_nothing_through_an_infinite_value(run, width):
    b = Builder()
    x, factor, weight = b.input(0, 1, True), b.input(0, width, False), b.input(0, width**2, False)
    y = b.linear(b.apply("root", (x, factor), ((1,), (width,)), 2), weight, width, width)
    chain, _ = b.finish([y], singular=True)
    _, factor, weight = trainable(chain, 3)
    x = torch.tensor([0.0, 1.0, 4.0], dtype=torch.float64)
    value, slope = run(chain, [x, factor, weight], 3)[0]
    expected = 3 * (weight.view(width, width) @ factor).sum()
    found = torch.autograd.grad(value.sum(), [factor, weight], retain_graph=True)
    assert_close(found, torch.autograd.grad(expected, [factor, weight]))
    assert not torch.autograd.grad(slope.sum(), weight)[0].isfinite().any()


@pytest.mark.parametrize("singular", [False, True])
def test_every_kind_of_differentiation(singular):
    chain, reference = network(3, singular)
    arrays = trainable(chain, 2)

    def run(*arrays):
        return tuple(chains.run(chain, arrays, 2))

    assert torch.autograd.gradcheck(run, arrays, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, arrays, check_fwd_over_rev=True)
    for outer in (torch.func.jacrev, torch.func.jacfwd):
        for inner in (torch.func.jacrev, torch.func.jacfwd):
            ours, theirs = (
                outer(inner(f, 2), 3)(*arrays)
                for f in (lambda *a: run(*a)[0], lambda *a: reference(a, 2)[0])
            )
            assert_close(ours, theirs)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: setattr(w, "data", w.data.float()),
        lambda w: setattr(w, "data", torch.zeros_like(w)),
        lambda w: setattr(w, "data", w.data[:0]),
        lambda w: w.untyped_storage().resize_(0),
        lambda w: w.detach().mul_(2),
    ],
)
def test_a_weight_changed_before_the_backward_pass_is_an_error(change):
    chain, _ = network()
    arrays = trainable(chain, 5)
    loss = chains.run(chain, arrays, 5)[0].sum()
    change(arrays[3])
    with pytest.raises(RuntimeError, match=r"replaced|freed|inplace"):
        loss.backward()


def test_a_loss_keeps_no_array_after_its_backward_pass():
    chain, _ = network()
    arrays = [2 * x for x in trainable(chain, 5)]
    loss = chains.run(chain, arrays, 5)[0].sum()
    storages = [weakref.ref(x.untyped_storage()) for x in arrays]
    del arrays
    loss.backward()
    assert not any(storage() is not None for storage in storages)


@RUNNERS
def test_no_rows(run):
    chain, _ = network()
    arrays = trainable(chain, 0)
    outputs = run(chain, arrays, 0)
    assert [y.shape for y in outputs] == [(0, 7), (2, 0, 3), (2, 12)]
    assert not any(g.any() for g in gradients(outputs[:2], arrays, outputs[:2]))


def test_no_features():
    b = Builder()
    x, weight = b.input(2, 0, True), b.input(0, 0, False)
    largest = b.apply("product", (x, weight), ((0,), (0,)), 0, (0,), "max")
    layer = b.step(Linear(0, 3), (x, weight), 2, 3, None)
    chain, _ = b.finish([largest, layer, b.gather((x,), [-1]), b.gather((layer,), [])])
    outputs = chains.run(chain, trainable(chain, 4), 4)
    expected = torch.full((4, 1), -math.inf), *(torch.zeros(2, 4, n) for n in (3, 1, 0))
    assert_close(outputs, expected, check_dtype=False)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        self.seen.append((function, result := function(*args, **kwargs or {})))
        return result


def test_another_device_gets_no_copy_from_the_host_and_no_float64():
    b = Builder("float32")
    number, x = b.input(0, 1, False, "float64"), b.input(2, 6, True)
    y = b.gather((b.apply("product", (number, x), ((1,), (6,)), 2),), [5, 0, 3, 3, -1, 1])
    chain, _ = b.finish([y])
    arrays = [torch.tensor(2.0, dtype=torch.float64), torch.empty(2, 5, 6, device="meta")]
    chains.run(chain, arrays, 5)
    hits = steps._kept_index.cache_info().hits
    with Operations() as operations:
        assert chains.run(chain, arrays, 5)[0].shape == (2, 5, 6)
    assert steps._kept_index.cache_info().hits == hits + 1
    for function, result in operations.seen:
        for y in result if isinstance(result, list) else [result]:
            assert y.is_cpu or (y.dtype != torch.float64 and "_to_copy" not in str(function))


def test_slices_and_permutations_need_no_index():
    grid = np.arange(60).reshape(3, 4, 5)
    for picked in (grid, grid[1:, :, 2], grid.transpose(2, 0, 1), grid[:, 1:3].T, grid[2, 1, ::2]):
        assert select(picked.ravel().tolist(), [60]).index is None


@pytest.mark.parametrize(
    ("op", "inputs", "width"),
    [
        (Gather((0, 4)), (0,), 2),
        (Gather((0, -2)), (0,), 2),
        (Gather((0, 1)), (0,), 3),
        (Gather((0, 1)), (2,), 2),
        (Gather((0, 1)), (-3,), 2),
        (Linear(4, 3), (0, 1), 3),
        (Linear(4, 2), (0, 1), 4),
        (Linear(-4, -2), (0, 1), 2),
        (Unstack(), (0,), 4),
        (Apply(sample_program("product", 2, 0, 2), ((4, 1), (1, 9))), (0, 1), 36),
        (Apply(sample_program("product", 2, 0, 2), ((4, 1), (1, 8)), (2,)), (0, 1), 32),
        (Apply(sample_program("product", 3, 0, 2), ((4, 1), (1, 8))), (0, 1), 32),
        (Apply(sample_program("product", 2, 0, 3), ((4, 1), (1, 8))), (0, 1), 32),
    ],
)
def test_a_step_that_would_leave_its_arrays_is_refused(op, inputs, width):
    slots = [Slot(2, 4, True, "float32"), Slot(0, 8, False, "float32")]
    with pytest.raises(ValueError, match="cannot make"):
        keyed([*slots, Slot(2, width, True, "float32")], [Step(op, inputs, 2)], [2], False)


class Module(torch.nn.Module):
    def __init__(self, chain):
        super().__init__()
        self.chain = chain

    def forward(self, x, slopes, first, second):
        return tuple(chains.run(self.chain, [x, slopes, first, second], x.shape[0]))


def operators_of(graph):
    names = (str(node.target) for node in graph.graph.nodes)
    return [name.split(".")[1] for name in names if name.startswith("sigmatower")]


def test_a_compiled_graph_keeps_both_passes_fused_for_any_rows(set_threads):
    (chain, reference), graphs = network(), []

    def keep(graph, inputs):
        graphs.append(operators_of(graph))
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=keep)
    compiled = torch.compile(Module(chain), backend=backend, fullgraph=True, dynamic=True)
    for rows in (5, 100):
        arrays = trainable(chain, rows)
        set_threads(1)
        outputs = compiled(*arrays)
        set_threads(3)
        assert_close(
            with_gradients(outputs, arrays), with_gradients(reference(arrays, rows), arrays)
        )
    assert graphs == [["chain_forward"], ["chain_backward"]]


def test_a_traced_graph_is_differentiable_in_what_it_was_not_traced_for():
    chain, reference = network()
    arrays = [x.detach() for x in random_arrays(chain, 5)]
    graph = make_fx(Module(chain))(*arrays)
    assert operators_of(graph) == ["chain_forward"]
    arrays = trainable(chain, 5)
    assert_close(
        with_gradients(graph(*arrays), arrays), with_gradients(reference(arrays, 5), arrays)
    )


def test_an_exported_graph_holds_one_operator_or_none(tmp_path):
    chain, reference = network()
    shapes = {0: torch.export.Dim("rows")}, None, None, None
    program = torch.export.export(
        Module(chain), tuple(random_arrays(chain, 5)), dynamic_shapes=shapes
    )
    torch.export.save(program, tmp_path / "chain.pt2")
    loaded, plain = (
        torch.export.load(tmp_path / "chain.pt2"),
        program.run_decompositions(decompositions()),
    )
    assert (operators_of(loaded), operators_of(plain)) == (["chain"], [])
    arrays = trainable(chain, 40)
    expected = reference(arrays, 40)
    assert_close(plain.module()(*arrays), expected)
    assert_close(with_gradients(loaded.module()(*arrays), arrays), with_gradients(expected, arrays))
    batch = torch.stack([arrays[0], arrays[0]])
    mapped = torch.vmap(lambda x: chains.operator(chain.key, [x, *arrays[1:]], 40, [])[0])(batch)
    assert_close(mapped[1], reference(arrays, 40)[0])


def test_the_operators_check_what_a_file_may_hold():
    chain, _ = network()
    arrays = random_arrays(chain, 5)
    for operator in (chains.operator, torch.ops.sigmatower.chain_forward):
        with pytest.raises(ValueError, match="it is no Chain"):
            operator(chain.steps[2].op.program.key, arrays, 5, [])
        with pytest.raises(ValueError, match="takes 4 arrays"):
            operator(chain.key, arrays[:3], 5, [])
        with pytest.raises(RuntimeError, match="expected 1000 torch"):
            operator(chain.key, arrays, 500, [])
