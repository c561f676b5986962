"""The output of `safedecode batch`, which is also its only record of how far it got.

Rows are appended in order, and each carries the run's fingerprint: a digest of the input and one of the settings.
However a run ends, the file therefore holds its first rows and at most one torn line, which the next run drops.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, Self

from safedecode._base import SafeDecodeError
from safedecode._base.text_files import describe
from safedecode._policy import Policy, to_data
from safedecode._schema import Schema
from .input_rows import Line
from .messages import json_line
from .settings import Settings

_ROW_START = b'{"line": '
_SYNC_SECONDS = 1.0
# A fingerprint holds a preset's values, not its name. These are the first release's, with which its results go on.
EARLIER_DEFAULT = Policy(frequency_penalty=0.2, presence_penalty=0.2)
_EARLIER_PRESETS: dict[object, Policy] = {
    "chat": Policy(repetition_penalty=1.1, frequency_penalty=0.2, count_prompt="assistant", window=1024),
    "creative": Policy(
        repetition_penalty=1.05, frequency_penalty=0.3, presence_penalty=0.3, count_prompt="assistant", window=1024
    ),
    "technical": Policy(repetition_penalty=1.15, window=256),
    "summary": Policy(repetition_penalty=1.1, frequency_penalty=0.2),
    "code": Policy(repetition_penalty=1.05),
    "json": Policy(frequency_penalty=0.1, presence_penalty=0.1),
    "faithful": Policy(repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0, loop_exit="close"),
}


class Output:
    """`rows` have been written. `errors`, `invalid`, `guarded` and `forced` count those that the user should see to."""

    def __init__(self, path: Path, fingerprints: Sequence[str], lines: Sequence[Line], *, overwrite: bool) -> None:
        if path.exists() and not path.is_file():
            raise SafeDecodeError(f"cannot write {path}: the output must be a regular file, so that it can be resumed")
        self.rows = self.errors = self.invalid = self.guarded = self.forced = 0
        self.first_error = ""
        self.is_of_first_release = False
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
        self.forced += bool(row.get("changes") or row.get("forced"))
        self.is_of_first_release |= "text" in row and "token_ids" not in row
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


def fingerprints(lines: Iterable[Line], settings: Settings) -> dict[str, Settings]:
    """Each one that this command may go on from, with the settings for that. The first is for a new output.

    How the input was saved, the device, and how the model's folder is spelt play no part.
    """
    earlier = tuple(each._replace(preset=_EARLIER_PRESETS.get(each.preset, each.preset)) for each in settings.sources)
    source = input_digest(lines)
    found: dict[str, Settings] = {}
    for version in (settings, replace(settings, sources=earlier)):
        rest = [version.system, to_data(version.policy), version.decoding, version.guide]
        for model in _spellings(settings.model):
            options = json.dumps([model, *rest], sort_keys=True, default=_class_name)
            found.setdefault(f"{source}-{_digest([options])}", version)
    return found


def _class_name(kind: Any) -> list[str]:
    return [repr(kind).partition(" at 0x")[0], Schema.parse(kind).json_schema]


def input_digest(lines: Iterable[Line]) -> str:
    return _digest(line.text for line in lines)


def _spellings(model: str) -> list[str]:
    if not os.path.exists(model):
        return [model]
    paths = [os.path.normpath(model), os.path.abspath(model), os.path.realpath(model)]
    if os.path.splitdrive(paths[1])[0] == os.path.splitdrive(os.getcwd())[0]:
        paths += [os.path.relpath(model), os.path.join(os.curdir, os.path.relpath(model))]
    return [*paths, *(path + end for path in paths for end in (os.sep, "/")), model]


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for text in texts:
        digest.update(text.encode(errors="surrogatepass") + b"\n")
    return digest.hexdigest()
