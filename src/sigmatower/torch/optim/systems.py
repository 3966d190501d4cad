"""The equations of a damped step, in the smaller of weights and rows.

A step v should satisfy Jᵀ·r(w + v) + λ·v = 0. One factor of JᵀJ + λ, or of JJᵀ + λ, gives the
linear solution and then corrects it for the residual that is really found there. These matrices
square J's condition number, so they are in float64 whatever J is in.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from sigmatower.backends.torch.op import is_plain
from sigmatower.kernels.cpu import gram
from sigmatower.torch.optim.jacobian import Jacobian
from sigmatower.torch.optim.objective import Objective

# With fewer rows in a tile, its product would be bound by memory.
_FEWEST_ROWS = 64
# The directions that a rotation takes apart from the rest.
_DOMINANT = 48
# At order 500 our factorisation takes half of LAPACK's time, but it has only one thread.
_LARGEST_OWN_FACTOR = 700


def _add_square(total: Tensor, lines: Tensor) -> None:
    """Add lines·linesᵀ to the lower triangle, at least. Both are our own, and in float64."""
    if not is_plain((total, lines)):
        total.addmm_(lines, lines.T)
    elif lines.numel():
        lines = lines if lines.stride(1) == 1 else lines.contiguous()
        arrays = total.data_ptr(), total.stride(0), lines.data_ptr(), lines.stride(0)
        gram.add_square(*arrays, *lines.shape)


def _sketch(lines: Tensor) -> Tensor:
    """A few random sums of the columns, which nearly span the dominant singular vectors."""
    generator, count = torch.Generator().manual_seed(0), min(_DOMINANT, len(lines))
    shape = lines.shape[1], count
    return lines @ torch.randn(shape, generator=generator, device="cpu").to(lines)


class _Rotation:
    """Householder reflections that take the columns of a sketch to the first coordinates.

    Rounding moves an element of a Gram matrix in proportion to the lengths of its two lines. A few
    directions make every line long, and their rounding hides any damping below 1e-16·‖J‖². After
    the rotation only the first lines are long, and a multiple of the identity is still one.
    """

    def __init__(self, sketch: Tensor) -> None:
        self._normals = normals = torch.geqrf(sketch)[0].tril(-1)
        normals.diagonal().fill_(1)
        # The product of the reflections is 1 - V·T⁻¹·Vᵀ. torch's ormqr is ten times slower.
        triangle = (normals.T @ normals).triu()
        triangle.diagonal().div_(2)
        self._solved = torch.linalg.solve_triangular(triangle, normals.T, upper=True)

    def apply(self, columns: Tensor, undo: bool = False) -> Tensor:
        """In place."""
        left, right = (self._normals, self._solved) if undo else (self._solved.T, self._normals.T)
        return columns.addmm_(left, right @ columns, alpha=-1)


class System(ABC):
    """A Gram matrix of J, and its Cholesky factor at the latest damping.

    J is taken in the weights divided by their `scales`. A step is held in the system's own `size`
    coordinates, in which zero is no step.
    """

    def __init__(self, objective: Objective, scales: Tensor, size: int) -> None:
        self._objective, self._scales, self.size = objective, scales, size
        weights = objective.weights
        self._jacobian = Jacobian(objective.residuals, weights, objective.factors)
        #: The square of the length of each column of J, without the scales.
        self.sensitivities = torch.zeros_like(scales)
        #: Jᵀ, rotated, if it fits in one tile.
        self._whole: Tensor | None = None
        self._rotation: _Rotation | None = None
        self.gram = weights.zeros((size, size), torch.float64)
        self._factor, self._damping = weights.empty((size, size), torch.float64), 0.0

    def _tile(self, rows: range) -> Tensor:
        return self._jacobian.transposed(rows).double().mul_(self._scales[:, None])

    def _measured(self, tile: Tensor) -> Tensor:
        self.sensitivities += (torch.linalg.vector_norm(tile, dim=1) / self._scales).square()
        return tile

    def _rotated(self, vector: Tensor, undo: bool = False) -> Tensor:
        return (
            self._rotation.apply(vector[:, None].clone(), undo)[:, 0] if self._rotation else vector
        )

    def _gradient(self, seed: Tensor) -> Tensor:
        """Jᵀ·seed, when J is not held."""
        return self._objective.gradient(seed) * self._scales

    def factorise(self, damping: float) -> bool:
        """False if rounding has left the damped matrix indefinite."""
        self._damping, factor = damping, self._factor
        if self.size <= _LARGEST_OWN_FACTOR and is_plain((factor, self.gram)):
            gram.factorise(factor.data_ptr(), self.gram.data_ptr(), self.size, damping)
            return float(factor[-1, -1]) > 0
        factor.copy_(self.gram).diagonal().add_(damping)
        failed = factor.new_empty((), dtype=torch.int32)
        torch.linalg.cholesky_ex(factor.T, upper=True, out=(factor.T, failed))
        return not failed

    def _solve(self, right: Tensor) -> tuple[Tensor, Tensor]:
        """The solution, and the vector that is halfway to it."""
        half = torch.linalg.solve_triangular(self._factor, right[:, None], upper=False)
        return torch.linalg.solve_triangular(self._factor.T, half, upper=True)[:, 0], half[:, 0]

    @abstractmethod
    def correction(self, step: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """What to add to a step that led to this residual, and the step's defect.

        The defect is linear in the correction, and its square is about the loss that it would save.
        """

    @abstractmethod
    def in_weights(self, step: Tensor) -> Tensor:
        """The change of the weights."""


class _InWeights(System):
    def __init__(
        self, objective: Objective, scales: Tensor, tiles: list[range], rotate: bool
    ) -> None:
        super().__init__(objective, scales, objective.weights.count)
        self._ranks = ranks = objective.ranks
        for rows in tiles:
            tile = self._measured(self._tile(rows))
            if rotate:
                self._rotation = self._rotation or _Rotation(ranks.sum(_sketch(tile)))
                self._rotation.apply(tile)
            _add_square(self.gram, tile)
        # Tiles call the closure more often, and it may communicate, so all the ranks do alike.
        self._whole = None if ranks.sum(scales.new_tensor(len(tiles) - 1)) else tile
        ranks.sum(self.gram)
        ranks.sum(self.sensitivities)

    def correction(self, step: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        held = self._whole
        gradient = self._rotated(self._gradient(residual)) if held is None else held @ residual
        return self._solve(-self._ranks.sum(gradient) - self._damping * step)

    def in_weights(self, step: Tensor) -> Tensor:
        return self._rotated(step, undo=True) * self._scales


class _InRows(System):
    """The step is Jᵀy, where r + λ·y = 0."""

    def __init__(
        self, objective: Objective, scales: Tensor, tiles: list[range], rotate: bool
    ) -> None:
        super().__init__(objective, scales, len(objective.residual))
        for i, rows in enumerate(tiles):
            tile, strip = self._measured(self._tile(rows)).T, self.gram[rows.start : rows.stop]
            if rotate and len(tiles) == 1:  # a rotation mixes all the rows
                self._rotation = _Rotation(_sketch(tile))
                self._rotation.apply(tile)
            _add_square(strip[:, rows.start : rows.stop], tile)
            for earlier in tiles[:i]:
                strip[:, earlier.start : earlier.stop].addmm_(tile, self._tile(earlier))
        self._whole = tile.T if len(tiles) == 1 else None

    def correction(self, step: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        right = -self._rotated(residual) - self._damping * step
        change = self._solve(right)[0]
        return change, right - self._damping * change

    def in_weights(self, step: Tensor) -> Tensor:
        return self._scales * (self._gradient(step) if self._whole is None else self._whole @ step)


def linearise(objective: Objective, scales: Tensor, memory: float, rotate: bool) -> System:
    """The smaller system, in this many bytes. Only the one in weights can be summed over ranks."""
    weights, rows = objective.weights.count, range(len(objective.residual))
    size = min(weights, len(rows)) if objective.ranks.alone else weights
    # Beside the matrix and its factor, a tile of J is held twice while it is made or used.
    per_row, square = 2 * 8 * weights, 2 * 8 * size**2
    if (needed := square + per_row * min(size, _FEWEST_ROWS)) > memory:
        raise MemoryError(
            f"a step on {weights:,} weights and {len(rows):,} rows needs {needed / 2**30:.3g} GiB "
            f"for a dense factor of order {size:,}, and max_memory is {memory / 2**30:.3g} GiB; "
            "use fewer weights or fewer points, or raise max_memory"
        )
    length = max(1, int(min((memory - square) / per_row, len(rows))))
    tiles = [rows[start : start + length] for start in rows[::length]] or [rows]
    return (_InRows if size < weights else _InWeights)(objective, scales, tiles, rotate)
