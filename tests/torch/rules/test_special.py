import mpmath
import pytest
import torch
from torch import special

import sigmatower as st
from sigmatower.torch import compose, derivatives, jacobian, laplacian
from tests.torch.jet.checker import bent, check, check_tower, each, points


def ndtri(p):
    return mpmath.sqrt(2) * mpmath.erfinv(2 * p - 1)


def bessel_k(order, z):
    """The integral of exp(-z·cosh t)·cosh(order·t), by the trapezoid rule."""
    nodes = mpmath.linspace(-9, 9, 145)
    return sum(mpmath.exp(order * t - z * mpmath.cosh(t)) for t in nodes) / 16


def scaled_k(order, z):
    return mpmath.hyperu(order + 0.5, 2 * order + 1, 2 * z) * (2 * z) ** order * mpmath.pi**0.5


def upper_gamma(z):
    return (1 + z) * mpmath.exp(-z)


@pytest.mark.parametrize(
    ("function", "exact", "at"),
    [
        (torch.lgamma, lambda z: mpmath.log(abs(mpmath.gamma(z))), [-1.3, 0.01, 3.0, 50.0]),
        (torch.digamma, mpmath.digamma, [0.2, 7.0]),
        (lambda x: x.polygamma(1), lambda z: mpmath.psi(1, z), [2.5]),
        (lambda x: special.polygamma(2, x), lambda z: mpmath.psi(2, z), [2.5]),
        (torch.i0, lambda z: mpmath.besseli(0, z), [0.0, 1e-6, -3.0, 19.9, -20.1, 200.0]),
        (special.i1, lambda z: mpmath.besseli(1, z), [0.0, -3.0, 25.0]),
        (special.modified_bessel_k0, lambda z: bessel_k(0, z), [0.1]),
        (special.modified_bessel_k1, lambda z: bessel_k(1, z), [3.0]),
        (lambda x: torch.igamma(torch.tensor(2), x), lambda z: 1 - upper_gamma(z), [0.3]),
        (lambda x: torch.igammac(torch.tensor(2), x), upper_gamma, [0.3, 40.0]),
        (special.bessel_j0, mpmath.j0, [0.0, 1e-6, -5.1, 29.0, 31.0]),
        (special.bessel_j1, mpmath.j1, [0.0, -7.0, 100.0]),
        (special.bessel_y0, lambda z: mpmath.bessely(0, z), [0.49, 0.51, 5.1]),
        (special.bessel_y1, lambda z: mpmath.bessely(1, z), [1e-3, 60.0]),
        (special.scaled_modified_bessel_k0, lambda z: scaled_k(0, z), [1e-8, 2.0, 1e6]),
        (special.scaled_modified_bessel_k1, lambda z: scaled_k(1, z), [0.1, 300.0]),
        (lambda x: special.zeta(2.5, x), lambda z: mpmath.zeta(2.5, z), [0.7]),
        (lambda x: special.chebyshev_polynomial_v(x, 2), lambda z: 4 * z * z - 2 * z - 1, [0.3]),
        (lambda x: special.chebyshev_polynomial_w(x, 2), lambda z: 4 * z * z + 2 * z - 1, [0.3]),
        (
            lambda x: special.shifted_chebyshev_polynomial_t(x, 5),
            lambda z: mpmath.chebyt(5, 2 * z - 1),
            [0.3],
        ),
        (torch.erfinv, mpmath.erfinv, [0.0, -0.4, 0.999]),
        (special.ndtri, ndtri, [1e-9, 0.3, 0.9]),
        (special.erfcx, lambda z: mpmath.erfc(z) * mpmath.exp(z * z), [-3, 0, 0.99, 1.01, 1e3]),
        (special.log_ndtr, lambda z: mpmath.log(mpmath.ncdf(z)), [-40.0, -1.0, 0.0, 2.0, 9.0]),
        (lambda x: special.chebyshev_polynomial_t(x, 6), lambda z: mpmath.chebyt(6, z), [-1, 0.3]),
        (lambda x: special.chebyshev_polynomial_u(x, 5), lambda z: mpmath.chebyu(5, z), [0.3]),
        (lambda x: special.hermite_polynomial_h(x, 5), lambda z: mpmath.hermite(5, z), [0.3]),
        (lambda x: special.hermite_polynomial_he(x, 3), lambda z: z**3 - 3 * z, [0.3]),
        (lambda x: special.legendre_polynomial_p(x, 5), lambda z: mpmath.legendre(5, z), [0.3]),
        (lambda x: special.laguerre_polynomial_l(x, 5), lambda z: mpmath.laguerre(5, 0, z), [0.3]),
    ],
)
def test_against_mpmath(function, exact, at):
    check_tower(function, exact, at, tolerance=1e-10)


@pytest.mark.parametrize(("function", "order"), [(special.i0e, 0), (special.i1e, 1)])
def test_scaled_bessel_functions_have_a_kink(function, order):
    def exact(z):
        return mpmath.besseli(order, z) * mpmath.exp(-abs(z))

    check_tower(function, exact, [1e-9, -0.5, 60.0, -70.0, 1e8], almost_everywhere=True)
    assert jacobian(function, torch.zeros(1, 1)).item() == order / 2
    with pytest.raises(NotImplementedError, match=f"up to order {1 + order}"):
        check(function, order=2 + order)


@each(torch.erfinv, special.log_ndtr, lambda z: torch.mvlgamma(z + 3, 3))
def test_inside_a_network(function):
    check(lambda x: function(bent(x)), tolerance=1e-8)  # torch's trigamma has nine digits


def test_a_degree_for_each_feature():
    check(
        lambda x: special.chebyshev_polynomial_t(x[..., None], torch.arange(4)),
        reference=lambda x: (x[..., None].acos() * torch.arange(4)).cos(),
    )


def test_a_tower_keeps_the_gradients_of_its_own_weights():
    rate = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)

    def growth(z):
        return compose(z, lambda value, n: [rate**k * (rate * value).exp() for k in range(n + 1)])

    check(lambda x: growth(bent(x)), weights=[rate])


def test_a_tower_is_backpropagated_twice_and_no_further():
    x = points(columns=1).requires_grad_()
    tower = st.get_activation("exp").tower
    (y,) = derivatives(lambda x: compose(2 * x, tower), x, st.partials(1))
    for factor in 4, 8:
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        torch.testing.assert_close(y, factor * (2 * x).exp())
    with pytest.raises(NotImplementedError, match="2 times"):
        torch.autograd.grad(y.sum(), x)


def test_a_tower_of_the_wrong_length():
    with pytest.raises(ValueError, match="must give 5 tensors"):
        laplacian(lambda x: compose(x, lambda z, n: [z]), points())


def test_a_weight_that_enters_only_through_the_argument():
    shift = points(1, seed=2).requires_grad_()
    check(lambda x: torch.special.erfcx(x + shift), weights=[shift], order=1)
