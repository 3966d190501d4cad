"""Run a chain on tensors: fused on the CPU, or step by step anywhere.

In a traced graph a chain is the one operator `sigmatower::chain`, which makes that choice when it
is run or compiled. An exported graph therefore suits any device, with gradients or without.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active

from sigmatower.backends.torch import cuda, ending, fused, steps, traced
from sigmatower.backends.torch.fused import recorded, row_gradients
from sigmatower.backends.torch.memory import recalled
from sigmatower.backends.torch.op import is_plain
from sigmatower.kernels.chain import Chain, split
from sigmatower.kernels.cpu.fusion import profile
from sigmatower.program.recipes import build

__all__ = ["as_steps", "obstacle", "operator", "recorded", "row_gradients", "run"]

_library = torch.library.Library("sigmatower", "FRAGMENT")
_library.define(
    "chain(str chain, Tensor[] arrays, SymInt rows, Tensor[] indices) -> Tensor[]",
    tags=torch.Tag.pt2_compliant_tag,
)
operator = torch.ops.sigmatower.chain.default

# A graph whose number of rows varies is planned for this many.
_USUAL_ROWS = 4096


def obstacle(chain: Chain, arrays: Sequence[Tensor], rows: int) -> str:
    """Why this call would not be fused, or "" if it would."""
    if is_plain(arrays):
        return profile(chain).obstacle(rows)
    transformed = _are_functorch_transforms_active() or steps.in_forward_mode()
    if transformed or not (steps.is_traced() and all(x.is_cpu for x in arrays)):
        return profile(chain).reason or "only plain CPU tensors are fused, outside torch.func"
    return profile(chain).obstacle(rows if isinstance(rows, int) else _USUAL_ROWS)


def run(chain: Chain, arrays: Sequence[Tensor], rows: int) -> Sequence[Tensor]:
    """The outputs, each a fresh tensor in `shape_of` its slot."""
    if is_plain(()):
        mode = torch.get_num_threads(), torch.is_grad_enabled()
        if ready := recalled(_prepared, arrays, chain, rows, mode):
            return ready(arrays)
    if not is_plain(arrays):
        if not steps.is_traced():
            return (ending.run if _has_kernels(arrays) else steps.whole)(chain, arrays, rows)
        # An exported graph cannot gain constants when it is decomposed, so it gets them now.
        exported = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        indices = steps.indices(chain, arrays) if exported else []
        return operator(chain.key, arrays, rows, indices)  # type: ignore[no-any-return]
    if not profile(chain).obstacle(rows):
        return _fused(fused.run, chain, arrays, rows)
    return (steps.whole if _wanted(arrays) else steps.batched)(chain, arrays, rows)


def _prepared(arrays: Sequence[Tensor], chain: Chain, rows: int, mode: object) -> fused.Pass | None:
    """The usual call, which is one fused pass."""
    if not is_plain(arrays) or profile(chain).obstacle(rows) or profile(chain).heavy_shared:
        return None
    return fused.prepared(chain, arrays, rows, _wanted(arrays))


def _has_kernels(arrays: Sequence[Tensor]) -> bool:
    return any(map(cuda.has_kernels, arrays))


def _wanted(arrays: Sequence[Tensor]) -> tuple[int, ...]:
    enabled = torch.is_grad_enabled()
    return tuple([i for i, x in enumerate(arrays) if x.requires_grad]) if enabled else ()


def _fused(
    launch: Callable[..., Sequence[Tensor]], chain: Chain, arrays: Sequence[Tensor], rows: int
) -> Sequence[Tensor]:
    if not profile(chain).heavy_shared:
        return launch(chain, arrays, rows, _wanted(arrays))
    first, second, positions = split(chain)
    shared = steps.whole(first, arrays, rows)
    outputs = [*shared, *_fused(launch, second, [*arrays, *shared], rows)]
    # Copies, since what is saved for the backward pass must not be handed out.
    return [outputs[i].clone() if i < len(shared) else outputs[i] for i in positions]


def as_steps(
    key: str, arrays: Sequence[Tensor], rows: int, indices: Sequence[Tensor]
) -> list[Tensor]:
    """The decomposition of `sigmatower::chain` for exported graphs."""
    return steps.whole(build(key, Chain), arrays, rows, indices)


def _operator(
    key: str, arrays: Sequence[Tensor], rows: int, indices: Sequence[Tensor]
) -> list[Tensor]:
    chain = build(key, Chain)
    if len(arrays) != len(chain.inputs) or rows < 0:
        raise ValueError(f"this chain takes {len(chain.inputs)} arrays, and no negative rows")
    if is_plain(arrays):
        return list(run(chain, arrays, rows))
    exported = torch.compiler.is_exporting() or torch.onnx.is_in_onnx_export()
    if _has_kernels(arrays) and not exported:
        return ending.run(chain, arrays, rows)
    if exported or obstacle(chain, arrays, rows):
        return steps.whole(chain, arrays, rows, indices)
    return list(_fused(traced.run, chain, arrays, rows))


_library.impl("chain", _operator, "CompositeImplicitAutograd")
_library.impl("chain", as_steps, "FuncTorchBatchedDecomposition")
