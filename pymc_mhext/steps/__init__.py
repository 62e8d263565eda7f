"""PyMC's step protocol, in one base class. The three steps only choose moves."""
