"""Attention among the tokens of each point.

torch's modules leave their fast paths by themselves when they see a jet, and arrive here.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sigmatower.torch.jet.building import apart, value_of
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.rules.bilinear import matmul
from sigmatower.torch.rules.normalisation import softmax

rule = Section(__name__)

_NAME = "attention"


def _additive(hidden: Any, dtype: torch.dtype) -> Any:
    """A mask as what it adds to the scores."""
    if hidden.dtype != torch.bool:
        return hidden
    return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -math.inf)


def _weights(query: Any, key: Any, mask: Any, scale: float | None, safe: bool) -> Any:
    """With `safe`, a row that the mask hides altogether is 0 and not NaN."""
    apart(_NAME, key, (-2, -1))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = matmul(query, key.transpose(-2, -1), _NAME) * scale
    empty = None
    if mask is not None:
        if safe:
            empty = value_of(mask).isneginf().all(-1, True)
            mask = mask.masked_fill(empty, 0)
        scores = scores + mask
    weights = softmax(scores, -1, name=_NAME) if isinstance(scores, Jet) else scores.softmax(-1)
    return weights if empty is None else weights * ~empty


@rule(functional.scaled_dot_product_attention)
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if is_causal:
        if attn_mask is not None:
            raise RuntimeError("attention takes attn_mask or is_causal=True, and not both")
        shape = query.shape[-2], key.shape[-2]
        attn_mask = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = _additive(~attn_mask, query.dtype)
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    weights = _weights(query, key, attn_mask, scale, not is_causal)
    return matmul(functional.dropout(weights, dropout_p), value, _NAME)


@rule(functional.multi_head_attention_forward)
def multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Any, Any]:
    """What nn.MultiheadAttention calls, on (tokens, batch, features) or (tokens, features)."""
    if static_k is not None or static_v is not None:
        raise NotImplementedError("attention has no rule for static_k and static_v")
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is a hint about attn_mask, which must be given too")
    matrices: Any = q_proj_weight, k_proj_weight, v_proj_weight
    if in_proj_weight is not None and not use_separate_proj_weight:
        matrices = in_proj_weight.chunk(3)
    biases = [None] * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
    inputs = {id(x): x.movedim(0, -2) for x in (query, key, value)}
    q, k, v = (
        functional.linear(inputs[id(x)], matrix, bias)
        for x, matrix, bias in zip((query, key, value), matrices, biases, strict=True)
    )
    # Tokens that are added at the end, and that no mask hides.
    added = [(bias_k, bias_v)] * (bias_k is not None)
    added += [(out_proj_weight.new_zeros(embed_dim_to_check),) * 2] * add_zero_attn
    for pair in added:
        k, v = (
            torch.cat([x, token.flatten().expand(*x.shape[:-2], 1, -1)], -2)  # type: ignore[union-attr]
            for x, token in zip((k, v), pair, strict=True)
        )
    mask = None
    if attn_mask is not None:
        mask = _additive(attn_mask, q.dtype)
        mask = mask.unflatten(0, (-1, num_heads)) if mask.ndim == q.ndim == 3 else mask
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, q.dtype)[..., None, None, :]
        mask = padding if mask is None else mask + padding
    if added and mask is not None:
        mask = functional.pad(mask, (0, len(added)))

    q, k, v = (x.unflatten(-1, (num_heads, -1)).transpose(-3, -2) for x in (q, k, v))
    weights = functional.dropout(_weights(q, k, mask, None, not need_weights), dropout_p, training)
    heads = matmul(weights, v, _NAME).transpose(-3, -2).flatten(-2)
    result = functional.linear(heads, out_proj_weight, out_proj_bias).movedim(-2, 0)
    result = result.clone(memory_format=torch.contiguous_format)
    if not need_weights:
        return result, None
    return result, weights.mean(-3) if average_attn_weights else weights


# nn.TransformerEncoder asks this before its fast path, which a jet cannot take.
rule(torch._nested_tensor_from_mask_left_aligned)(lambda t, mask: False)
