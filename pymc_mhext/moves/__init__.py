"""The built-in moves, one kind to a file. A move does not know which step uses it."""
