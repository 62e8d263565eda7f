"""Keeping machine code on disk for exactly as long as the source that it was made from.

Numba stamps a function with its own file only, though it copies in the code of all that it calls.
It also writes beside that file, which may be read-only. PyTensor's cache has neither fault: it
takes any key, and its folder is one that PyMC already needs.
"""

import ast
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import numba
import pytensor
from pytensor.link.numba.cache import CACHED_SRC_FUNCTIONS

_PACKAGE = Path(__file__).parents[1]


def cached_njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """``numba.njit`` with a cache that follows the function's file and all that it imports."""

    def decorate(function: Callable[..., Any]) -> Any:
        file = function.__code__.co_filename
        # A function that was typed at a prompt, or run from a page, has no module to follow.
        if keep := pytensor.config.numba__cache and file.endswith(".py") and Path(file).is_file():
            CACHED_SRC_FUNCTIONS[function] = f"{function.__code__.co_firstlineno}-{stamp(file)}"
        return numba.njit(function, cache=keep, **options)

    return decorate


@cache
def stamp(file: str) -> str:
    """A hash of a source file, and of every file of this package that it imports, however deeply.

    Take it on import, since the file may change later while the old code still runs.
    """
    found = [Path(file)]
    for path in found:
        found += [imported for imported in _read(path)[1] if imported not in found]
    return sha256(b"".join(_read(path)[0] for path in found)).hexdigest()[:32]


@cache
def _read(path: Path) -> tuple[bytes, list[Path]]:
    """A file's source, and the files of this package that it imports."""
    source, names = path.read_bytes(), []
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [str(node.module), *(f"{node.module}.{alias.name}" for alias in node.names)]
    ours = [name.split(".")[1:] for name in names if name.split(".")[0] == _PACKAGE.name]
    stems = [_PACKAGE.joinpath(*parts) for parts in ours]
    files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
    return source, [file for file in dict.fromkeys(files) if file.is_file()]
