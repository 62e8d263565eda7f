"""Imports go down the table in docs/architecture.md, and never up."""

import ast
import re
from pathlib import Path

import numpy as np
from battery import assert_invariant, drive_moves, exact_points
from models import exact_draws, pair, target

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "pymc_mhext"


def layers():
    """The row of each top-level module in the table, counted from the top."""
    page = (ROOT / "docs" / "architecture.md").read_text()
    cells = re.findall(r"^\| (`.*?) \|", page.partition("## Where things live")[2], re.M)
    return {n: row for row, cell in enumerate(cells) for n in re.findall(r"`(\w+)(?:/|.py)`", cell)}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(PACKAGE.name):
            inside = node.module.split(".")[1:2]
            yield from inside or (alias.name for alias in node.names)


def test_imports_go_down():
    rows = layers()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert own in rows, f"{own} is not in the table"
        for other in set(imported(path)) - {own}:
            assert rows[other] > rows[own], f"{path} imports {other}"


def test_approximations_know_neither_chains_nor_models():
    for path in (PACKAGE / "approximation").glob("*.py"):
        assert set(imported(path)) <= {"approximation", "arrays", "native"}, path


def test_the_example_move_passes_the_battery():
    page, names = (ROOT / "docs" / "architecture.md").read_text(), {"__name__": __name__}
    exec(re.search(r"^```python\n(.*?)^```", page, re.M | re.S)[1], names)
    starts = exact_points(pair(), exact_draws(pair, np.random.default_rng(0), 2000))
    assert_invariant(drive_moves(target(pair), names["uniform_walks"](np.ones(2))), starts)
