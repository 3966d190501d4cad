"""Inputs that can take the interpreter down, each in a process of its own."""

import os
import subprocess
import sys
import textwrap

import pytest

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
