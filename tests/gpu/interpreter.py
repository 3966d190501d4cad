"""Send CPU tensors down the CUDA path, into Triton's interpreter.

The interpreter is made to round as the hardware does, and to refuse what a GPU would: an argument
of the wrong type, and an address outside the arguments.
"""

import functools

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from sigmatower.backends.torch import chains, cuda, launch, op
from sigmatower.kernels.cuda import machine
from sigmatower.program.programs import Program, Result, operands
from sigmatower.program.recipes import recipe
from sigmatower.program.values import node

builder = interpreter.interpreter_builder
#: The first and last address of each array of the kernel that is running.
extents = []


@recipe
def fused_multiply_add():
    return Program((0, 0, 0), (Result((node("fma", *operands((0, 0, 0))),)),))


def fma(*handles):
    """Triton 3.6 rounds twice."""
    (result,) = launch.on_cpu(fused_multiply_add().key, [torch.tensor(x.data) for x in handles])
    return interpreter.TensorHandle(result.numpy(), handles[2].dtype.scalar)


def convert(data, source, dtype, rounding):
    """To and from bfloat16, which the interpreter truncates."""
    if source == tl.bfloat16:
        return torch.tensor(data).view(torch.bfloat16).float().numpy()
    return torch.tensor(data).bfloat16().view(torch.uint16).numpy()


def within_extents(access, position_of_mask):
    def checked(*args):
        pointers, mask = args[0].data, args[position_of_mask].data
        inside = sum((low <= pointers) & (pointers <= high) for low, high in extents)
        assert ((inside > 0) | ~mask.astype(bool)).all(), "an address is out of bounds"
        return access(*args)

    return checked


class Kernel:
    last_block_only = False

    def __init__(self, source):
        self.types = list(source.signature.values())
        self.function = interpreter.InterpretedFunction(machine.define(source))

    def __getitem__(self, grid):
        return functools.partial(self.run, grid)

    def run(self, grid, *arguments):
        assert len(grid) == 3 and 0 < grid[0] < 2**31
        extents.clear()
        for x, kind in zip(arguments, self.types, strict=True):
            if kind.startswith("*"):
                assert mangle_type(x) == kind and x.is_contiguous()
                extents.append((x.data_ptr(), x.data_ptr() + x.nbytes - x.itemsize))
            else:
                assert type(x) is int and -(2**63) <= x < 2**63
        with np.errstate(all="ignore"), pytest.MonkeyPatch.context() as patch:
            if self.last_block_only:
                builder.set_grid_dim(*grid)
                last = functools.partial(builder.set_grid_idx, grid[0] - 1, 0, 0)
                patch.setattr(builder, "set_grid_dim", lambda *size: None)
                patch.setattr(builder, "set_grid_idx", lambda *index: last())
                grid = 1, 1, 1
            self.function[grid](*(x.detach() if torch.is_tensor(x) else x for x in arguments))


kernel = functools.cache(Kernel)


def install(patch):
    patch.setattr(op, "_cpu_plan", lambda *call: None)
    patch.setattr(op, "_launch", cuda.on_triton)
    patch.setattr(cuda, "_kernel", kernel)
    patch.setattr(chains, "is_plain", lambda arrays: False)
    patch.setattr(chains, "_has_kernels", lambda arrays: True)
    patch.setattr(builder, "create_fma", fma)
    patch.setattr(builder, "create_masked_load", within_extents(builder.create_masked_load, 1))
    patch.setattr(builder, "create_masked_store", within_extents(builder.create_masked_store, 2))
    patch.setattr(interpreter, "_convert_float", convert)
    # tl.sum is interpretable only under TRITON_INTERPRET=1, and then nothing can be compiled.
    patch.setattr(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))
