"""A layer imports only from those below it, in plain sight and with no cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

import sigmatower

# From the bottom up.
LAYERS = ["program", "algebra", "kernels", "backends", "core", "dictionary", "functions", "jets"]
LAYERS += ["torch", "jax", "plot", "notebook", "cli", "__main__"]
FRAMEWORKS = {"torch", "jax"}
#: Where an optional package enters. These imports must wait until it is known to be wanted.
OPTIONAL = {
    ("backends", "backends.torch"),
    ("backends", "backends.jax"),
    ("backends.torch.cuda", "kernels.cuda.machine"),
    ("cli", "plot"),
    ("cli", "torch.accelerator.scripts"),
    ("notebook", "torch"),
}
ROOT = Path(sigmatower.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix("__init__").rstrip("."): (
        ast.parse(path.read_text(encoding="utf-8"))
    )
    for path in ROOT.rglob("*.py")
}


def imported(tree):
    """Full names. Those of the project are modules, without the package's name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "imports are absolute"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def own(tree):
    for name in imported(tree):
        if name.startswith("sigmatower."):
            name = name.removeprefix("sigmatower.")
            yield name if name in MODULES else name.rpartition(".")[0]


def test_layers():
    assert len(MODULES) > 30
    for module, tree in MODULES.items():
        for name in own(tree) if module else ():
            layers = (LAYERS.index(each.partition(".")[0]) for each in (name, module))
            assert next(layers) <= next(layers), f"{module} imports {name}"


def test_no_cycle():
    graph = {m: {n for n in own(tree) if (m, n) not in OPTIONAL} for m, tree in MODULES.items()}
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) == len(MODULES)


@pytest.mark.parametrize("framework", sorted(FRAMEWORKS))
def test_a_framework_stays_in_its_own_packages(framework):
    for module, tree in MODULES.items():
        names = [*imported(tree), *own(tree)]
        if any(
            framework in name.split(".")[:2] and (module, name) not in OPTIONAL
            for name in names
            if not name.startswith("sigmatower.")
        ):
            assert framework in module.split(".")[:2], f"{module} imports {framework}"


def test_no_import_hides_in_a_function_or_a_string():
    for module, tree in MODULES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef):
                for name in own(node):
                    assert (module, name) in OPTIONAL, f"{module}.{node.name} imports {name}"
            if isinstance(node, ast.Call):
                called = ast.unparse(node.func).rpartition(".")[2]
                # `build` finds any formula by its name, so a literal key would be an import too.
                by_key = called == "build" and node.args and isinstance(node.args[0], ast.Constant)
                assert not (by_key or called in ("import_module", "__import__")), module


def test_nothing_reads_bytecode_or_the_stack():
    for module, tree in MODULES.items():
        names = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        assert "dis" not in imported(tree) and not names & {"f_lasti", "co_code"}, module
        if module.startswith(("jets", "torch.jet", "torch.rules")):
            assert not names & {"_getframe", "currentframe", "__traceback__", "__module__"}, module
