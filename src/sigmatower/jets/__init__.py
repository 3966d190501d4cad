"""Derivatives of networks, under every framework.

A front end records what a network does to one point as a `graph`, and asks `nesting` for
derivatives of it. `planning` finds the channels that those need and lowers the graph to chains, and
a `Recording` holds the arrays and runs them. A jet is a value together with its channels.
"""
