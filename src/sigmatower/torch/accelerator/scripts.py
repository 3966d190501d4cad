"""Run a script as `python` would, inside `accelerate`."""

import builtins
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader

from sigmatower.torch.accelerator.api import accelerate


def run_script(argv: Sequence[str]) -> int:
    """The exit status. The process becomes the script's: nothing is put back afterwards."""
    path = os.path.join(os.getcwd(), argv[0])
    is_file = pkgutil.get_importer(path) is None  # and not a folder or an archive
    sys.argv[:] = argv
    if not sys.flags.safe_path:
        sys.path[:1] = [os.path.dirname(os.path.realpath(path))] if is_file else []
    with accelerate() as report:
        try:
            if is_file:
                # runpy would put the real __main__ back before the script's exit handlers run.
                module = sys.modules["__main__"] = types.ModuleType("__main__")
                loader = SourceFileLoader("__main__", path)
                vars(module).update(
                    __file__=path, __cached__=None, __loader__=loader, __builtins__=builtins
                )
                exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))
            else:
                runpy.run_path(path, run_name="__main__")
        except Exception as error:
            assert error.__traceback__ is not None
            own = error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(own), own)
            return 1
        finally:
            print(report, file=sys.__stderr__)
    return 0
