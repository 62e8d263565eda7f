"""The checkpoint file: an SQLite journal of every likelihood value that a run has computed.

A run is a function of its seed, so replaying those values resumes it exactly, and there is no
sampler state to store. docs/slow-likelihoods.md describes the format.
"""

import math
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pymc_mhext.target.likelihood import Evaluation

APPLICATION_ID = int.from_bytes(b"MHxt")
FORMAT_VERSION = 1
_UNSAVED_SECONDS = 0.25  # Of likelihood calls, or of waiting: about what a kill can lose.
# These two tables are made when needed. A release that does not know them can still read the rest.
_NOISE = "CREATE TABLE IF NOT EXISTS noise (evaluation INTEGER PRIMARY KEY, state TEXT)"
_OUTPUTS = (
    "CREATE TABLE IF NOT EXISTS outputs (keep TEXT, point BLOB, log_likelihood REAL, outputs BLOB, "
    "PRIMARY KEY (keep, point, log_likelihood))"
)
_SCHEMA = (
    "CREATE TABLE facts (scope TEXT, name TEXT, value TEXT, PRIMARY KEY (scope, name))",
    "CREATE TABLE evaluations (chain TEXT, point BLOB, log_likelihood REAL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

type _Row = tuple[str, bytes, float, str]
type _OutputRow = tuple[str, bytes, float, bytes]


class Journal:
    """A checkpoint file. It holds no connection, so it survives a fork."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._transaction(create=True) as db:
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

    def metadata(self, scope: str) -> dict[str, str]:
        """What was noted about the step, or about one chain."""
        with self._transaction() as db:
            return dict(db.execute("SELECT name, value FROM facts WHERE scope = ?", (scope,)))

    def note(self, scope: str, metadata: dict[str, str]) -> None:
        """Store entries, replacing any of the same name."""
        with self._transaction() as db:
            rows = [(scope, *entry) for entry in metadata.items()]
            db.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", rows)

    def evaluations(self, chain: str) -> list[tuple[bytes, float, str]]:
        """A chain's points, values and states of its noise, in the order they were computed."""
        query = (
            "SELECT rowid, point, log_likelihood FROM evaluations WHERE chain = ? ORDER BY rowid"
        )
        with self._transaction() as db:
            noisy = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'noise'").fetchall()
            noise = dict(db.execute("SELECT * FROM noise")) if noisy else {}
            rows = db.execute(query, (chain,))
            return [(point, _or_nan(value), noise.get(row, "")) for row, point, value in rows]

    def check_points(self) -> list[tuple[bytes, float]]:
        """Evaluations that would show a changed likelihood, the most telling first.

        They are the latest of each sort (finite, NaN and infinite), and the earliest finite one.
        """
        finite = "abs(log_likelihood) < 1e308"
        query = "SELECT point, log_likelihood FROM evaluations WHERE {} ORDER BY rowid {} LIMIT 1"
        sorts = [finite, "log_likelihood IS NULL", f"NOT {finite}"]
        queries = [*(query.format(sort, "DESC") for sort in sorts), query.format(finite, "ASC")]
        with self._transaction() as db:
            found = dict(row for query in queries for row in db.execute(query))
        return [(point, _or_nan(value)) for point, value in found.items()]

    def clear(self) -> None:
        """Remove all metadata and evaluations."""
        with self._transaction() as db:
            db.execute("DELETE FROM facts")
            db.execute("DELETE FROM evaluations")
            db.execute("DROP TABLE IF EXISTS outputs")
            db.execute("DROP TABLE IF EXISTS noise")

    def append(self, rows: list[_Row], outputs: list[_OutputRow]) -> None:
        """Store evaluations and their outputs, all of them or none."""
        with self._transaction() as db:
            for *row, noise in rows:
                number = db.execute("INSERT INTO evaluations VALUES (?, ?, ?)", row).lastrowid
                if noise:
                    db.execute(_NOISE)
                    db.execute("INSERT OR REPLACE INTO noise VALUES (?, ?)", (number, noise))
            if outputs:
                db.execute(_OUTPUTS)
                db.executemany("INSERT OR REPLACE INTO outputs VALUES (?, ?, ?, ?)", outputs)

    def outputs(self, keep: str, point: bytes, value: float) -> bytes:
        """The by-products of the call that gave this value. Empty if they were not stored."""
        query = "SELECT outputs FROM outputs WHERE keep = ? AND point = ? AND log_likelihood = ?"
        with self._transaction() as db:
            db.execute(_OUTPUTS)
            return b"".join(found for (found,) in db.execute(query, (keep, point, value)))

    @contextmanager
    def _transaction(self, create: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            if not (create or self.path.exists()):  # Connecting would leave an empty file.
                raise sqlite3.OperationalError("it has been removed")
            # By path, since SQLite refuses the URI of a file on a Windows network share.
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

    def __init__(self, journal: Journal, chain: str, keep: str) -> None:
        self._journal, self.chain, self._keep = journal, chain, keep
        self._outputs: list[_OutputRow] = []
        self._rows: list[_Row] = []
        self._seconds = 0.0
        self._saving = threading.Lock()
        self._timer: threading.Timer | None = None

    @property
    def due(self) -> bool:
        """Whether enough work is unsaved to be worth a commit."""
        return self._seconds > _UNSAVED_SECONDS

    def stored(self) -> list[tuple[bytes, float, str]]:
        """What earlier runs computed for this chain."""
        return self._journal.evaluations(self.chain)

    def outputs(self, point: bytes, value: float) -> bytes:
        """The by-products that an earlier run stored with this value, if any."""
        return self._journal.outputs(self._keep, point, value)

    def add_outputs(self, point: bytes, value: float, outputs: bytes) -> None:
        """Keep by-products, unless no chain could accept their point."""
        if outputs and math.isfinite(value):
            self._outputs.append((self._keep, point, value, outputs))

    def add(self, point: bytes, evaluation: Evaluation, seconds: float) -> None:
        """Keep a value that took this long to compute. It is saved soon even if never flushed."""
        value, outputs, noise = evaluation
        self.add_outputs(point, value, outputs)  # First, so that no value is saved without them.
        self._rows.append((self.chain, point, value, noise))
        self._seconds += seconds
        if self._timer is None:
            # PyMC tells a step nothing when a run ends early outside it.
            self._timer = timer = threading.Timer(2 * _UNSAVED_SECONDS, self._flush_unasked)
            timer.start()

    def flush(self) -> None:
        """Save every value added so far."""
        with self._saving:
            timer, self._timer = self._timer, None
            if timer is not None:
                timer.cancel()
            rows, outputs, seconds = self._rows.copy(), self._outputs.copy(), self._seconds
            if rows or outputs:
                self._journal.append(rows, outputs)
                del self._rows[: len(rows)], self._outputs[: len(outputs)]
                self._seconds -= seconds

    def _flush_unasked(self) -> None:
        # The rows stay, so the chain's own next flush meets the error and raises it.
        with suppress(OSError, ValueError):
            self.flush()


def _or_nan(value: float | None) -> float:
    """SQLite stores a NaN as NULL."""
    return math.nan if value is None else value
