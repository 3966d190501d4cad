"""The recording stops where it gains nothing, starts again where it does, and leaves no trace."""

import threading

import pytest
import torch
from torch.nn.modules import module
from torch.optim import optimizer as optimizers
from torch.overrides import BaseTorchFunctionMode, _get_current_function_mode_stack

from sigmatower.torch import accelerate
from tests.torch.accelerator.twice import d, mlp, outcomes, points, trained, twice


def in_new_thread(function):
    """What a thread has learned from earlier blocks is its own."""
    found = []
    thread = threading.Thread(target=lambda: found.append(function()))
    thread.start()
    thread.join()
    return found[0]


def is_recording():
    return bool(_get_current_function_mode_stack())


def step(net, x, derivatives=True):
    u = net(x)
    (d(d(u, x)[:, 0], x) if derivatives else u).square().mean().backward()


def state_of_torch():
    owners = torch.Tensor, torch.autograd.function._SingleLevelFunction, torch.jit.ScriptFunction
    hooks = module._global_forward_pre_hooks, optimizers._global_optimizer_pre_hooks
    return (
        [dict(vars(owner)) for owner in owners],
        [len(table) for table in (*hooks, optimizers._global_optimizer_post_hooks)],
        torch.autograd._engine_run_backward,
        _get_current_function_mode_stack(),
    )


@pytest.mark.parametrize("steps", [0, 3, 5])
def test_leaving_by_an_error_leaves_torch_as_it_was(steps):
    net = mlp()
    step(net, points())
    before = state_of_torch()
    with pytest.raises(ZeroDivisionError), accelerate(), accelerate():
        for _ in range(steps):
            step(net, points())
        torch.optim.SGD(net.parameters()).step(lambda: 1 / 0)
    assert state_of_torch() == before


def test_it_stops_for_ordinary_training_and_starts_again_for_derivatives():
    def run():
        net = mlp(width=32)
        with accelerate() as report:
            for _ in range(5):
                step(net, points(8000, 2).detach(), derivatives=False)
            assert not is_recording()
            for _ in range(6):
                step(net, points(8000, 2))
            assert is_recording()
        return report

    assert sum(entry.calls for entry in in_new_thread(run).entries if entry.on_jets) == 10


def test_it_stops_in_a_program_with_no_module_or_optimiser():
    def run():
        with accelerate():
            for _ in range(3):
                (points() @ points(2, 1)).sum().backward()
            return is_recording()

    assert not in_new_thread(run)


def test_a_fallback_is_tried_again_ever_more_rarely():
    def run():
        net, recorded = torch.nn.Sequential(mlp(), torch.nn.Softmax(0)), 0
        with accelerate():
            for _ in range(200):
                step(net, points(300, 2))
                recorded += is_recording()
        return recorded

    assert 2 <= in_new_thread(run) <= 8


def test_a_sampler_that_never_calls_backward_is_left_alone_too():
    def run():
        net, recorded = mlp(), 0
        with accelerate():
            for _ in range(250):
                u = net(x := points(300, 2))
                recorded += type(u) is not torch.Tensor
                d(u, x, create_graph=False).tolist()
        return recorded

    assert in_new_thread(run) <= 40


@pytest.mark.parametrize("retain", [False, True])
def test_steps_that_end_in_grad_stop_it_and_rows_of_a_jacobian_do_not(retain):
    def run():
        net = mlp()
        with accelerate():
            for _ in range(50):
                torch.autograd.grad(net(points().detach()).sum(), net[0].bias, retain_graph=retain)
            return is_recording()

    assert in_new_thread(run) == retain


def test_a_block_at_each_step_stops_too():
    @accelerate()
    def decorated(net):
        step(net, points())
        return is_recording()

    recorded = in_new_thread(lambda: [decorated(mlp()) for _ in range(20)])
    assert recorded[0] and not any(recorded[3:])


def test_another_loop_of_blocks_gets_a_new_chance():
    def run():
        for net in torch.nn.Sequential(mlp(), torch.nn.Softmax(0)), mlp(width=32):
            for _ in range(6):
                with accelerate() as report:
                    step(net, points(8000, 2))
        return report

    assert outcomes(in_new_thread(run), on_jets=True)


def test_a_batch_with_no_derivative_is_left_alone_until_it_has_one():
    def run():
        net, pending = mlp(width=32), []
        with accelerate():
            for count in range(7):
                u = net(edge := points(4000, 2))
                pending.append(type(u) is not torch.Tensor)
                x = points(8000 * 2, 2)
                last = u if count < 4 else d(d(u, edge)[:, 0], edge)
                (d(d(net(x), x)[:, 0], x).square().mean() + last.mean()).backward()
        return pending

    assert in_new_thread(run) == [True, True, False, False, False, True, True]


def test_results_that_are_used_after_the_block_share_a_pass():
    def run():
        net, x = mlp(width=32), points(8000, 2)
        for _ in range(15):
            with accelerate() as report:
                g = d(net(x), x)
                residuals = [d(g[:, i], x)[:, i] for i in range(2)]
            sum(residual.square().mean() for residual in residuals).backward()
            assert [(e.on_jets, e.detail[:10]) for e in report.entries] == [(True, "5 channels")]
        return True

    assert in_new_thread(run)


def test_an_update_is_not_recorded_but_its_closure_is():
    class Spy(torch.optim.SGD):
        def step(self, closure):
            return is_recording(), closure()

    with accelerate(always=True):
        assert Spy(mlp().parameters()).step(closure=is_recording) == (False, True)
        assert is_recording()


def test_an_optimiser_may_do_anything_with_its_closure():
    class Lender(torch.optim.SGD):
        def step(self, closure, use):
            return use(closure)

    net = mlp()
    lend = Lender(net.parameters()).step
    with accelerate(always=True):
        assert lend(lambda a, b: (a, b, is_recording()), lambda f: f(1, b=2)) == (1, 2, True)
        assert lend(net, lambda f: f is net and is_recording())
        kept = lend(is_recording, lambda f: f)
        assert kept()
        assert is_recording()
    assert not kept()


@pytest.mark.parametrize(
    ("shape", "order", "reason"),
    [((50, 2), 2, "fewer than 256 numbers"), ((300, 2), 1, "faster"), ((8000, 2), 2, None)],
)
def test_jets_run_only_where_they_pay(shape, order, reason):
    def program():
        net, x = mlp(shape[1], width=32), points(*shape)
        g = d(net(x), x)
        return trained((g if order == 1 else d(g[:, 0], x)[:, 0]).square().mean(), net, x)

    report = in_new_thread(lambda: twice(program, always=False))
    (outcome,) = outcomes(report, on_jets=reason is None)
    assert (reason or "3 channels") in outcome


def test_with_other_modes():
    def program():
        net, x = mlp(), points()
        with torch.device("cpu"), BaseTorchFunctionMode():
            step(net, x)
            torch.optim.SGD(net.parameters(), 0.1).step()
            step(net, x)
        return x.grad

    with BaseTorchFunctionMode(), torch.device("cpu"):
        assert not outcomes(twice(program), on_jets=False)


def test_a_compiled_function_inside_the_block():
    def program():
        net, x = mlp(), points()
        loss = torch.compile(lambda r: r.square().mean(), backend="aot_eager")
        plain = torch.compile(net, backend="aot_eager", fullgraph=True)
        return trained(loss(d(net(x), x)) + plain(x).sum(), net, x)

    twice(program)


def test_the_compiler_is_not_shown_a_pass():
    def backend(graph, _):
        calls.extend(node.target for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    net, x, calls = mlp(), points(), []
    with accelerate(always=True):
        torch.compile(torch.nn.Tanh(), backend=backend)(d(net(x), x))
    assert set(calls) <= {torch.tanh}


@pytest.mark.parametrize("find_unused", [False, True])
def test_distributed_data_parallel(tmp_path, find_unused):
    def program():
        net = torch.nn.parallel.DistributedDataParallel(mlp(), find_unused_parameters=find_unused)
        for _ in range(3):
            x = points()
            u = net(x)
            found = trained((u + d(d(u, x)[:, 0], x)).square().mean(), net, x)
        return found

    torch.distributed.init_process_group(
        "gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0
    )
    try:
        assert bool(outcomes(twice(program), on_jets=False)) == find_unused
    finally:
        torch.distributed.destroy_process_group()
