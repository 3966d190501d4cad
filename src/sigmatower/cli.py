"""The `sigmatower` command: list, show, evaluate and plot the activations, or run a script."""

import argparse
import io
import itertools
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NoReturn

from sigmatower.core import HIGHEST_ORDER, ActivationSpec, get_activation, list_activations

_NAME = "a name or alias, with any parameters after a colon: tanh, huber:tau=2"
_NEGATIVE = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"sigmatower: error: {message}; see `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="sigmatower", description="Activations and their exact derivatives.")
    commands = parser.add_subparsers(title="commands")
    parser.set_defaults(run=lambda _: parser.format_help().splitlines())

    command = commands.add_parser("list", help="list the activations")
    command.set_defaults(run=_list)

    command = commands.add_parser("show", help="show the facts about one")
    command.add_argument("name", metavar="NAME", help=_NAME)
    command.set_defaults(run=_show)

    command = commands.add_parser("eval", help="print a derivative in float64, a line per point")
    command.add_argument("name", metavar="NAME", help=_NAME)
    command.add_argument("z", metavar="Z", nargs="+", help="the points, such as 0.5 -1e-3 -inf")
    command.add_argument("-n", "--order", metavar="N", type=int, default=0, help="default: 0")
    command.add_argument("--tower", action="store_true", help="orders 0 to N, separated by tabs")
    command.add_argument(
        "--almost-everywhere", action="store_true", help="leave out the Dirac terms of a kink"
    )
    command.set_defaults(run=_eval)

    command = commands.add_parser("plot", help="save a picture of orders 0 to N")
    command.add_argument("names", metavar="NAME", nargs="+", help=_NAME)
    command.add_argument("-n", "--order", metavar="N", type=int, default=2, help="default: 2")
    command.add_argument(
        "--range", metavar=("LOW", "HIGH"), nargs=2, default=("-4", "4"), help="default: -4 4"
    )
    command.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        type=str.lstrip,
        help=".png, .svg or .pdf; default: a new NAME.png",
    )
    command.set_defaults(run=_plot)

    command = commands.add_parser("run", help="run a Python script, with its derivatives on jets")
    command.add_argument("script", metavar="SCRIPT", help="as for python; its arguments follow it")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "run":
        return _run(_parser().parse_args(argv[:2]).script, argv[2:])
    # argparse takes -1e-3 and -inf for options. A leading space stops that, and float ignores it.
    words = [f" {w}" if _NEGATIVE.match(w) else w for w in argv]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every encoding has Greek letters
    arguments = _parser().parse_args(words)
    try:
        print("\n".join(arguments.run(arguments)), flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, NotImplementedError, ImportError, OSError) as error:
        message = str(error).replace("almost_everywhere=True", "--almost-everywhere")
        print(f"sigmatower: error: {message}", file=sys.stderr)
        return 2
    return 0


def _run(script: str, arguments: Sequence[str]) -> int:
    """The script's arguments, output and errors are its own, so `main` must not handle them."""
    try:
        os.stat(script)
        from sigmatower.torch.accelerator.scripts import run_script  # torch is optional
    except (ImportError, OSError) as error:
        print(f"sigmatower: error: {error}", file=sys.stderr)
        return 2
    return run_script([script, *arguments])


def _list(_: argparse.Namespace) -> Iterable[str]:
    specs = map(get_activation, list_activations())
    rows = [(s.name, s.family, _highest_order(s), s.operator_role) for s in specs]
    return _table([("name", "family", "orders", "first derivative"), *rows])


def _show(arguments: argparse.Namespace) -> Iterable[str]:
    spec = _spec(arguments.name)
    facts = {
        "name": spec.name,
        "aliases": ", ".join(get_activation(spec.name).aliases),
        "family": spec.family,
        "parameters": ", ".join(f"{key}={value}" for key, value in spec.parameters.items()),
        "orders": _highest_order(spec),
        "first derivative": spec.operator_role,
        "antiderivative": "yes" if spec.integral else "",
        "noise model": spec.noise_model,
        "Riccati equation": _riccati(spec.riccati_polynomial or ()),
    }
    return _table([(key, value or "none") for key, value in facts.items()])


def _eval(arguments: argparse.Namespace) -> Iterable[str]:
    spec, points = _spec(arguments.name), [_number("Z", z) for z in arguments.z]
    function = spec.tower if arguments.tower else spec.fastpath
    values = function(points, arguments.order, almost_everywhere=arguments.almost_everywhere)
    rows = zip(*(values if arguments.tower else [values]), strict=True)
    return ("\t".join(map(repr, row)) for row in rows)


def _plot(arguments: argparse.Namespace) -> Iterable[str]:
    specs = [_spec(name) for name in arguments.names]
    low, high = (_number("--range", end) for end in arguments.range)
    from sigmatower.plot import plot_tower  # matplotlib is optional, and slow to import

    path = arguments.output or _unused_path("-".join(dict.fromkeys(s.name for s in specs))[:100])
    return [f"saved {plot_tower(specs, arguments.order, path, (low, high)).absolute()}"]


def _spec(text: str) -> ActivationSpec:
    """The activation that NAME or NAME:KEY=VALUE,KEY=VALUE stands for."""
    name, _, settings = text.strip().partition(":")
    parameters = {}
    for setting in filter(None, settings.split(",")):
        key, equals, value = setting.partition("=")
        if not equals:
            raise ValueError(f"expected KEY=VALUE after {name}:, got {setting!r}")
        parameters[key.strip()] = _number(key, value)
    return get_activation(name, **parameters)


def _number(what: str, text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{what} must be a number, got {text.strip()!r}") from None


def _unused_path(stem: str) -> Path:
    names = itertools.chain([f"{stem}.png"], (f"{stem}-{k}.png" for k in itertools.count(2)))
    return Path(next(name for name in names if not os.path.lexists(name)))


def _highest_order(spec: ActivationSpec) -> str:
    return f"0-{HIGHEST_ORDER if spec.max_order is None else spec.max_order}"


def _riccati(polynomial: Sequence[float]) -> str:
    powers = ("", "σ", "σ²")
    terms = [
        ("- " if c < 0 else "+ ") + (f"{abs(c):g}" if abs(c) != 1 or not power else "") + power
        for c, power in zip(polynomial, powers, strict=False)
        if c
    ]
    return f"σ′ = {' '.join(terms)}".replace("= + ", "= ").replace("= - ", "= -") if terms else ""


def _table(rows: Sequence[Sequence[str]]) -> Iterable[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
