"""Compiled code: one calling convention, and PyTensor graphs compiled to it."""
