"""A rule parses a primitive's parameters into the nodes of `sigmatower.jets`."""

from sigmatower.jax.rules import control, elementwise, general, library, moving, patterns, sums

__all__ = ["control", "elementwise", "general", "library", "moving", "patterns", "sums"]
