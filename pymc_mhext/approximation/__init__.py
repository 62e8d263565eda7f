"""Approximations to a density, from arrays or a plain function. Nothing here knows a chain."""
