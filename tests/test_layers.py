"""A layer imports only from those below it."""

import ast
from pathlib import Path

import sigmatower

# From the bottom up.
LAYERS = ["program", "algebra", "kernels", "backends", "core", "dictionary", "functions", "jets"]
LAYERS += ["torch", "jax", "plot", "cli", "__main__"]
ROOT = Path(sigmatower.__file__).parent


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_layers():
    paths = [path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py"]
    assert len(paths) > 30
    for path in paths:
        own = LAYERS.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))
        for name in imported(path):
            package, _, rest = name.partition(".")
            if package == "sigmatower":
                assert LAYERS.index(rest.partition(".")[0]) <= own, f"{path} imports {name}"
