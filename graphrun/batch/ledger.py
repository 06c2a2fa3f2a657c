"""A batch's inputs, results and failures. They are kept in SQLite, so that memory stays flat."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from graphrun.errors import GraphrunError

FILE_NAME = ".graphrun-batch.db"

# Names are bytes, as a file's name need not be valid text. `results` has each file that a batch
# has made or begun, and `sources` the path of its input, which records from 0.1 lack.
_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA temp_store = FILE;
CREATE TABLE IF NOT EXISTS results (name BLOB PRIMARY KEY, stamp BLOB) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS sources (result BLOB PRIMARY KEY, input BLOB) WITHOUT ROWID;
CREATE TEMP TABLE targets (name BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TEMP TABLE inputs (name BLOB PRIMARY KEY, stem BLOB) WITHOUT ROWID;
CREATE TEMP TABLE claims (folded BLOB, name BLOB, PRIMARY KEY (folded, name)) WITHOUT ROWID;
CREATE TEMP TABLE failures (name BLOB PRIMARY KEY, cause BLOB) WITHOUT ROWID;
"""


@contextmanager
def ledger_in(folder: Path) -> Iterator["Ledger"]:
    """Open the ledger of an output folder, and lock out other batches meanwhile."""
    path = folder / FILE_NAME
    try:
        with closing(sqlite3.connect(path, timeout=0, isolation_level=None)) as database:
            database.executescript(_SCHEMA)
            yield Ledger(database)
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise GraphrunError(f"another batch is writing to {str(folder)!r}.") from None
        damaged = error.sqlite_errorcode in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)
        way_out = "Choose another folder" if damaged else "Check that the folder can be written"
        raise GraphrunError(f"cannot use {str(path)!r}: {error}. {way_out}.") from None


class Ledger:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    def list_inputs(self, inputs: Iterable[tuple[str, str]]) -> int:
        """Record each input's name and stem, and return their count."""
        count = 0
        self._execute("BEGIN")
        for name, stem in inputs:
            count += 1
            key = os.fsencode(name)
            self._execute("INSERT INTO inputs VALUES (?, ?)", (key, os.fsencode(stem)))
            for claim in {_case_folded(name), _case_folded(stem)}:
                self._execute("INSERT INTO claims VALUES (?, ?)", (claim, key))
        self._execute("COMMIT")
        return count

    def inputs(self) -> Iterator[tuple[str, str]]:
        """Each input's name and its result's stem, which is the whole name if stems would clash."""
        for row in self._execute("SELECT name, stem FROM inputs ORDER BY name"):
            name, stem = map(os.fsdecode, row)
            query = "SELECT 1 FROM claims WHERE folded = ? AND name != ?"
            clashes = self._execute(query, (_case_folded(stem), row[0])).fetchone()
            yield name, name if clashes else stem

    def stamp(self, result: str) -> bytes | None:
        query = "SELECT stamp FROM results WHERE name = ?"
        row = self._execute(query, (os.fsencode(result),)).fetchone()
        return row[0] if row else None

    def add_result(self, result: str, stamp: bytes) -> None:
        self._execute("REPLACE INTO results VALUES (?, ?)", (os.fsencode(result), stamp))

    def add_target(self, result: str) -> None:
        """Record the name of a result that this run will write or keep."""
        self._execute("INSERT INTO targets VALUES (?)", (os.fsencode(result),))

    def begin_result(self, result: str, source: str) -> None:
        """Claim a name before its file is written, so that a crash leaves none unrecorded."""
        self.add_result(result, b"")
        self._execute(
            "REPLACE INTO sources VALUES (?, ?)", tuple(map(os.fsencode, (result, source)))
        )

    def forget_result(self, result: str) -> None:
        self._execute("DELETE FROM results WHERE name = ?", (os.fsencode(result),))
        self._execute("DELETE FROM sources WHERE result = ?", (os.fsencode(result),))

    def other_results(self) -> Iterator[tuple[str, bytes, str]]:
        """The name, stamp and input path of each recorded result that is no target of this run."""
        self._execute(
            "CREATE TEMP TABLE others AS SELECT name, stamp, input FROM results LEFT JOIN sources "
            "ON name = result WHERE name NOT IN targets"
        )
        for name, stamp, source in self._execute("SELECT * FROM others"):
            yield os.fsdecode(name), stamp, os.fsdecode(source or b"")

    def has_input_called(self, stem: str) -> bool:
        query = "SELECT 1 FROM claims WHERE folded = ?"
        return bool(self._execute(query, (_case_folded(stem),)).fetchone())

    def add_failure(self, name: str, cause: str) -> None:
        row = os.fsencode(name), cause.encode(errors="backslashreplace")
        self._execute("INSERT INTO failures VALUES (?, ?)", row)

    def failures(self) -> Iterator[tuple[str, str]]:
        for name, cause in self._execute("SELECT name, cause FROM failures ORDER BY name"):
            yield os.fsdecode(name), cause.decode()


def _case_folded(name: str) -> bytes:
    """Fold a name's case, as some file systems do."""
    return os.fsencode(name.casefold())
