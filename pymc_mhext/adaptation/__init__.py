"""Tuning: the search for modes, the mixture fit, and the windows in which moves are learned."""
