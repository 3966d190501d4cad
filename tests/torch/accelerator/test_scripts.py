"""`sigmatower run` beside `python`, and `%load_ext sigmatower`."""

import subprocess
import sys

import pytest

from sigmatower.cli import main

TRAINING = """\
import torch
from torch.autograd import grad
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).double()
x = torch.rand(20000, 1, dtype=torch.float64, requires_grad=True)
(u_x,) = grad(net(x).sum(), x, create_graph=True)
(u_xx,) = grad(u_x.sum(), x, create_graph=True)
print(f"{u_xx.square().mean():.8e}")
"""
SURROUNDINGS = """\
import atexit, pickle, sys, neighbour
class Own: pass
print(sys.argv, sys.path[0], __name__, __file__, __spec__, neighbour.__file__)
atexit.register(lambda: print(len(pickle.dumps(Own()))))
"""


def both(folder, source, *arguments):
    (folder / "work").mkdir()
    (folder / "work" / "neighbour.py").touch()
    (folder / "work" / "script.py").write_text(source)
    commands = (
        [sys.executable, *run, "work/script.py", *arguments]
        for run in ([], ["-m", "sigmatower", "run"])
    )
    return [subprocess.run(c, cwd=folder, capture_output=True, text=True) for c in commands]


def test_arguments_imports_exit_status_and_report(tmp_path):
    source = TRAINING + SURROUNDINGS + "sys.exit(7)"
    plain, ours = both(tmp_path, source, "--", "-1e-3", "--help", "a b")
    assert (ours.returncode, ours.stdout) == (7, plain.stdout)
    assert "2 of 2 derivatives ran on jets\n  on jets: 3 channels" in ours.stderr
    assert "script.py:7" in ours.stderr


def test_an_error_has_the_script_s_own_traceback(tmp_path):
    plain, ours = both(tmp_path, "def f():\n    raise ValueError('mine')\nf()")
    assert ours.returncode == plain.returncode == 1
    assert ours.stderr.startswith(plain.stderr)


def test_a_missing_script(tmp_path, capsys):
    assert main(["run", str(tmp_path / "absent.py")]) == 2
    assert "absent.py" in capsys.readouterr().err


def test_notebook(tmp_path):
    pytest.importorskip("IPython")
    cells = ["%load_ext sigmatower", TRAINING, "%unload_ext sigmatower", TRAINING]
    driver = f"""
from IPython import InteractiveShell
shell = InteractiveShell.instance(ipython_dir={str(tmp_path)!r})
for cell in {cells!r}:
    shell.run_cell(cell).raise_error()
"""
    result = subprocess.run(
        [sys.executable, "-c", driver], capture_output=True, text=True, check=True
    )
    first, second = result.stdout.split()
    assert first == second
    assert result.stderr.count("sigmatower:") == result.stderr.count("2 of 2 derivatives") == 1
