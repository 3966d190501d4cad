"""`%load_ext sigmatower` runs each later cell of a notebook inside `accelerate`."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

_loaded = contextlib.ExitStack()


def load_ipython_extension(shell: Any) -> None:
    from sigmatower.torch import accelerate  # torch is optional

    cell = contextlib.ExitStack()

    def show(report: Any) -> None:
        if report.entries:
            print(report, file=sys.stderr)

    def before(_: Any) -> None:
        cell.close()
        cell.callback(show, cell.enter_context(accelerate()))

    def after(_: Any) -> None:
        cell.close()

    events: dict[str, Callable[[Any], None]] = {"pre_run_cell": before, "post_run_cell": after}
    for event, callback in events.items():
        shell.events.register(event, callback)
        _loaded.callback(shell.events.unregister, event, callback)
    _loaded.callback(cell.close)
    before(None)  # for the rest of the cell that loads it


def unload_ipython_extension(shell: Any) -> None:
    _loaded.close()
