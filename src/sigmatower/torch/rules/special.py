"""Special functions with no formula in the kernels. torch computes their towers, in float64."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from sigmatower.jets import functions, graph
from sigmatower.program.formula import Formula
from sigmatower.program.recipes import recipe
from sigmatower.program.values import Value
from sigmatower.torch.jet.compiling import require_jets
from sigmatower.torch.jet.registry import Section
from sigmatower.torch.jet.tensor import Jet
from sigmatower.torch.precision import double_device

rule = Section(__name__)

Tower: TypeAlias = Callable[[Tensor, int], Sequence[Tensor] | Tensor]

# Each backward pass through a result needs one more order of the tower.
BACKWARD_PASSES = 2
# Of the midpoint rule in `_decays`, which converges geometrically.
_NODES = 128


@recipe
def tabulated(size: int) -> Formula:
    """The function whose orders at z are given as parameters."""

    def expand(z: Value, n: int, *orders: Value) -> Value:
        if n >= size:
            raise NotImplementedError(
                f"a spectrum or a function given by its tower can be backpropagated through "
                f"{BACKWARD_PASSES} times; ask `derivatives` for the higher order instead"
            )
        return orders[n]

    return Formula("tower", expand, (0,) * size)


def right_through(node: graph.Node, order: int) -> graph.Node:
    """The same values, but an error for whoever differentiates them past this order."""
    zeros = [graph.constant(0, node.dtype)] * (order + 1)
    return functions.add(node, functions.call(tabulated(order + 1), 0, node, *zeros))


def compose(z: Any, tower: Tower) -> Any:
    """f(z) for a jet or a tensor, where `tower(value, n)` gives f's orders 0 to n at a tensor.

    For a jet, `tower` need not be differentiable: each order differentiates to the next.

    >>> from sigmatower.torch import laplacian
    >>> def exponential(z):
    ...     return compose(z, lambda value, n: [value.exp()] * (n + 1))
    >>> laplacian(lambda x: exponential(3 * x), torch.zeros(1, 1))
    tensor([[9.]])
    """
    if not isinstance(z, Jet):
        require_jets()
        return tower(z, 0)[0]
    n = z.call.order + BACKWARD_PASSES
    value = z.value
    orders = [order.to(z.dtype) for order in tower(value, n)]
    if len(orders) != n + 1 or any(order.shape != value.shape for order in orders):
        raise ValueError(
            f"tower(z, {n}) must give {n + 1} tensors of z's shape, for orders 0 to {n}"
        )
    return z.apply_formula(tabulated(n + 1), 0, orders)


def _from_tower(tower: Tower, skip: int = 0) -> Callable[..., Any]:
    """The rule for order `skip` of a tower."""

    def widened(z: Tensor, n: int) -> list[Tensor]:
        orders = tower(z.to(double_device(z.device)).double(), n + skip)[skip:]
        return [order.to(z.dtype).to(z.device) for order in orders]

    return lambda input: compose(input, widened)


def _log_gamma(z: Tensor, n: int) -> list[Tensor]:
    """By Hurwitz's ζ, since torch's trigamma has only nine digits."""
    zetas = (torch.special.zeta(k, z) * float(math.factorial(k - 1)) for k in range(2, n + 1))
    return [z.lgamma(), z.digamma(), *((-1) ** k * zeta for k, zeta in enumerate(zetas))]


def _bessel(z: Tensor, n: int, value: Tensor, slope: Tensor, sign: int = 1) -> list[Tensor]:
    """A solution of z·y″ + y′ = sign·z·y, which gives each order from the last three."""
    orders = [value, slope]
    for k in range(n - 1):
        orders.append(sign * orders[k] + (sign * k * orders[k - 1] - (k + 1) * orders[k + 1]) / z)
    return orders


def _bessel_i(z: Tensor, n: int) -> list[Tensor]:
    """Near 0 the equation cancels, and the power series, whose terms have one sign, does not."""
    far = _bessel(z, n, torch.special.i0(z), torch.special.i1(z))
    series = Polynomial([(1 - k % 2) / (2**k * math.factorial(k // 2) ** 2) for k in range(100)])
    return [_evaluate(series.deriv(k), z).where(z.abs() < 20, y) for k, y in enumerate(far)]


def _bessel_k(z: Tensor, n: int) -> list[Tensor]:
    return _bessel(z, n, torch.special.modified_bessel_k0(z), -torch.special.modified_bessel_k1(z))


def _bessel_j(z: Tensor, n: int) -> list[Tensor]:
    """Near 0, J₀ is the mean of cos(z·sin θ). Between 5 and 20, torch's has only seven digits."""
    far = _bessel(z, n, torch.special.bessel_j0(z), -torch.special.bessel_j1(z), -1)
    near = [torch.zeros_like(z)] * (n + 1)
    for s in np.sin((np.arange(24) + 0.5) * np.pi / 48).tolist():
        waves = (s * z).cos(), -(s * z).sin()
        near = [y + (-1) ** (k // 2) * s**k / 24 * waves[k % 2] for k, y in enumerate(near)]
    return [a.where(z.abs() < 30, b) for a, b in zip(near, far, strict=True)]


def _bessel_y(z: Tensor, n: int) -> list[Tensor]:
    """From Hankel's integrals of exp(-t²)·t²ᵛ·(1 + it²/2z)^(ν - ½), for the same reason."""
    first = second = torch.zeros_like(z)
    for t in ((np.arange(66) + 0.5) / 10).tolist():
        root, weight = (1 + 0.5j * t * t / z).sqrt(), math.exp(-t * t) / 5
        first, second = first + weight / root, second + 2 * weight * t * t * root
    wave = torch.exp(1j * z) * (1 - 1j) / (math.pi * z.sqrt())
    value = (wave * first).imag.where(z > 0.5, torch.special.bessel_y0(z))
    return _bessel(
        z, n, value, (wave * second).real.where(z > 0.5, -torch.special.bessel_y1(z)), -1
    )


def _decays(z: Tensor, n: int, end: Tensor, sine: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """∫ exp(-2z·sine²(t/2)) dt from 0 to `end`. No order cancels, as Leibniz's rule would."""
    orders = [torch.zeros_like(z)] * (n + 1)
    for i in range(_NODES):
        rate = -2 * sine(end * (i + 0.5) / (2 * _NODES)) ** 2
        term = (rate * z).exp() * end / _NODES
        for k in range(n + 1):
            orders[k], term = orders[k] + term, term * rate
    return orders


def _scaled_i(z: Tensor, n: int) -> list[Tensor]:
    """exp(-z)·I₀(z), for z ≥ 0."""
    return [y / math.pi for y in _decays(z, n, (25 / z.sqrt()).clamp_max(math.pi), torch.sin)]


def _scaled_k(z: Tensor, n: int) -> list[Tensor]:
    return _decays(z, n, 2 * (50 / z).sqrt().asinh(), torch.sinh)


def _scaled_i1(z: Tensor, n: int) -> list[Tensor]:
    return [torch.special.i1e(z), *(a + b for a, b in pairwise(_scaled_i(z, n + 1)[1:]))]


def _mirrored(name: str, tower: Tower, odd: bool) -> Callable[..., Any]:
    """An even or odd function with a factor exp(-|z|), by its tower on the right of 0."""

    def both_sides(z: Tensor, n: int) -> list[Tensor]:
        return [y * z.sign() if (k + odd) % 2 else y for k, y in enumerate(tower(z.abs(), n))]

    def apply(input: Jet) -> Any:
        result = _from_tower(both_sides)(input)
        return result.like(graph.with_kinks(result.node, functions.kink(name, 1 + odd, input.node)))

    return apply


def _gamma_slopes(a: Tensor, z: Tensor, n: int) -> list[Tensor]:
    """Orders 0 to n - 1 of zᵃ⁻¹·exp(-z)/Γ(a), by Leibniz's rule."""
    powers = [torch.exp(torch.xlogy(a - 1, z) - z - a.lgamma())]
    for k in range(1, n):
        powers.append(powers[-1] * (a - k) / z)
    return [
        torch.stack([(-1) ** (k - j) * math.comb(k, j) * powers[j] for j in range(k + 1)]).sum(0)
        for k in range(n)
    ]


def _evaluate(polynomial: Polynomial, z: Tensor) -> Tensor:
    total = torch.zeros_like(z)
    for coefficient in np.flip(polynomial.coef).tolist():
        total = total * z + coefficient
    return total


def _inverse(function: Callable[[Tensor], Tensor], rate: float) -> Tower:
    """For y′ = c·exp(rate·y²/2), y⁽ᵏ⁾ = Pₖ(y)·y′ᵏ with Pₖ₊₁ = Pₖ′ + rate·k·y·Pₖ."""

    def tower(z: Tensor, n: int) -> list[Tensor]:
        y, polynomial = function(z), Polynomial([1.0])
        slope = math.sqrt(2 * math.pi / rate**3) * torch.exp(rate / 2 * y * y)
        orders = [y]
        for k in range(1, n + 1):
            orders.append(_evaluate(polynomial, y) * slope**k)
            polynomial = polynomial.deriv() + Polynomial([0, rate * k]) * polynomial
        return orders

    return tower


def _erfcx(z: Tensor, n: int) -> list[Tensor]:
    """yₖ₊₁ = 2z·yₖ + 2k·yₖ₋₁. That cancels for z > 1, where it is run downwards, on ratios."""
    ratios = [torch.zeros_like(z)]
    for k in range(n + 250, 0, -1):
        ratios = [2 * k / (ratios[0] - 2 * z), *ratios[:n]]
    orders = [torch.special.erfcx(z)]
    for k in range(n):
        upwards = 2 * z * orders[k] + (2 * k * orders[k - 1] if k else -2 / math.sqrt(math.pi))
        orders.append(torch.where(z > 1, orders[k] * ratios[k], upwards))
    return orders


lgamma = rule("lgamma", "gammaln")(_from_tower(_log_gamma))
rule("digamma", "psi")(_from_tower(_log_gamma, 1))
rule("polygamma")(lambda n, input: _from_tower(_log_gamma, n + 1)(input))
rule(Tensor.polygamma)(lambda input, n: torch.polygamma(n, input))
rule("i0", "modified_bessel_i0")(_from_tower(_bessel_i))
rule("i1", "modified_bessel_i1")(_from_tower(_bessel_i, 1))
rule("modified_bessel_k0")(_from_tower(_bessel_k))
rule("modified_bessel_k1")(lambda input: -_from_tower(_bessel_k, 1)(input))
rule("i0e")(_mirrored("i0e", _scaled_i, odd=False))
rule("i1e")(_mirrored("i1e", _scaled_i1, odd=True))
rule("scaled_modified_bessel_k0")(_from_tower(_scaled_k))
rule("scaled_modified_bessel_k1")(
    _from_tower(lambda z, n: [a - b for a, b in pairwise(_scaled_k(z, n + 1))])
)
rule("bessel_j0")(_from_tower(_bessel_j))
rule("bessel_j1")(lambda input: -_from_tower(_bessel_j, 1)(input))
rule("bessel_y0")(_from_tower(_bessel_y))
rule("bessel_y1")(lambda input: -_from_tower(_bessel_y, 1)(input))
rule("erfinv")(_from_tower(_inverse(torch.erfinv, 2)))
rule("ndtri")(_from_tower(_inverse(torch.special.ndtri, 1)))
erfcx = rule("erfcx")(_from_tower(_erfcx))


def _in_second(name: str, tower: Callable[[Tensor, Tensor, int], list[Tensor]]) -> Any:
    """The rule for a function of two arguments, by its tower in the second."""

    def apply(input: Any, other: Any) -> Any:
        if isinstance(input, Jet):
            raise NotImplementedError(f"the first argument of {name} must not depend on x")
        device = double_device(other.device)
        if isinstance(input, Tensor):
            a = input.to(device).double()
        else:
            a = torch.full((), input, dtype=torch.float64, device=device)
        z = other.expand(torch.broadcast_shapes(a.shape, other.shape))
        return _from_tower(functools.partial(tower, a))(z)

    return apply


def _zeta(s: Tensor, z: Tensor, n: int) -> list[Tensor]:
    return [
        math.prod(-s - j for j in range(k)) * torch.special.zeta(s + k, z) for k in range(n + 1)
    ]


rule("zeta")(_in_second("zeta", _zeta))
rule("gammainc", "igamma")(
    _in_second("gammainc", lambda a, z, n: [a.igamma(z), *_gamma_slopes(a, z, n)])
)
rule("gammaincc", "igammac")(
    _in_second("gammaincc", lambda a, z, n: [a.igammac(z), *map(torch.neg, _gamma_slopes(a, z, n))])
)


@rule("mvlgamma", "multigammaln")
def mvlgamma(input: Any, p: int) -> Any:
    return sum(lgamma(input - k / 2) for k in range(p)) + p * (p - 1) / 4 * math.log(math.pi)


@rule("log_ndtr")
def log_ndtr(input: Any) -> Any:
    """Each side from its own tail, and evaluated only there so that the other cannot overflow."""
    negative = input < 0
    left, right = input.where(negative, 0), input.where(~negative, 0)
    tail = (0.5 * erfcx(-math.sqrt(0.5) * left)).log() - 0.5 * left**2
    return tail.where(negative, (-torch.special.ndtr(-right)).log1p())


def _polynomials(first: Callable[[Any], Any], step: Callable[..., Any]) -> Callable[..., Any]:
    """A family by its recurrence: `step(x, k, pₖ, pₖ₋₁)` is pₖ₊₁. A degree may be a tensor."""

    def apply(x: Any, n: Any) -> Any:
        if isinstance(n, Jet):
            raise NotImplementedError("the degree of a polynomial must not depend on x")
        degree = torch.as_tensor(n).long()  # a number stays on the host, where it can be read
        before, current = x**0, first(x)
        result = before.where(degree == 0, 0)
        for k in range(1, int(degree.max()) + 1):
            result = current.where(degree == k, result)
            before, current = current, step(x, k, current, before)
        return result

    return apply


for _name, _first, _step in [
    ("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q),
    ("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q),
    ("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: x * p + (x * p - q) * (k / (k + 1))),
    (
        "laguerre_polynomial_l",
        lambda x: 1 - x,
        lambda x, k, p, q: p + (k * (p - q) - x * p) / (k + 1),
    ),
]:
    rule(_name)(_polynomials(_first, _step))
for _kind, _first in [
    ("t", lambda x: x),
    ("u", lambda x: 2 * x),
    ("v", lambda x: 2 * x - 1),
    ("w", lambda x: 2 * x + 1),
]:
    _family = _polynomials(_first, lambda x, k, p, q: 2 * x * p - q)
    rule(f"chebyshev_polynomial_{_kind}")(_family)
    rule(f"shifted_chebyshev_polynomial_{_kind}")(lambda x, n, f=_family: f(2 * x - 1, n))
