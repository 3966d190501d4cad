"""Inputs that can take the interpreter down, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

from sigmatower.kernels.cpu.machine import HOST

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs signals or fork")


def survives(code, **environment):
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", textwrap.dedent(code)],
        env=os.environ | {"OMP_NUM_THREADS": "4"} | environment,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr


def test_zeros_that_have_no_memory():
    survives("""
        import torch, sigmatower as st
        x = torch.linspace(-2, 2, 40, dtype=torch.float64, requires_grad=True)
        def penalty(f):
            (g,) = torch.autograd.grad(f(x).abs().sum(), x, create_graph=True)
            return torch.autograd.grad(g.sum(), x)
        torch.testing.assert_close(penalty(st.gelu), penalty(torch.nn.functional.gelu))
        zeros = torch._efficientzerotensor((5, 4))
        for view in (zeros, zeros[2:], zeros.T):
            assert (st.sigmoid(view) == 0.5).all()
    """)


def test_storage_that_was_freed_or_shrunk():
    survives("""
        import pytest, torch, sigmatower as st
        for size in (0, 16):
            for view in (lambda z: z, lambda z: z[500:], lambda z: z.T, lambda z: z[::2, ::3]):
                z = view(torch.ones(1000, 1000)).requires_grad_()
                y = st.gelu(z)
                z.untyped_storage().resize_(size)
                for call in (lambda: st.gelu(z), y.sum().backward):
                    with pytest.raises(RuntimeError, match="(?i)storage"):
                        call()
    """)


def test_first_calls_from_several_threads():
    survives("""
        import sys, numpy as np, sigmatower as st
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        z = np.linspace(-5, 5, 2_000_000)
        for y in ThreadPoolExecutor(4).map(st.gelu, [z] * 12):
            assert (y == st.gelu(z)).all()
    """)


@posix_only
def test_interrupts_during_large_calls():
    survives("""
        import random, signal, time, numpy as np, sigmatower as st
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        slow = lambda: st.get_activation("gelu").fastpath(np.ones(5_000_000), 12)
        expected, began = slow(), time.perf_counter()
        slow()
        duration = time.perf_counter() - began
        random.seed(0)
        for _ in range(40):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, duration))
                while True:
                    slow()
            except KeyboardInterrupt:
                pass
        assert (slow() == expected).all()
    """)


def test_an_interrupt_before_the_caller_joins_in_leaves_the_arrays_alone():
    survives("""
        import time, types, pytest, numpy as np, sigmatower as st
        from sigmatower.kernels.cpu import threads
        def interrupt(*_):
            raise KeyboardInterrupt
        threads._leader = lambda: types.SimpleNamespace(call=interrupt)
        for _ in range(5):
            with pytest.raises(KeyboardInterrupt):
                st.gelu(np.ones(5_000_000))
        while not threads._jobs.empty():
            time.sleep(0.01)
    """)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_threads_of_torch_are_kept():
    survives("""
        import os, torch, sigmatower as st
        torch.set_num_threads(8)
        z, large, seen = torch.randn(256, 128), torch.randn(1_000_000), []
        for _ in range(10):
            st.tanh_act(z)
            large.sin()
            seen.append(set(os.listdir("/proc/self/task")))
        assert seen[-1] == seen[0]
    """)


@pytest.mark.parametrize("setting", ["0", "-2", "many"])
def test_a_bad_number_of_threads_is_named(setting):
    code = """
        import pytest, numpy as np, sigmatower as st
        with pytest.raises(ValueError, match="OMP_NUM_THREADS must be"):
            st.gelu(np.ones(1_000_000))
    """
    survives(code, OMP_NUM_THREADS=setting)


def test_a_bad_target_is_named():
    code = """
        import pytest
        with pytest.raises(ValueError, match="SIGMATOWER_TARGET is 'z80', but .* runs only"):
            import sigmatower
    """
    survives(code, SIGMATOWER_TARGET="z80")


@pytest.mark.skipif(not HOST.architecture.startswith("x86"), reason="an x86 target")
def test_float16_on_a_processor_that_cannot_convert_it():
    code = """
        import numpy as np, sigmatower as st
        np.seterr(all="ignore")
        z = np.arange(2**16, dtype=np.uint16).view(np.float16)
        for factor in (1.0, 0.5, 1.5, 1 / 3, 1e-3, 1.0005):
            f = st.ActivationSpec.from_expression("f", lambda z: factor * z)
            got, expected = f(z), (np.float32(factor) * z.astype("f4")).astype("f2")
            assert ((got.view("u2") == expected.view("u2")) | np.isnan(z) & np.isnan(got)).all()
    """
    survives(code, SIGMATOWER_TARGET="SSE4")


@pytest.mark.skipif(not HOST.architecture.startswith("x86"), reason="an x86 target")
def test_a_processor_with_no_fused_multiply_add_keeps_its_digits():
    code = """
        import numpy as np, sigmatower as st
        z = np.linspace(-9000, 9000, 1001, dtype="f4")
        for name, points in ("sin", z), ("cos", z), ("tanh", z / 2000):
            expected = getattr(np, name)(points.astype("f8"))
            np.testing.assert_allclose(st.get_activation(name)(points), expected, rtol=1e-6)
    """
    survives(code, SIGMATOWER_TARGET="sse4")


def test_the_largest_kernels_run_on_a_small_stack():
    survives("""
        import platform, threading, torch, sigmatower as st
        from concurrent.futures import ThreadPoolExecutor
        from sigmatower.torch import derivatives
        def step():
            # u = f(w·x), so Δ⁸u is |w|¹⁶ times f's order 16.
            net = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False), torch.nn.Tanh()).double()
            x, w = torch.rand(9, 2).double(), net[0].weight
            dx, dy = st.partials(2)
            (ours,) = derivatives(lambda x: net(x).exp(), x, [(dx**2 + dy**2) ** 8])
            exp = st.get_activation("exp")
            f = st.ActivationSpec.from_expression("f", lambda z: exp(st.tanh_act(z)))
            theirs = f.fastpath(net[0](x), 16) * w.square().sum() ** 8
            return [(y, *torch.autograd.grad(y.sum(), w)) for y in (ours, theirs)]
        torch.manual_seed(0)
        # On Arm, LLVM itself takes 507 KiB to compile even an empty module.
        threading.stack_size((1024 if platform.machine() in ("aarch64", "arm64") else 512) * 1024)
        torch.testing.assert_close(*ThreadPoolExecutor(1).submit(step).result())
    """)


@posix_only
def test_a_fork_while_another_thread_compiles():
    survives("""
        import itertools, os, signal, threading, time, sigmatower as st
        def compile_one(number):
            return st.ActivationSpec.from_expression("f", lambda z: st.gelu(z) + number)(0.0)
        threading.Thread(target=all, args=[map(compile_one, itertools.count(1))]).start()
        for _ in range(10):
            time.sleep(0.013)
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(compile_one(-2) != -2)
            if os.waitpid(child, 0)[1]:
                os._exit(1)
        os._exit(0)
    """)


@posix_only
def test_interrupts_while_compiling():
    survives("""
        import gc, itertools, random, signal, sigmatower as st
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def compile_one(number):
            return st.ActivationSpec.from_expression("f", lambda z: st.gelu(z) + number)(0.0)
        random.seed(0)
        numbers = itertools.count(compile_one(1) + 1)
        for _ in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 0.03))
                for _ in range(3):  # one that arrives inside a finaliser is dropped
                    compile_one(next(numbers))
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                pass
        gc.collect()
        assert compile_one(-2) == -2
    """)


def test_an_interrupt_that_leaves_a_module_to_the_collector():
    survives("""
        import contextlib, gc, llvmlite.binding as llvm, sigmatower as st
        from unittest import mock
        parse = llvm.parse_assembly
        def interrupted(text, context=None):
            module = parse(text, context)
            if text:
                module.cycle = module  # as a traceback makes one
                raise KeyboardInterrupt
            return module
        with mock.patch.object(llvm, "parse_assembly", interrupted):
            with contextlib.suppress(KeyboardInterrupt):
                st.sigmoid(0.0)
                raise SystemExit("nothing was compiled")
        gc.collect()
        assert st.sigmoid(0.0) == 0.5
    """)


def test_a_jet_assigned_to_the_data_of_a_tensor():
    survives("""
        import pytest, torch
        from sigmatower.torch import laplacian
        kept = torch.zeros(4, 2)
        def net(x):
            kept.data = x
            return kept + x
        with pytest.raises(RuntimeError, match="plain tensor"):
            laplacian(net, torch.ones(4, 2))
        assert not kept.any()
        with torch._subclasses.FakeTensorMode():
            torch.zeros(2).data = torch.ones(2)
    """)
