"""Which batches to leave alone, since derivatives in batches of their size have stayed on autograd.

Recording a derivative that then stays on autograd can double its cost. One step may hold batches
that gain and batches that do not, and their sizes tell them apart before anything is recorded.
"""

import threading
from collections import Counter
from dataclasses import dataclass

from torch import Size

# The recording may start in the middle of a step, so one step's refusals prove nothing.
_STRIKES = 2
# Derivatives to let by before the next try. It grows with each try that fails.
_SHORTEST_WAIT, _MOST_DOUBLINGS = 256, 6


@dataclass
class _Verdict:
    reason: str
    wait: int


def _size(shape: Size) -> int:
    """The number of points, to within a factor of two, since it may vary from step to step."""
    return (shape[:-1] or shape).numel().bit_length()


class Verdicts(threading.local):
    def __init__(self) -> None:
        #: Passes on jets so far.
        self.passes = 0
        self._step: dict[int, str | None] = {}
        self._strikes: Counter[int] = Counter()
        self._declined: dict[int, _Verdict] = {}

    def note(self, shape: Size, reason: str | None) -> None:
        """A derivative in points of this shape ran on jets, or did not for this reason."""
        self.passes += reason is None
        if self._step.get(_size(shape), "") is not None:
            self._step[_size(shape)] = reason

    def end_step(self) -> None:
        for size, reason in self._step.items():
            strikes = self._strikes[size] = 0 if reason is None else self._strikes[size] + 1
            if reason is not None and not strikes % _STRIKES:
                wait = _SHORTEST_WAIT * 2 ** min(strikes - _STRIKES, _MOST_DOUBLINGS)
                self._declined[size] = _Verdict(reason, wait)
        self._step.clear()

    def is_declined(self, shape: Size) -> bool:
        return bool(self._declined) and _size(shape) in self._declined

    def let_by(self, shape: Size) -> str | None:
        """Why a derivative in points of this shape is left to autograd, if it is."""
        if (verdict := self._declined.get(size := _size(shape))) is None:
            return None
        verdict.wait -= 1
        if not verdict.wait:
            del self._declined[size]
        return verdict.reason

    def forget(self) -> None:
        self._step.clear()
        self._strikes.clear()
        self._declined.clear()


verdicts = Verdicts()
