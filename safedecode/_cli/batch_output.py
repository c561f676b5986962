"""The output of `safedecode batch`, which is also its only record of how far it got.

Rows are appended in order, and each carries the run's fingerprint. However a run ends, the file therefore holds
its first rows and at most one torn line, which the next run drops.
"""

import json
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from safedecode._base.errors import SafeDecodeError
from safedecode._base.text_files import describe
from safedecode._cli.input_rows import Line
from safedecode._cli.messages import json_line

_ROW_START = b'{"line": '
_SYNC_SECONDS = 1.0


class Output:
    """`rows` have been written. `errors`, `invalid`, `guarded` and `forced` count those that the user should see to."""

    def __init__(self, path: Path, fingerprints: Sequence[str], lines: Sequence[Line], *, overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise SafeDecodeError(f"cannot write {path}: the output must be a regular file, so that it can be resumed")
        self.rows = self.errors = self.invalid = self.guarded = self.forced = 0
        self.first_error = ""
        self.fingerprint = fingerprints[0]  # or whichever of them the rows in the file have
        self._path, self._fingerprints, self._is_new = path, fingerprints, not path.exists()
        self._size = 0  # of the rows that are kept
        self._lacks_newline = self._has_begun = False
        self._synced = time.monotonic()
        self._file = path.open("a+b", buffering=0)
        try:
            self._lock()
            if not overwrite:
                self._resume(lines)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        with self._file:
            if not failure:
                self.write([])
                os.fsync(self._file.fileno())
            elif self._is_new and not self._has_begun:
                self._path.unlink(missing_ok=True)

    def write(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Nothing in the file changes before the first call, so a run that cannot start loses nothing."""
        try:
            if not self._has_begun:
                self._has_begun = True
                self._file.truncate(self._size)
                self._append(b"\n" * self._lacks_newline)
            for row in rows:
                self._append(json_line({**row, "run": self.fingerprint}).encode() + b"\n")
                self._count(row)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            cause = f"cannot write {self._path}: {describe(error)}"
            raise SafeDecodeError(f"{cause}; {self.rows:,} rows are safe, and the same command resumes") from None

    def _append(self, data: bytes) -> None:
        while data:  # a disk that is filling up takes a part
            data = data[self._file.write(data) :]

    def _count(self, row: Mapping[str, Any]) -> None:
        self.rows += 1
        self.invalid += row.get("valid") is False
        self.guarded += bool(row.get("loops"))
        self.forced += bool(row.get("forced"))
        if "error" in row:
            self.errors += 1
            self.first_error = self.first_error or f"line {row['line']}: {row['error']}"

    def _lock(self) -> None:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise SafeDecodeError(f"another run is writing {self._path}") from None
            except OSError:
                return  # some network file systems have no locks

    def _resume(self, lines: Sequence[Line]) -> None:
        with self._path.open("rb") as file:
            for number, raw in enumerate(file, 1):
                if raw.strip():
                    row = _parsed(raw)
                    if row is None and _is_torn(raw):
                        return
                    self._check(row, number, lines)
                self._size += len(raw)
                self._lacks_newline = not raw.endswith(b"\n")

    def _check(self, row: Any, number: int, lines: Sequence[Line]) -> None:
        if not isinstance(row, dict) or not isinstance(row.get("run"), str):
            self._refuse(f"its line {number} is not a row that this command wrote")
        if row["run"].partition("-")[0] != self.fingerprint.partition("-")[0]:
            self._refuse("it is the output of different input")
        if row["run"] not in self._fingerprints:
            self._refuse("it was made with another model or other options")
        self.fingerprint = row["run"]
        if self.rows == len(lines) or row.get("line") != lines[self.rows].number:
            self._refuse(f"its line {number} is out of step with the input: lines were added or removed in one of them")
        self._count(row)

    def _refuse(self, why: str) -> NoReturn:
        raise SafeDecodeError(f"cannot resume {self._path}: {why}; choose another file, or give --overwrite")


def _parsed(raw: bytes) -> Any:
    try:
        return json.loads(raw)
    except (ValueError, RecursionError):
        return None


def _is_torn(raw: bytes) -> bool:
    """Whether this is the start of a row, and the file's end. After a power cut, zeros may follow it."""
    return not raw.endswith(b"\n") and _ROW_START.startswith(raw.rstrip(b"\0")[: len(_ROW_START)])
