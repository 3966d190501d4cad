"""Formulas and programs are named by the call that makes them, as in `derivative(tanh, 3)`.

That text is the key of every cache, what a pickle stores and what an exported torch graph holds,
so another process rebuilds the same object from it. Run-time numbers never go into a key.

A key from a file may be damaged. `build` checks each argument against its recipe's annotations,
and a recipe raises an error for whatever else it cannot take.
"""

import ast
import functools
import math
import operator
from collections.abc import Callable
from types import UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    ParamSpec,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)
from weakref import WeakValueDictionary


class Keyed:
    """An immutable object that `build` finds again by its key."""

    key: str = ""

    def __repr__(self) -> str:
        return self.key

    def __reduce__(self) -> tuple[Any, ...]:
        return build, (self.key,)


class BadKeyError(ValueError, LookupError):
    """A key that names nothing that can be built."""

    def __init__(self, key: object, cause: object = "") -> None:
        super().__init__(key, str(cause))

    def __str__(self) -> str:
        key, cause = self.args
        return (
            f"cannot build {_short(key)}: {cause}. If it was read from a file, that file is "
            "damaged or comes from a later version of sigmatower"
        )


Arguments = ParamSpec("Arguments")
Made = TypeVar("Made", bound=Keyed)

_RECIPES: dict[str, Callable[..., Keyed]] = {}
_NAMED: dict[str, Any] = {"inf": math.inf, "nan": math.nan}
# What a recipe makes lives while someone holds it. `_hold` holds the most recently used.
_BUILT: WeakValueDictionary[str, Any] = WeakValueDictionary()
_hold = functools.lru_cache(256)(id)
# A lone integer counts something that the recipe goes on to make, so a huge one would never end.
_COUNT = Annotated[int, range(-(2**16), 2**16)]


def remember(name: str, made: Made) -> Made:
    """Give `made` a name for good, or return the object that has this name already."""
    made.key = made.key or name
    known: Made = _NAMED.setdefault(name, made)
    return known


def recipe(make: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Cache a maker whose arguments are positional: literals, keyed objects, tuples of those.

    An argument annotated as `Annotated[int, range(...)]` must lie in that range.
    """

    @functools.wraps(make)
    def cached(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        assert not kwargs, "a recipe's key holds positional arguments only"
        key = f"{make.__name__}({', '.join(map(repr, args))})"
        made: Made | None = _BUILT.get(key)
        if made is None:
            new = make(*args, **kwargs)
            new.key = new.key or key
            made = _BUILT.setdefault(key, new)
        _hold(made)
        return made

    _RECIPES[make.__name__] = cached
    return cached


def build(key: str, kind: type = Keyed) -> Any:
    """The object of this kind with this key. Only recipes and literals are evaluated."""
    try:
        made = _BUILT.get(key) or _NAMED.get(key) or _evaluate(ast.parse(key, mode="eval").body)
    except NotImplementedError:  # a sound key, and a refusal that speaks for itself
        raise
    except Exception as error:
        raise BadKeyError(key, str(error) or type(error).__name__) from error
    if not isinstance(made, kind):
        raise BadKeyError(key, f"it is no {kind.__name__}")
    _hold(made)
    return made


def _evaluate(tree: ast.expr) -> Any:
    match tree:
        case ast.Constant(bool() | int() | float() | str() | None as literal):
            return literal
        case ast.Tuple(items):
            return tuple(map(_evaluate, items))
        case ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name() as operand):
            return -_evaluate(operand)
        case ast.Call(ast.Name(name), args, []) if name in _RECIPES:
            return _call(name, tuple(map(_evaluate, args)))
        case ast.Name(name) if name in _NAMED:
            return _NAMED[name]
        case ast.Call(ast.Name(name), _, []) | ast.Name(name):
            raise LookupError(f"no formula or recipe is called {name!r}; import its module first")
    raise ValueError(f"a key holds only names, calls and literals, not {_short(ast.unparse(tree))}")


def _call(name: str, args: tuple[Any, ...]) -> Keyed:
    for (parameter, fits), given in zip(_tests(name).items(), args, strict=False):
        if not fits(given):
            raise ValueError(f"{_short(given)} cannot be the {parameter} of {name}")
    return _RECIPES[name](*args)


@functools.cache
def _tests(name: str) -> dict[str, Callable[[Any], bool]]:
    hints = get_type_hints(_RECIPES[name], include_extras=True)
    hints.pop("return", None)
    return {parameter: _test(_COUNT if hint is int else hint) for parameter, hint in hints.items()}


def _test(hint: Any) -> Callable[[Any], bool]:
    """Whether a value has the annotated type."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        typed = _test(parts[0])
        return lambda x: typed(x) and x in parts[1]
    if origin is Literal:
        return parts.__contains__
    if origin is tuple and parts[1:] == (...,):
        each = _test(parts[0])
        return lambda x: type(x) is tuple and all(map(each, x))
    tests = [_test(part) for part in parts]
    if origin is tuple:
        return lambda x: (
            type(x) is tuple and len(x) == len(tests) and all(map(operator.call, tests, x))
        )
    if origin in (Union, UnionType):
        return lambda x: any(test(x) for test in tests)
    if hint is int:  # a kernel's words are no wider
        return lambda x: isinstance(x, int) and abs(x) < 2**63
    kind = {Any: object, float: float | int}.get(hint, hint)
    return lambda x: isinstance(x, kind)


def _short(x: object) -> str:
    text = repr(x)
    return text if len(text) <= 200 else f"{text[:150]} ... {text[-40:]}"
