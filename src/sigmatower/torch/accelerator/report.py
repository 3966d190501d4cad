"""Which derivatives ran on jets, and why the others did not."""

import functools
import inspect
import os
import site
from pathlib import Path
from typing import NamedTuple

import torch

_OURS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__))
# Lines and outcomes in a report. An outcome can hold a number that changes at each step.
_LONGEST = 200


class Entry(NamedTuple):
    """How often the calls to `torch.autograd.grad` on one line had one outcome."""

    file: str
    line: int
    on_jets: bool
    #: The channels and operators, or the reason for autograd.
    detail: str
    calls: int


class Report:
    """Print it, or read its `entries`. A derivative is counted when its value is computed."""

    def __init__(self, outer: "Report | None" = None) -> None:
        self._outer = outer
        self._counts: dict[tuple[str, int, bool, str], int] = {}

    def add(self, file: str, line: int, on_jets: bool, detail: str) -> None:
        if len(self._counts) >= _LONGEST and (file, line, on_jets, detail) not in self._counts:
            detail = "further outcomes"
        key = file, line, on_jets, detail
        self._counts[key] = self._counts.get(key, 0) + 1
        if self._outer is not None:
            self._outer.add(file, line, on_jets, detail)

    @property
    def entries(self) -> list[Entry]:
        return [Entry(*key, calls) for key, calls in sorted(self._counts.items())]

    def __repr__(self) -> str:
        entries = self.entries
        fast, total = sum(e.calls for e in entries if e.on_jets), sum(e.calls for e in entries)
        lines = [f"sigmatower: {fast} of {total} derivatives ran on jets"]
        outcomes: dict[tuple[bool, str], list[Entry]] = {}
        for entry in sorted(entries, key=lambda entry: not entry.on_jets):
            outcomes.setdefault((entry.on_jets, entry.detail), []).append(entry)
        for (on_jets, detail), alike in outcomes.items():
            lines.append(f"  on {'jets' if on_jets else 'autograd'}: {detail}")
            lines += (f"    {_short(e.file)}:{e.line} ({e.calls}×)" for e in alike)
        return "\n".join(lines)


class Site(NamedTuple):
    """A line of the user's, and the report that it belongs in."""

    report: Report
    file: str
    line: int

    def note(self, on_jets: bool, detail: str) -> None:
        self.report.add(self.file, self.line, on_jets, detail)


def caller(report: Report) -> Site:
    """The innermost line outside installed libraries, or failing that outside torch and us."""
    frame, found = inspect.currentframe(), None
    while frame is not None:
        distance = _distance(frame.f_code.co_filename)
        if distance == 2 or (distance == 1 and found is None):
            found = frame
        frame = None if distance == 2 else frame.f_back
    return Site(report, *((found.f_code.co_filename, found.f_lineno) if found else ("?", 0)))


@functools.lru_cache(1024)
def _distance(file: str) -> int:
    return 0 if file.startswith(_OURS) else 1 if file.startswith(_INSTALLED) else 2


def _short(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)
