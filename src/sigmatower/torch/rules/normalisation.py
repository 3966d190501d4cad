"""Normalisation, softmax and dropout, in arithmetic and sums, so that they fuse with a chain."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from sigmatower.jets import reductions
from sigmatower.torch.jet.building import along, apart
from sigmatower.torch.jet.registry import Section, spellings
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.rules.linear import floating

rule = Section(__name__)


def _standardised(name: str, x: Any, rank: int, eps: float, centre: bool = True) -> Any:
    """Over the last `rank` axes."""
    number = x.call.operand(eps, x.dtype)
    return along(name, reductions.standardised, x, range(-rank, 0), True, number, centre)


def _scaled(x: Any, weight: Any, bias: Any, trailing: int = 0) -> Any:
    """x·weight + bias, for parameters that stand `trailing` axes before the end."""
    index = ..., *[None] * trailing
    if weight is not None:
        x = x * (weight[index] if trailing else weight)
    return x if bias is None else x + (bias[index] if trailing else bias)


def _rank(name: str, x: Any, shape: Sequence[int]) -> int:
    if not shape or x.shape[-len(shape) :] != tuple(shape):
        raise RuntimeError(f"{name} over {list(shape)} got an input of shape {list(x.shape)}")
    return len(shape)


@rule("layer_norm")
def layer_norm(
    input: Any,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    if type(input) is not Jet:
        return _scaled(functional.layer_norm(input, normalized_shape, eps=eps), weight, bias)
    rank = _rank("layer_norm", input, normalized_shape)
    return _scaled(_standardised("layer_norm", input, rank, eps), weight, bias)


@rule("rms_norm")
def rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Any:
    if type(input) is not Jet:
        return functional.rms_norm(input, list(normalized_shape), eps=eps) * weight
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    rank = _rank("rms_norm", input, normalized_shape)
    return _scaled(_standardised("rms_norm", input, rank, eps, centre=False), weight, None)


@rule("group_norm")
def group_norm(
    input: Any,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    apart("group_norm", input, range(1 - input.ndim, 0))
    groups = input.unflatten(1, (num_groups, -1)).flatten(2)
    result = _standardised("group_norm", groups, 1, eps).reshape(input.shape)
    return _scaled(result, weight, bias, input.ndim - 2)


@rule(functional.batch_norm)
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        raise ValueError(
            "batch_norm takes its statistics over the batch, which mixes points; call eval() on a "
            "BatchNorm that tracks running statistics, or use LayerNorm"
        )
    scale = _scaled((running_var + eps).rsqrt(), weight, None)
    return _scaled(_scaled(input, None, -running_mean, input.ndim - 2), scale, bias, input.ndim - 2)


@rule(functional.instance_norm)
def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None:
        raise NotImplementedError(
            "instance_norm would update its running statistics; call eval() on it, or build it "
            "with track_running_stats=False"
        )
    result = _standardised("instance_norm", input, input.ndim - 2, eps)
    return _scaled(result, weight, bias, input.ndim - 2)


def _soft(name: str, function: Any, x: Any, dim: int | None, dtype: Any) -> Any:
    """Along torch's own choice of axis if none is given."""
    dim = int(x.ndim not in (0, 1, 3)) if dim is None else dim
    return along(name, function, floating(name, x, dtype), dim)


@rule("softmax")
def softmax(
    input: Any,
    dim: int | None = None,
    dtype: Any = None,
    _stacklevel: int = 3,
    *,
    name: str = "softmax",
) -> Any:
    return _soft(name, reductions.softmax, input, dim, dtype)


@rule("log_softmax")
def log_softmax(input: Any, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3) -> Any:
    return _soft("log_softmax", reductions.log_softmax, input, dim, dtype)


rule(torch._softmax)(lambda input, dim, half_to_float: softmax(input, dim))
rule(torch._log_softmax)(lambda input, dim, half_to_float: log_softmax(input, dim))
rule("softmin")(lambda input, **kwargs: softmax(-input, name="softmin", **kwargs))


def _dropping(operation: Any) -> Any:
    """torch draws the mask, as it would for a tensor. All the channels share it."""

    def apply(input: Any, p: float = 0.5, train: bool = False, *, training: bool = False) -> Any:
        if not (p and (train or training)):
            return input
        ones = torch.ones(input.shape, dtype=input.dtype, device=input.device)
        if "alpha" not in operation.__name__:
            return input * operation(ones, p, True)
        # It is affine, so a second draw of the same mask tells its two parts.
        devices = [] if ones.is_cpu else [ones.device]
        with torch.random.fork_rng(devices, device_type=ones.device.type if devices else "cuda"):
            shift = operation(0 * ones, p, True)
        return input * (operation(ones, p, True) - shift) + shift

    return apply


for _operation in spellings(
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_dropout", "feature_alpha_dropout"),
):
    rule(_operation)(_dropping(_operation))
