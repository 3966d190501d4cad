"""The table from torch's operations to their rules."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
#: The key of the rule that takes the operation itself first, and serves where no other does.
ANY = object()
#: The operations whose first argument stays a jet even while it does not depend on x, because they
#: return a view of it or write to it. Any other rule gets such a jet as a plain tensor.
ALIASING: set[Any] = set()
#: Where the docs list each operation.
SECTIONS: dict[Any, str] = {}

#: What operations have given under these rules, or None where it cannot be repeated.
OUTCOMES: OrderedDict[Any, Any] = OrderedDict()
_MOST_OUTCOMES = 4096

NAMESPACES = torch, Tensor, torch.nn.functional, torch.special, torch.linalg
_DUNDERS = {"div": "truediv", "floor_divide": "floordiv", "remainder": "mod"}
# Their in-place forms change the shape or the graph, and not the values.
_NOT_ASSIGNMENTS = {"as_strided", "detach", "resize", "resize_as", "squeeze", "unsqueeze"}
_NOT_ASSIGNMENTS |= {"swapaxes", "swapdims", "t", "transpose"}
#: The out-of-place form of each in-place operation. A rule of its own comes first.
OUT_OF_PLACE: dict[Any, Any] = {
    getattr(space, f"{name}_"): getattr(space, name)
    for space in NAMESPACES[:3]
    for name in {name[:-1] for name in dir(space) if name.endswith("_")} - _NOT_ASSIGNMENTS
    if inspect.isroutine(inspect.getattr_static(space, name, None))
}


def rule(*operations: Any, section: str = "", aliasing: bool = False) -> Callable[[Rule], Rule]:
    """Declare how these torch operations act on jets. A later declaration replaces an earlier one.

    A name, such as "sum", stands for everything so called in torch, Tensor, torch.nn.functional,
    torch.special and torch.linalg, and for Python's operator. The rule receives the operation's
    arguments, so its parameters should have torch's names. In-place forms follow from it.
    """
    found = spellings(*operations)

    def declare(function: Rule) -> Rule:
        OUTCOMES.clear()
        for operation in found:
            RULES[operation], SECTIONS[operation] = function, section
            (ALIASING.add if aliasing else ALIASING.discard)(operation)
        return function

    return declare


def keep(key: Any, outcome: Any) -> None:
    OUTCOMES[key] = outcome
    if len(OUTCOMES) > _MOST_OUTCOMES:
        OUTCOMES.popitem(last=False)


class Section:
    """`rule`, for the operations that the docs list under one heading."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *operations: Any, aliasing: bool = False) -> Callable[[Rule], Rule]:
        return rule(*operations, section=self._name, aliasing=aliasing)


def takes(apply: Callable[..., Any] | None, args: Sequence[Any], keywords: Iterable[str]) -> bool:
    """Whether there is a rule, and its parameters fit these arguments."""
    return apply is not None and _binds(apply, len(args), *keywords)


@functools.lru_cache(1024)
def _binds(apply: Callable[..., Any], count: int, *keywords: str) -> bool:
    try:
        inspect.signature(apply).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def spellings(*operations: Any) -> list[Any]:
    return [each for o in operations for each in (_named(o) if isinstance(o, str) else [o])]


def _named(name: str) -> list[Any]:
    found = [getattr(space, name, None) for space in NAMESPACES]
    found.append(getattr(Tensor, f"__{_DUNDERS.get(name, name)}__", None))
    # torch.float is a dtype and torch.cpu a module, while Tensor.T is a property.
    found = [f for f in found if callable(f) or inspect.isdatadescriptor(f)]
    if not found:
        raise ValueError(f"torch has no operation called {name!r}")
    return found


@functools.lru_cache(1024)
def name_of(operation: Any) -> str:
    """The short name, as `rule` takes it."""
    name: str = getattr(operation, "__name__", None) or repr(operation)
    name = name.partition(".")[0]  # an ATen operation's has its overload too
    name = name[2:-2] if name.startswith("__") else name
    return name.lstrip("_").removeprefix("special_").removeprefix("linalg_")
