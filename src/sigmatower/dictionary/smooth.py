"""sigmoid, tanh, softplus, gaussian, erf, logsigmoid and tanhshrink."""

from sigmatower.core.registry import built_in
from sigmatower.formulas.smooth import (
    erf,
    gaussian,
    logsigmoid,
    sigmoid,
    softplus,
    tanh,
    tanhshrink,
)

SIGMOID = built_in(
    sigmoid,
    "smooth",
    "logistic density, the Bernoulli variance σ(1 - σ)",
    riccati_polynomial=(0.0, 1.0, -1.0),
    aliases=("logistic", "expit"),
)
TANH = built_in(
    tanh,
    "smooth",
    "sech² bump, the variance of a ±1 Bernoulli variable",
    riccati_polynomial=(1.0, 0.0, -1.0),
)
SOFTPLUS = built_in(
    softplus, "smooth", "sigmoid, the mean of logistic regression", noise_model="bernoulli"
)
GAUSSIAN = built_in(
    gaussian, "smooth", "derivative-of-Gaussian edge detector", aliases=("rbf", "gauss")
)
ERF = built_in(erf, "smooth", "Gaussian bump 2·exp(-z²)/√π")
LOGSIGMOID = built_in(
    logsigmoid, "smooth", "σ(-z), the score of a Bernoulli success", aliases=("log_sigmoid",)
)
TANHSHRINK = built_in(tanhshrink, "smooth", "tanh², a smooth dead zone")
