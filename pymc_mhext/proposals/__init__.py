"""Proposals, one kind a file. Each gives a candidate and its forward and reverse log density."""
