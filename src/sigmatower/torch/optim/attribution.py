"""Find which element of a residual each row of each site belongs to.

Suppose that, among a group of elements, each row reaches only one. A backward pass from the whole
group then gives every row the cotangent of its own element, times that element's seed. Scaling the
seeds by powers of two scales the cotangents exactly, so a second pass reads a digit of the
element's index off each row's exponent. This holds for any slice, mask, gather or sum on the way.
A row that reaches several elements is not scaled by a power of two, and its group is split.
"""

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from sigmatower.torch.optim.residuals import backward, norm
from sigmatower.torch.optim.sites import Site

# Each split makes four groups, so three of them part eight outputs that are laid end to end or
# interleaved. A row that still reaches several elements is taken to be mixed with all.
_SPLITS = 3
_MOST_COLUMNS = 64

Indices: TypeAlias = range | Tensor


class Share(NamedTuple):
    """Row `rows[i]` of a site has the cotangent `scale[i]`·`cotangents` in `elements[i]`."""

    site: Site
    cotangents: Sequence[Tensor]
    rows: Indices
    elements: Indices
    scale: Tensor


def random_seed(residual: Tensor) -> Tensor:
    """Flat, from 1 to 2, and the same at every call. The user's generator is left alone."""
    numbers = torch.rand(residual.numel(), generator=torch.Generator().manual_seed(0), device="cpu")
    return 1 + numbers.to(residual)


def guess(residual: Tensor, sites: Sequence[Site]) -> list[Share] | None:
    """The shares if every site's rows are the elements in order, which only a check can show."""
    every = range(residual.numel())
    if not sites or any(site.rows != len(every) for site in sites):
        return None
    ones = residual.new_ones(len(every))
    found = zip(sites, _cotangents(residual, sites, ones), strict=True)
    return [Share(site, cotangents, every, every, ones) for site, cotangents in found]


def confirm(residual: Tensor, guessed: Sequence[Share], seed: Tensor, tolerance: float) -> bool:
    """Whether the seed of each element scales the row that was guessed for it."""
    sites = [share.site for share in guessed]
    for share, scaled in zip(guessed, _cotangents(residual, sites, seed), strict=True):
        expected = _sizes(share.site, share.cotangents) * seed
        if not norm(_sizes(share.site, scaled) - expected) <= tolerance * norm(expected):
            return False
    return True


def attribute(residual: Tensor, sites: Sequence[Site]) -> list[Share] | None:
    """The shares that make up the residual's Jacobian, or None if it mixes the rows."""
    seed = random_seed(residual)
    everything = torch.arange(len(seed), device=seed.device)
    return _split(residual, sites, everything, seed, _SPLITS) if sites else []


def _split(
    residual: Tensor, sites: Sequence[Site], group: Tensor, seed: Tensor, splits: int
) -> list[Share] | None:
    if (shares := _read(residual, sites, group, seed)) is not None or not splits:
        return shares
    columns = residual.shape[-1] if residual.ndim > 1 else 1
    if len(group) == len(seed) and 1 < columns <= _MOST_COLUMNS:
        parts = list(group.view(-1, columns).T)
    else:
        parts = [half[start::2] for half in group.chunk(2) for start in (0, 1)]
    shares = []
    for part in filter(len, parts):
        if (more := _split(residual, sites, part, seed, splits - 1)) is None:
            return None
        shares += more
    return shares


def _or_zeros(cotangent: Tensor | None, edge: Any) -> Tensor:
    if cotangent is not None:
        return cotangent.to_dense()
    like = edge.node._input_metadata[edge.output_nr]
    return torch.zeros(like.shape, dtype=like.dtype, device=like.device)


def _cotangents(residual: Tensor, sites: Sequence[Site], seed: Tensor) -> list[list[Tensor]]:
    edges = [edge for site in sites for edge in site.outputs]
    with ExitStack() as stack:
        for site in sites:
            # A shared tensor, such as a mean over the points, may come from other sites. That path
            # is followed from the tensor, so this pass must not count it again.
            def block(inputs: Any, _: Any, site: Site = site) -> tuple[Tensor | None, ...]:
                return tuple(None if i in site.shared else x for i, x in enumerate(inputs))

            if any(shared.leaf is None for shared in site.shared.values()):
                stack.enter_context(site.node.register_hook(block))
        found = iter(backward(residual, edges, seed.view(residual.shape)))
    return [[_or_zeros(next(found), edge) for edge in site.outputs] for site in sites]


def _sizes(site: Site, cotangents: Sequence[Tensor]) -> Tensor:
    sizes = map(site.sizes, cotangents, (edge.output_nr for edge in site.outputs))
    return functools.reduce(torch.add, sizes)


def _probe(
    residual: Tensor, sites: Sequence[Site], group: Tensor, seeds: Tensor
) -> tuple[list[list[Tensor]], Tensor]:
    """Each site's cotangents, and the sizes of all the rows of all the sites."""
    seed = residual.new_zeros(residual.numel()).index_copy_(0, group, seeds)
    cotangents = _cotangents(residual, sites, seed)
    return cotangents, torch.cat([*map(_sizes, sites, cotangents)])


def _read(
    residual: Tensor, sites: Sequence[Site], group: Tensor, seed: Tensor
) -> list[Share] | None:
    seeds = seed[group]
    cotangents, sizes = _probe(residual, sites, group, seeds)
    dtypes = {residual.dtype, *(x.dtype for own in cotangents for x in own)}
    precision = max(map(torch.finfo, dtypes), key=lambda info: info.eps)
    base = int(math.log2(precision.max)) // 2  # the other half of the range is the cotangents' own
    active = sizes > precision.tiny / precision.eps  # smaller ones are not scaled exactly
    places, unit = torch.zeros_like(sizes, dtype=torch.int64), 1
    while unit < len(group):
        digits = torch.arange(len(group), device=seed.device) // unit % base
        scaled = _probe(residual, sites, group, seeds * digits.to(seeds).exp2())[1]
        ratios = torch.where(active, scaled / sizes, 1)
        exponents = ratios.log2().round()
        if not (ratios / exponents.exp2() - 1).abs().max() < 44 * precision.eps + 1e-12:
            return None
        places += exponents.long() * unit
        unit *= base
    if places.min() < 0 or places.max() >= len(group):
        return None
    counts, shares = [site.rows for site in sites], []
    for site, own, used, place in zip(
        sites, cotangents, active.split(counts), places.split(counts), strict=True
    ):
        if len(rows := used.nonzero()[:, 0]):
            place = place[rows]
            shares.append(Share(site, own, rows, group[place], 1 / seeds[place]))
    return shares
