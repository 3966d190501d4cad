"""Each example runs in a short form, and its reference is checked by another method."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import spsolve

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def load(monkeypatch, tmp_path):
    """The names in an example's file. Its plots go to `tmp_path`, and its settings are undone."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield lambda name: runpy.run_path(f"{EXAMPLES / name}.py")
    torch.set_default_dtype(dtype)


@pytest.fixture
def run(load, monkeypatch, capsys):
    """What an example prints. It runs in this process, which has imported torch already."""

    def run(name, *flags, **constants):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        main = load(name)["main"]
        main.__globals__.update(constants)
        main()
        assert imread(f"{name}.png").std() > 0.1
        return capsys.readouterr().out

    return run


def last_error(output):
    return float(re.fullmatch(r"relative L2 error: (\S+)", output.splitlines()[-1])[1])


def side_error(output, name):
    return float(re.search(rf"^{name}.*relative error (\S+)$", output, re.MULTILINE)[1])


def partial(f, x, *columns):
    for column in columns:
        f = torch.autograd.grad(f.sum(), x, create_graph=True)[0][:, column]
    return f


def test_demo_as_a_command(tmp_path):
    command = [sys.executable, EXAMPLES / "demo.py", "--steps", "22"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    assert re.search(r"^order 5 .* 16 ", result.stdout, re.MULTILINE)  # tanh⁽⁵⁾(0)
    assert "22/22" in result.stderr
    assert last_error(result.stdout) < 1e-3
    assert all(imread(tmp_path / name).std() > 0.05 for name in ("tower.png", "demo.png"))


def test_burgers(run):
    output = run("burgers", "--steps", 36, POINTS=1200)
    assert last_error(output) < 6.7e-4
    assert "first below 6.7e-04" in output


def test_burgers_takes_the_same_steps_on_nested_autograd(run):
    ours, nested = (
        last_error(run("burgers", "--steps", 4, *f, POINTS=300)) for f in ([], ["--nested"])
    )
    assert nested == pytest.approx(ours, rel=0.01)


def test_allen_cahn(run):
    assert last_error(run("allen_cahn", "--steps", 36, POINTS=1500)) < 1e-3


def test_plate(run):
    assert last_error(run("plate", "--steps", 48)) < 2e-5


def test_kovasznay(run):
    output = run("kovasznay", "--steps", 24)
    assert last_error(output) < 1e-3
    assert side_error(output, "pressure") < 3e-3


def test_inverse(run):
    output = run("inverse", "--steps", 24)
    assert float(re.search(r"beta: (\S+),", output)[1]) == pytest.approx(0.01, rel=0.01)
    assert last_error(output) < 3e-3


def test_sdf(run):
    output = run("sdf", "--steps", 24)
    assert last_error(output) < 0.05
    assert side_error(output, "mean curvature") < 0.05
    assert side_error(output, "distance") < 0.01


def test_the_seed_decides_the_result(run):
    first, again, other = (run("demo", "--steps", 2, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("flag", [("--steps", 0), ("--plot", "missing/plot.png")])
def test_a_bad_flag_is_refused_before_training(run, capsys, flag):
    with pytest.raises(SystemExit):
        run("plate", *flag)
    assert f"error: {flag[0]}" in capsys.readouterr().err


def test_cole_hopf_against_a_fourier_solver(load):
    count, t = 2048, np.array([0, 0.3, 0.6, 0.99])
    x, k = np.linspace(-1, 1, count, endpoint=False), np.pi * np.arange(count // 2 + 1)

    def rate(_, modes):
        return -0.5j * k * np.fft.rfft(np.fft.irfft(modes) ** 2) - 0.01 / np.pi * k**2 * modes

    first = np.fft.rfft(-np.sin(np.pi * x))
    modes = solve_ivp(rate, (0, 0.99), first, t_eval=t, rtol=1e-10, atol=1e-9).y
    found = load("burgers")["cole_hopf"](torch.cartesian_prod(torch.tensor(t), torch.tensor(x)))
    assert abs(found.numpy().reshape(4, -1) - np.fft.irfft(modes.T)).max() < 1e-7


def test_the_plate_against_finite_differences_and_more_modes(load):
    def differences(cells):
        """The 13-point stencil, with a mirrored point beyond each side; on a 9 × 9 grid."""
        second = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(cells - 1, cells - 1))
        fourth = second @ second + sparse.diags([2.0, *[0] * (cells - 3), 2])
        matrix = sparse.kronsum(fourth, fourth) + 2 * sparse.kron(second, second)
        w = spsolve(matrix.tocsc(), np.full((cells - 1) ** 2, (2 / cells) ** 4))
        return np.pad(w.reshape(cells - 1, -1), 1)[:: cells // 8, :: cells // 8]

    galerkin, side = load("plate")["galerkin"], torch.linspace(-1, 1, 9)
    found, extrapolated = galerkin(side).numpy(), (4 * differences(128) - differences(64)) / 3
    assert np.linalg.norm(found - extrapolated) < 1e-5 * np.linalg.norm(found)
    assert np.linalg.norm(found - galerkin(side, 20).numpy()) < 1e-8 * np.linalg.norm(found)


def test_kovasznays_flow_solves_navier_stokes(load):
    example = load("kovasznay")
    xy = example["sample"]().requires_grad_()
    u, v, p = example["exact"](xy).T
    assert (partial(u, xy, 0) + partial(v, xy, 1)).abs().max() < 1e-12
    for axis, w in enumerate([u, v]):
        carried = u * partial(w, xy, 0) + v * partial(w, xy, 1)
        viscous = (partial(w, xy, 0, 0) + partial(w, xy, 1, 1)) / 40
        assert (carried + partial(p, xy, axis) - viscous).abs().max() < 1e-12


def test_the_solitons_solve_korteweg_de_vries(load):
    example = load("inverse")
    tx = example["sample"]().requires_grad_()
    u = example["solitons"](tx)[:, 0]
    residual = partial(u, tx, 0) + u * partial(u, tx, 1) + 0.01 * partial(u, tx, 1, 1, 1)
    assert residual.abs().max() < 1e-10 and u.max() > 2


def test_the_curvatures_of_the_true_distance_are_those_of_the_torus(load):
    example, angles = load("sdf"), 2 * torch.pi * torch.rand(100, 2)
    points, normals = example["torus"](angles)
    assert (example["distance"](points + 0.1 * normals) - 0.1).abs().max() < 1e-14
    for field in (example["distance"], lambda xyz: torch.expm1(3 * example["distance"](xyz))):
        found = example["curvatures"](field, points)
        torch.testing.assert_close(found, example["exact_curvatures"](angles), rtol=0, atol=1e-11)


def test_the_phases_against_finite_differences(load):
    t = np.linspace(0, 1, 5)

    def differences(cells):
        """Periodic, with the kink on a node; on 501 points."""
        x = np.linspace(-1, 1, cells, endpoint=False)

        def rate(_, u):
            bend = (np.roll(u, 1) - 2 * u + np.roll(u, -1)) * (cells / 2) ** 2
            return 1e-4 * bend + 5 * u - 5 * u * u * u

        u = solve_ivp(rate, (0, 1), x * x * np.cos(np.pi * x), t_eval=t, rtol=1e-10, atol=1e-12).y
        return np.concatenate([u, u[:1]])[:: cells // 500].T

    found = load("allen_cahn")["spectral"](torch.tensor(t), torch.linspace(-1, 1, 501)).numpy()
    extrapolated = (4 * differences(8000) - differences(4000)) / 3
    assert np.linalg.norm(found - extrapolated) < 1e-8 * np.linalg.norm(found)
