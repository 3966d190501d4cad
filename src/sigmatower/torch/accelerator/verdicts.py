"""Which batches and blocks to leave alone, since others like them have stayed on autograd.

Recording a derivative that then stays on autograd can double its cost. One step may hold batches
that gain and batches that do not, and their sizes tell them apart before anything is recorded.
"""

import threading
from collections import Counter
from dataclasses import dataclass

from torch import Size
from torch._C._autograd import _get_sequence_nr

# The recording may start in the middle of a step, so one step's refusals prove nothing.
_STRIKES = 2
# Refusals that count as a step, since a sampler or an evaluation never calls `backward`.
_LONGEST_STEP = 16
# Derivatives to let by before the next try. It grows with each try that fails.
_SHORTEST_WAIT, _MOST_DOUBLINGS = 256, 6
# Blocks with no pass on jets that stop the recording, and how many a repeated one counts for.
_IDLE_BLOCKS, _REPEAT = 12, 6
_UNASKED = "earlier steps took no derivative in a batch of this size"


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
        self._refusals: Counter[int] = Counter()
        self._strikes: Counter[int] = Counter()
        #: The sizes in which a derivative has ever been taken.
        self._asked: set[int] = set()
        self._declined: dict[int, _Verdict] = {}

    def expect(self, shape: Size) -> None:
        """Points of this shape are being recorded."""
        self._step.setdefault(_size(shape), _UNASKED)

    def revoke(self, shape: Size, reason: str) -> None:
        """What ran on jets has had to run again."""
        self._step[_size(shape)] = reason

    def note(self, shape: Size, reason: str | None) -> None:
        """A derivative in points of this shape ran on jets, or did not for this reason."""
        self.passes += reason is None
        if self._step.get(size := _size(shape), "") is not None:
            self._step[size] = reason
            self._refusals[size] += reason is not None
            if self._refusals[size] == _LONGEST_STEP:
                del self._refusals[size]
                self._judge(size, self._step.pop(size))

    def end_step(self) -> None:
        for size, reason in self._step.items():
            if reason is not _UNASKED or size not in self._asked:
                self._judge(size, reason)
        self._step.clear()
        self._refusals.clear()

    def _judge(self, size: int, reason: str | None) -> None:
        strikes = self._strikes[size] = 0 if reason is None else self._strikes[size] + 1
        if reason is not None and not strikes % _STRIKES:
            wait = _SHORTEST_WAIT * 2 ** min(strikes - _STRIKES, _MOST_DOUBLINGS)
            self._declined[size] = _Verdict(reason, wait)

    def is_declined(self, shape: Size) -> bool:
        return bool(self._declined) and _size(shape) in self._declined

    def let_by(self, shape: Size) -> str | None:
        """Why a derivative in points of this shape is left to autograd, if it is."""
        verdict = self._declined.get(size := _size(shape))
        if size not in self._asked:
            self._asked.add(size)
            self._strikes[size] = 0
            self._declined.pop(size, None)
        if verdict is None:
            return None
        verdict.wait -= 1
        if not verdict.wait:
            self._declined.pop(size)
        return verdict.reason

    def forget(self) -> None:
        self._step.clear()
        self._strikes.clear()
        self._declined.clear()


verdicts = Verdicts()


class Blocks:
    """A program may open a block at each step, or one for each of many unrelated jobs.

    The number of nodes that a block adds to autograd's graph tells these apart, recorded or not.
    """

    def __init__(self) -> None:
        #: Whether the latest blocks gained nothing, and whether they were steps of a loop.
        self.are_idle = self.are_familiar = False
        self._idle = self._first_node = self._passes = 0
        self._last = False, 0
        self._repeated: set[tuple[bool, int]] = set()

    def start(self) -> None:
        self._first_node = _get_sequence_nr()

    def end(self, was_recorded: bool, was_always: bool) -> bool:
        """Whether this block is the one that makes them idle."""
        work = was_recorded, _get_sequence_nr() - self._first_node
        is_other_loop = False
        if work[1] and work == self._last and work not in self._repeated:
            is_other_loop = not (was_recorded or all(recorded for recorded, _ in self._repeated))
            self._repeated.add(work)
        self._last, self.are_familiar = work, work in self._repeated and not is_other_loop
        if was_always or is_other_loop or verdicts.passes > self._passes:
            self._idle, self._passes = 0, verdicts.passes
        else:
            self._idle += _REPEAT if self.are_familiar else 1
        were_idle, self.are_idle = self.are_idle, self._idle >= _IDLE_BLOCKS
        return self.are_idle and not were_idle
