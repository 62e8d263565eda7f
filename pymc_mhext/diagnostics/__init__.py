"""Functions that read a finished run."""
