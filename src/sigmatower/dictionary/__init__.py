"""The built-in activations: one file per family, one declaration per entry."""

from sigmatower.dictionary import (
    classical,
    nqs,
    piecewise,
    proximal,
    smooth,
    tempered,
    trigonometric,
)

__all__ = ["classical", "nqs", "piecewise", "proximal", "smooth", "tempered", "trigonometric"]
