"""The checkpoint file: an SQLite journal of every likelihood value that a run has computed.

A run is a function of its seed, so replaying those values resumes it exactly, and there is no
sampler state to store. docs/slow-likelihoods.md describes the format.
"""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

APPLICATION_ID = int.from_bytes(b"MHxt")
FORMAT_VERSION = 1
_UNSAVED_SECONDS = 0.5  # Of likelihood calls: the most that a kill can lose.
_SCHEMA = (
    "CREATE TABLE facts (scope TEXT, name TEXT, value TEXT, PRIMARY KEY (scope, name))",
    "CREATE TABLE evaluations (chain TEXT, point BLOB, log_likelihood REAL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class Journal:
    """A checkpoint file. It holds no connection, so it survives a fork."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._transaction() as db:
            [(application,)] = db.execute("PRAGMA application_id")
            [(version,)] = db.execute("PRAGMA user_version")
            if application == 0 and path.stat().st_size == 0:
                for statement in _SCHEMA:
                    db.execute(statement)
            elif application != APPLICATION_ID:
                raise self._foreign()
            elif version > FORMAT_VERSION:
                raise ValueError(
                    f"The checkpoint {path} has format {version}, from a later release of "
                    "pymc-mhext. Upgrade to read it."
                )

    def facts(self, scope: str) -> dict[str, str]:
        """What was noted about the step, or about one chain."""
        with self._transaction() as db:
            return dict(db.execute("SELECT name, value FROM facts WHERE scope = ?", (scope,)))

    def note(self, scope: str, facts: dict[str, str]) -> None:
        """Store facts, replacing any of the same name."""
        with self._transaction() as db:
            rows = [(scope, *fact) for fact in facts.items()]
            db.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", rows)

    def evaluations(self, chain: str) -> list[tuple[bytes, float]]:
        """A chain's points and values, in the order they were computed."""
        query = "SELECT point, log_likelihood FROM evaluations WHERE chain = ? ORDER BY rowid"
        with self._transaction() as db:
            rows = db.execute(query, (chain,))
            return [(point, math.nan if value is None else value) for point, value in rows]

    def spread(self, count: int) -> list[tuple[bytes, float]]:
        """Up to ``count`` points with finite values, from the latest back to the earliest."""
        query = (
            "SELECT point, log_likelihood FROM evaluations WHERE abs(log_likelihood) < 1e308 AND "
            "rowid <= max(1, ? * (SELECT max(rowid) FROM evaluations)) ORDER BY rowid DESC LIMIT 1"
        )
        with self._transaction() as db:
            found = [row for i in range(count) for row in db.execute(query, (1 - i / count,))]
        return list(dict(found).items())

    def is_empty(self) -> bool:
        """Whether there is no evaluation to lose."""
        with self._transaction() as db:
            return db.execute("SELECT 1 FROM evaluations LIMIT 1").fetchone() is None

    def append(self, rows: list[tuple[str, bytes, float]]) -> None:
        """Store evaluations, all of them or none."""
        with self._transaction() as db:
            db.executemany("INSERT INTO evaluations VALUES (?, ?, ?)", rows)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=120, isolation_level=None)) as db:
                db.execute("BEGIN IMMEDIATE")
                yield db
                db.execute("COMMIT")
        except sqlite3.OperationalError as error:
            raise OSError(
                f"Cannot use the checkpoint {self.path}: {error}. Check that its folder exists, "
                "is writable and has room on the disk. What it already holds is intact."
            ) from error
        except sqlite3.DatabaseError as error:
            raise self._foreign() from error

    def _foreign(self) -> ValueError:
        return ValueError(
            f"{self.path} is not a pymc-mhext checkpoint, or it is damaged. It was left as it is: "
            "give checkpoint= another path."
        )


class JournalWriter:
    """One chain's part of a journal. It saves in batches, since each commit waits for the disk."""

    def __init__(self, journal: Journal, chain: str) -> None:
        self._journal, self._chain = journal, chain
        self._rows: list[tuple[str, bytes, float]] = []
        self._seconds = 0.0

    def stored(self) -> list[tuple[bytes, float]]:
        """What earlier runs computed for this chain."""
        return self._journal.evaluations(self._chain)

    def add(self, point: bytes, value: float, seconds: float) -> None:
        """Keep a value that took this long to compute."""
        self._rows.append((self._chain, point, value))
        self._seconds += seconds
        if self._seconds > _UNSAVED_SECONDS:
            self.flush()

    def flush(self) -> None:
        """Save every value added so far."""
        rows, self._rows, self._seconds = self._rows, [], 0.0
        if rows:
            self._journal.append(rows)
