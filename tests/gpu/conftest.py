"""The kernels run on the GPU if there is one, and otherwise in Triton's interpreter."""

import contextlib
import warnings

import pytest
import torch

from sigmatower.backends.torch import cuda


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def kernels(device):
    """`with kernels() as sources:` runs tensors on `device` on the kernels, and lists those."""
    pytest.importorskip("triton")
    from tests.gpu import interpreter

    @contextlib.contextmanager
    def running():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cuda, "enabled", True)
            if device == "cpu":
                interpreter.install(patch)
            sources, find = [], cuda._verdicts
            patch.setattr(cuda, "_verdicts", lambda source: sources.append(source) or find(source))
            with warnings.catch_warnings():  # the portable path must not stand in unnoticed
                warnings.filterwarnings("error", "a Triton kernel")
                yield sources
        assert sources, "no kernel ran"

    return running
