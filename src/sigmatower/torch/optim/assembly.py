"""Gather the gradients of the sites' rows into a residual's transposed Jacobian."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from sigmatower.torch.optim.attribution import Indices, Share
from sigmatower.torch.optim.residuals import Weights
from sigmatower.torch.optim.sites import Rows, Shared, shared_input


def assemble(
    shares: Iterable[Share], factor: float, weights: Weights, out: Tensor, first: int
) -> None:
    """Fill `out`, whose columns are for the residual's elements from `first` on."""
    lines, count = _Lines(weights, out), out.shape[1]
    for site, cotangents, rows, elements, scale in shares:
        rows, elements, scale = _inside(rows, elements, scale, first, count)
        scale = (factor * scale).to(cotangents[0].dtype)
        if isinstance(rows, range) and (blank := lines.take_blank(site.shared)):
            site.store(cotangents, _as_slice(rows), scale, blank)
            continue
        totals = {index: lines.of(shared) for index, shared in site.shared.items()}
        # An element may sum over many rows, so they are taken in pieces no larger than `out`.
        length = max(count, 256)
        for piece in (slice(start, start + length) for start in range(0, len(rows), length)):
            columns, targets, apart = _as_slice(elements[piece]), {}, []
            for index, total in totals.items():
                dtype = site.shared[index].dtype
                if isinstance(columns, slice) and dtype == out.dtype:
                    targets[index] = total[:, columns]
                else:
                    targets[index] = weights.zeros((len(total), len(rows[piece])), dtype)
                    apart.append((total, targets[index]))
            site.add(cotangents, _as_slice(rows[piece]), scale[piece], targets)
            for total, target in apart:
                if isinstance(columns, slice):
                    total[:, columns] += target
                else:
                    total.scatter_add_(1, columns.expand_as(target), target.to(out.dtype))
    lines.finish()


def _inside(
    rows: Indices, elements: Indices, scale: Tensor, first: int, count: int
) -> tuple[Indices, Indices, Tensor]:
    """The rows whose elements have a column, with their columns and their scales."""
    if isinstance(rows, range) or isinstance(elements, range):  # all of both, in order
        return range(first, first + count), range(count), scale[first : first + count]
    columns = elements - first
    if (inside := (columns >= 0) & (columns < count)).all():
        return rows, columns, scale
    return rows[inside], columns[inside], scale[inside]


def _as_slice(indices: Indices) -> Rows:
    if isinstance(indices, range):
        return slice(indices.start, indices.stop)
    first = int(indices[0])
    run = torch.arange(first, first + len(indices), device=indices.device)
    return slice(first, first + len(indices)) if torch.equal(indices, run) else indices


class _Lines:
    """Where the gradients for each shared tensor are summed: in `out`, if it is a parameter."""

    def __init__(self, weights: Weights, out: Tensor) -> None:
        self._weights, self._out = weights, out
        self._others: dict[Any, tuple[Shared, Tensor]] = {}
        #: The parameters whose lines are not written yet. Zeroing them first costs a pass over J.
        self._blank = set(weights.params)

    def take_blank(self, shared: Mapping[int, Shared]) -> dict[int, Tensor] | None:
        """The lines for a site to store in, if each of its tensors is another blank parameter."""
        leaves: dict[int, Any] = {
            i: s.leaf for i, s in shared.items() if s.dtype == self._out.dtype
        }
        if len(self._blank.intersection(leaves.values())) < len(shared):
            return None
        self._blank.difference_update(leaves.values())
        return {i: self._out[self._weights.places[leaf]] for i, leaf in leaves.items()}

    def _of_parameter(self, p: Tensor) -> Tensor:
        lines = self._out[self._weights.places[p]]
        if p in self._blank:
            self._blank.remove(p)
            lines.zero_()
        return lines

    def of(self, shared: Shared) -> Tensor:
        if (leaf := shared.leaf) in self._weights.places:
            return self._of_parameter(leaf)
        if shared.edge not in self._others:
            size = math.prod(shared.shape), self._out.shape[1]
            self._others[shared.edge] = shared, self._weights.zeros(size, self._out.dtype)
        return self._others[shared.edge][1]

    def finish(self) -> None:
        """Go from the other shared tensors to the parameters that they are made from."""
        for p in list(self._blank):
            self._of_parameter(p)
        while self._others:
            _, (shared, gradients) = self._others.popitem()
            node: Any = shared.edge.node
            if node.name() == "WeightNormInterfaceBackward0" and node._saved_dim == 0:
                self._through_weight_norm(node, gradients)
            elif shared.leaf is None:
                self._through_autograd(shared, gradients)

    def _through_weight_norm(self, node: Any, gradients: Tensor) -> None:
        """Each line of the weight is g·v/‖v‖."""
        v, g = (x.to(gradients).reshape(len(x), -1, 1) for x in (node._saved_v, node._saved_g))
        norm, gradients = v.norm(dim=1, keepdim=True), gradients.view(*v.shape[:2], -1)
        along = (v / norm).mT @ gradients
        across = gradients.addcmul_(v / norm, along, value=-1).mul_(g / norm)
        for index, found in enumerate((across, along)):
            if shared := shared_input(node, index):
                self.of(shared).add_(found.flatten(0, 1))

    def _through_autograd(self, shared: Shared, gradients: Tensor) -> None:
        """One backward pass for each of its elements or for each column, whichever are fewer."""
        places, by_element = self._weights.places, len(gradients) < gradients.shape[1]
        seeds = torch.eye(len(gradients), out=gradients.new_empty(0)) if by_element else gradients.T
        found = [self._weights.backward(shared.edge, seed.reshape(shared.shape)) for seed in seeds]
        for place, parts in zip(places.values(), zip(*found, strict=True), strict=True):
            if parts[0] is not None:
                lines = torch.stack(parts).to_dense().reshape(len(seeds), -1).T.to(gradients)
                self._out[place] += lines @ gradients if by_element else lines
