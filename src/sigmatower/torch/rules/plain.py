"""Operations whose result has no derivatives, and is a plain tensor or a Python value."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sigmatower.torch.jet.building import value_of
from sigmatower.torch.jet.registry import Section, spellings
from sigmatower.torch.jet.tensor import Jet

rule = Section(__name__)


def on_values(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: operation(
        *map(value_of, args), **{key: value_of(arg) for key, arg in kwargs.items()}
    )


for _name in (
    *("lt", "le", "gt", "ge", "eq", "ne", "less", "less_equal", "greater", "greater_equal"),
    *("not_equal", "isclose", "allclose", "equal", "signbit", "all", "any", "logical_not"),
    *("isnan", "isinf", "isfinite", "isposinf", "isneginf", "bucketize", "searchsorted"),
    *("logical_and", "logical_or", "logical_xor", "isreal"),
):
    rule(_name)(on_values(getattr(torch, _name)))
for _operation in (Tensor.__eq__, Tensor.__ne__):  # they take None too
    rule(_operation)(on_values(_operation))

rule("detach")(lambda input: input.detached())


@rule("requires_grad_", aliasing=True)
def requires_grad_(input: Jet, requires_grad: bool = True) -> Jet:
    if not requires_grad:
        raise RuntimeError("requires_grad_(False) cannot change a jet in place; use detach()")
    input.vary()
    return input


def _own(operation: Any) -> Callable[..., Any]:
    """A jet has a real tensor's sizes, strides, dtype and device."""

    def read(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return operation(*args, **kwargs) if callable(operation) else operation.__get__(*args)

    return read


for _operation in spellings(
    *(
        "size",
        "dim",
        "ndimension",
        "numel",
        "nelement",
        "stride",
        "storage_offset",
        "is_contiguous",
    ),
    *("is_floating_point", "is_complex", "is_signed", "element_size", "itemsize", "nbytes"),
    *(
        Tensor.device,
        Tensor.layout,
        "get_device",
        "is_cpu",
        "is_cuda",
        "is_mps",
        "is_xpu",
        "is_meta",
    ),
    *("is_nested", "is_sparse", "is_quantized", "is_mkldnn", "is_conj", "is_neg", "is_inference"),
    *("result_type", "is_same_size"),
):
    rule(_operation, aliasing=True)(_own(_operation))
