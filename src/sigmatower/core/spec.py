"""`ActivationSpec`: an activation's functions and the facts about it."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from sigmatower import backends
from sigmatower.core.expression import traced
from sigmatower.core.riccati import checked_polynomial, riccati_order, solve
from sigmatower.program.formula import Formula

HIGHEST_ORDER = 128
_REAL = "float", "int", "bool"


@dataclass(frozen=True)
class ActivationSpec:
    """An activation. Only `name` and `forward` are required.

    The functions of a built-in spec take a number, a list, or a NumPy, torch or JAX array:

    >>> import sigmatower as st
    >>> tanh = st.get_activation("tanh")
    >>> tanh.fastpath(0.0, 3)
    -2.0
    >>> st.get_activation("exp").tower([0.0], 2)
    [[1.0], [1.0], [1.0]]
    """

    name: str
    forward: Callable[..., Any] = field(repr=False)
    derivative: Callable[..., Any] = field(default=None, repr=False)  # type: ignore[assignment]
    #: `fastpath(z, n)` is the n-th derivative.
    fastpath: Callable[..., Any] = field(default=None, repr=False)  # type: ignore[assignment]
    #: An antiderivative.
    integral: Callable[..., Any] | None = field(default=None, repr=False)
    #: Ascending coefficients of P, where σ′ = P(σ).
    riccati_polynomial: tuple[float, ...] | None = None
    #: The GLM family whose log-partition function σ is.
    noise_model: str = "none"
    #: What σ′, the collapse of a unit with two biases, computes.
    operator_role: str = "custom"
    aliases: tuple[str, ...] = ()
    family: str = "custom"
    #: The highest order free of Dirac terms; None for a smooth activation.
    max_order: int | None = None
    #: `tower(z, n)` is orders 0 to n, of shape (n + 1, *z.shape).
    tower: Callable[..., Any] = field(default=None, repr=False)  # type: ignore[assignment]
    #: What the kernels run; None for a spec made of the user's own functions.
    formula: Formula | None = field(default=None, repr=False)
    #: The formula's parameters in order: numbers, or arrays that broadcast against z.
    parameters: Mapping[str, Any] = field(default_factory=dict, hash=False)
    #: The parameters that must be greater than zero.
    positive: tuple[str, ...] = field(default=(), repr=False)
    #: Takes the parameters, refuses invalid ones, and returns the fields that depend on them.
    facts_for: Callable[..., Mapping[str, Any]] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError(f"an activation's name must be some text, got {self.name!r}")
        for role in ("forward", "derivative", "fastpath", "integral", "tower"):
            given = getattr(self, role)
            if not callable(given) and (given is not None or role == "forward"):
                raise TypeError(f"{role} of {self.name!r} must be a function, got {given!r}")
        for fact in ("noise_model", "operator_role", "family"):
            if not isinstance(given := getattr(self, fact), str):
                raise TypeError(f"{fact} of {self.name!r} must be text, got {given!r}")
        if isinstance(self.aliases, str) or not all(isinstance(a, str) for a in self.aliases):
            raise TypeError(f"aliases of {self.name!r} must be a tuple of names: {self.aliases!r}")
        # After dataclasses.replace of a function, what was derived from the old one is stale.
        if self.formula is not None and not self._runs_its_formula():
            vars(self).update(formula=None, parameters={}, positive=(), facts_for=None)
        if self.tower is None or (self.formula is None and _is_derived(self.tower)):
            tower = None if self.fastpath is None else _Stacked(self.name, self.fastpath).tower
            object.__setattr__(self, "tower", tower)

    def _runs_its_formula(self) -> bool:
        functions = self.forward, self.derivative, self.fastpath, self.integral or self.forward
        bound = getattr(self.forward, "__self__", None)
        same = all(getattr(f, "__self__", None) is bound for f in functions)
        return same and isinstance(bound, _Bound) and bound.formula is self.formula

    def __call__(self, z: Any) -> Any:
        return self.forward(z)

    @classmethod
    def from_formula(
        cls,
        formula: Formula,
        name: str = "",
        parameters: Mapping[str, Any] | None = None,
        positive: tuple[str, ...] = (),
        facts_for: Callable[..., Mapping[str, Any]] | None = None,
        **facts: Any,
    ) -> ActivationSpec:
        """The spec whose functions all run `formula`. `facts` are the other fields."""
        name = name or formula.name
        checked = {
            key: _checked_parameter(name, key, value, key in positive)
            for key, value in (parameters or {}).items()
        }
        if facts_for is not None:
            facts.update(facts_for(**checked))
            formula = facts.pop("formula", formula)
        bound = _Bound(name, formula, tuple(checked.values()))
        return cls(
            name,
            bound.forward,
            bound.derivative,
            bound.fastpath,
            bound.integral if formula.has_integral else None,
            tower=bound.tower,
            max_order=formula.max_order,
            formula=formula,
            parameters=checked,
            positive=positive,
            facts_for=facts_for,
            **facts,
        )

    @classmethod
    def from_expression(
        cls, name: str, function: Callable[[Any], Any], **facts: Any
    ) -> ActivationSpec:
        """An activation with every order, from arithmetic and dictionary entries.

        >>> import sigmatower as st
        >>> swish17 = ActivationSpec.from_expression("swish17", lambda z: z * st.sigmoid(1.7 * z))
        >>> swish17.tower(0.0, 2)
        [0.0, 0.5, 0.85]
        """
        cls(name, function)  # refuses a bad name or function
        return cls.from_formula(traced(name, function), **facts)

    @classmethod
    def from_riccati(
        cls, name: str, forward: Callable[[Any], Any], polynomial: Iterable[float], **facts: Any
    ) -> ActivationSpec:
        """An activation with every order, from σ and the ascending coefficients of σ′ = P(σ).

        >>> import numpy as np
        >>> ActivationSpec.from_riccati("my_tanh", np.tanh, (1, 0, -1)).fastpath(0.0, 3)
        -2.0
        """
        cls(name, forward)  # refuses a bad name or function
        facts["riccati_polynomial"] = checked = checked_polynomial(name, polynomial)
        if formula := solve(name, forward, checked):
            return cls.from_formula(formula, **facts)
        orders = tuple(riccati_order(checked, n) for n in range(HIGHEST_ORDER + 1))
        bound = _FromValue(name, forward, orders)
        return cls(name, forward, bound.derivative, bound.fastpath, tower=bound.tower, **facts)

    def with_parameters(self, **parameters: Any) -> ActivationSpec:
        """The same activation with other parameters. A tensor that requires grad is learned.

        >>> import sigmatower as st
        >>> st.get_activation("huber").with_parameters(tau=2.0).derivative(5.0)
        2.0
        """
        return self.variant(self.name, **parameters) if parameters else self

    def variant(self, name: str, **parameters: Any) -> ActivationSpec:
        """The same activation under a name of its own, so that it can be registered."""
        if unknown := parameters.keys() - self.parameters.keys():
            known = ", ".join(self.parameters) or "none"
            raise TypeError(f"{self.name} has no parameter {min(unknown)!r}; it has: {known}")
        if self.formula is None or not self.parameters:
            return dataclasses.replace(self, name=name, aliases=())
        return self.from_formula(
            self.formula,
            name,
            {**self.parameters, **parameters},
            self.positive,
            self.facts_for,
            operator_role=self.operator_role,
            family=self.family,
        )


@dataclass(frozen=True, eq=False)
class _Bound:
    """A formula with its parameters: the functions of a spec."""

    name: str
    formula: Formula
    parameters: tuple[Any, ...]

    def forward(self, z: Any) -> Any:
        return backends.derivative(self.formula, 0, z, self.parameters)

    def derivative(self, z: Any, *, almost_everywhere: bool = False) -> Any:
        return self.fastpath(z, 1, almost_everywhere=almost_everywhere)

    def integral(self, z: Any) -> Any:
        return backends.derivative(self.formula, -1, z, self.parameters)

    def fastpath(self, z: Any, n: int, *, almost_everywhere: bool = False) -> Any:
        n = checked_order(self.name, n, None if almost_everywhere else self.formula.max_order)
        return backends.derivative(self.formula, n, z, self.parameters, almost_everywhere)

    def tower(self, z: Any, n: int, *, almost_everywhere: bool = False) -> Any:
        n = checked_order(self.name, n, None if almost_everywhere else self.formula.max_order)
        return backends.tower(self.formula, n, z, self.parameters, almost_everywhere)


@dataclass(frozen=True, eq=False)
class _FromValue:
    """The functions of a spec whose orders follow from σ's value and its Riccati polynomial."""

    name: str
    forward: Callable[[Any], Any]
    #: Each order as a function of σ, named in advance because torch.compile cannot make one.
    orders: tuple[Formula, ...]

    def _order(self, value: Any, n: int) -> Any:
        return backends.derivative(self.orders[n], 0, value, ())

    def derivative(self, z: Any, *, almost_everywhere: bool = False) -> Any:
        return self.fastpath(z, 1)

    def fastpath(self, z: Any, n: int, *, almost_everywhere: bool = False) -> Any:
        return self._order(self.forward(z), checked_order(self.name, n))

    def tower(self, z: Any, n: int, *, almost_everywhere: bool = False) -> Any:
        value, n = self.forward(z), checked_order(self.name, n)
        return backends.stack([self._order(value, k) for k in range(n + 1)])


@dataclass(frozen=True, eq=False)
class _Stacked:
    """The tower of a spec that has only a fast path."""

    name: str
    fastpath: Callable[..., Any]

    def tower(self, z: Any, n: int, **options: Any) -> Any:
        orders = range(checked_order(self.name, n) + 1)
        return backends.stack([self.fastpath(z, k, **options) for k in orders])


def _is_derived(tower: Callable[..., Any]) -> bool:
    return isinstance(getattr(tower, "__self__", None), _Bound | _Stacked)


def checked_order(name: str, n: Any, max_order: int | None = None) -> int:
    """`n` as an int, if the activation has that order."""
    try:
        order = operator.index(n)
    except TypeError:
        # A number of the wrong value is a ValueError; 2.0 is a whole number too.
        if not isinstance(n, Real) or n % 1 != 0:
            error = ValueError if isinstance(n, Real) else TypeError
            raise error(f"the order of {name} must be a whole number, got {n!r}") from None
        order = int(float(n))
    if not 0 <= order <= HIGHEST_ORDER:
        raise ValueError(f"the order of {name} must be from 0 to {HIGHEST_ORDER}, got {order}")
    if max_order is not None and order > max_order:
        raise NotImplementedError(
            f"{name} has derivatives up to max_order={max_order}, and order {order} holds Dirac "
            "terms; pass almost_everywhere=True to leave them out, or use a smooth activation"
        )
    return order


def require(holds: Any, message: str, *values: Any) -> None:
    """Refuse parameters unless a comparison of them is true throughout, or is being traced."""
    if not backends.all_within(1.0 * holds, 0, 2):
        raise ValueError(message.format(*values))


def _checked_parameter(name: str, key: str, value: Any, positive: bool) -> Any:
    if isinstance(value, Real):
        value = float(value)
    elif not hasattr(value, "shape") or not any(kind in str(value.dtype) for kind in _REAL):
        raise TypeError(f"{key} of {name} must be a real number or array, got {value!r}")
    if not backends.all_within(value, 0 if positive else -math.inf, math.inf):
        wanted = "positive and finite" if positive else "finite"
        raise ValueError(f"{key} of {name} must be {wanted}, got {value}")
    return value
