"""The lists of a policy as files spell them: words, tagged entries such as `{id = 13}`, and word lists."""

import contextlib
import math
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safedecode._errors import PolicyError, SafeDecodeError
from safedecode._policy import checks
from safedecode._policy.checks import Entry
from safedecode._policy.file_formats import TOKEN_ID, Keys, whole
from safedecode._policy.policy import OPTIONS
from safedecode._text_files import read_text

MAX_FILE_BYTES = 16 << 20
_TOKEN_TAGS = ("text", "id", "pattern", "file")
TAGS = {"exempt": _TOKEN_TAGS, "penalize": _TOKEN_TAGS, "logit_bias": _TOKEN_TAGS, "stopwords": ("text", "file")}
WEIGHTS = {"exempt": "share", "logit_bias": "bias"}
PATTERN_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
BAN = "-inf"  # JSON has no number for it
_CONTROL = re.compile("[\x00-\x1f\x7f]")


class MisplacedError(PolicyError):
    """A fault, with the keys that lead to it."""

    keys: Keys = ()


@contextlib.contextmanager
def at(*keys: str | int) -> Iterator[None]:
    """Note, on any fault inside, that it lies under these keys."""
    try:
        yield
    except SafeDecodeError as error:
        placed = MisplacedError(str(error))
        placed.keys = (*keys, *getattr(error, "keys", ()))
        raise placed from None


def read_entries(option: str, value: Any, folder: Path | None) -> list[Entry] | dict[Entry, Any]:
    """A list or table from a file, as the value that `Policy` takes."""
    listed: list[Entry] = []
    found: dict[Entry, Any] = {}
    for keys, item in _items(option, value):
        with at(*keys):
            weight, entries = _read_item(option, item, folder)
            for entry in entries:
                if found.setdefault(entry, weight) != weight:
                    raise PolicyError(f"{option} gives {entry!r:.80} two values of {WEIGHTS[option]}")
            listed += entries
            if len(listed) > checks.MAX_ENTRIES:
                raise PolicyError(f"{option} may hold at most {checks.MAX_ENTRIES:,} entries")
    if option == "logit_bias" or value == {} or any(weight is not None for weight in found.values()):
        return {entry: 1.0 if weight is None else weight for entry, weight in found.items()}
    return listed


def _items(option: str, value: Any) -> Iterator[tuple[Keys, Any]]:
    if isinstance(value, list | tuple):
        yield from (((index,), item) for index, item in enumerate(value))
    elif not isinstance(value, Mapping):
        checks.refuse(option, 'a list, or {file = "words.txt"}', value)
    elif any(isinstance(value.get(tag), str) and value[tag] != BAN for tag in ("text", "pattern", "file")):
        yield (), value
    elif option not in WEIGHTS or "id" in value:
        checks.refuse(option, 'a list, such as ["word", {id = 13}]', value)
    else:
        for word, weight in value.items():
            if not isinstance(word, str) or TOKEN_ID.fullmatch(word):
                with at(word):
                    raise _ambiguous(option, word)
            yield (word,), {"text": word, WEIGHTS[option]: weight}


def _ambiguous(option: str, number: object) -> PolicyError:
    weight = ", bias = ..." if option == "logit_bias" else ""
    as_id = f"{{id = {number}{weight}}} for a token id, or " if "id" in TAGS[option] else ""
    return PolicyError(f'{option}: {number} is ambiguous; write {as_id}{{text = "{number}"{weight}}} for the text')


def _read_item(option: str, item: Any, folder: Path | None) -> tuple[Any, list[Entry]]:
    """One item's weight, if it has any, and the entries that it stands for."""
    if type(item) is int:
        raise _ambiguous(option, item)
    table = item if isinstance(item, Mapping) else {"text": item}
    known = [*TAGS[option], *(["flags"] if "pattern" in table else []), *filter(None, [WEIGHTS.get(option)])]
    for key in table:
        if key not in known:
            with at(key):
                raise PolicyError(f"{option}: {checks.unknown_name('key', key, known)}")
    tags = [tag for tag in TAGS[option] if tag in table]
    if len(tags) != 1:
        checks.refuse(f"each entry of {option}", f"a word, or a table with one of {', '.join(TAGS[option])}", item)
    entries = _read_tag(option, tags[0], table, folder)
    return _read_weight(option, table), entries


def _read_weight(option: str, table: Mapping[str, Any]) -> float | None:
    weight = table.get(WEIGHTS.get(option, ""))
    if weight is None:
        if option == "logit_bias":
            checks.refuse("each entry of logit_bias", 'given a bias, as in {text = "word", bias = -2}', dict(table))
        return None
    name = next(str(table[tag])[:80] for tag in TAGS[option] if tag in table)
    return float(OPTIONS[option]["check"](option, {name: -math.inf if weight == BAN else weight})[name])


def _read_tag(option: str, tag: str, table: Mapping[str, Any], folder: Path | None) -> list[Entry]:
    value = table[tag]
    if tag == "id":
        return [checks.Integer(0)(f"a token id in {option}", whole(value))]
    (text,) = checks.words(option, [value])
    if tag == "pattern":
        return [_compile(option, text, table.get("flags", ""))]
    if tag == "text":
        return [text]
    if folder is None:
        raise PolicyError(f"{option}: a word list cannot be read from a file here; give its words")
    return [*read_words(option, folder / text)]


def _compile(option: str, pattern: str, letters: Any) -> re.Pattern[str]:
    if not isinstance(letters, str) or not PATTERN_FLAGS.keys() >= set(letters):
        checks.refuse(f"the flags of a pattern in {option}", f"letters from {''.join(PATTERN_FLAGS)!r}", letters)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return re.compile(pattern, sum(PATTERN_FLAGS[letter] for letter in set(letters)))
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise PolicyError(f"{option}: {pattern!r:.80} is not a regular expression: {error}") from None


def read_words(option: str, path: Path) -> Iterator[str]:
    """A word or phrase on each line. Blank lines, and comments that begin with `# `, are skipped."""
    # Models write composed characters, whichever form the list's editor saved.
    text = unicodedata.normalize("NFC", read_text(path, limit=MAX_FILE_BYTES))
    for number, line in enumerate(text.split("\n"), 1):
        words = line.replace("\u200b", "").split()
        if control := _CONTROL.search(" ".join(words)):
            raise PolicyError(f"{path}, line {number}: a word cannot hold the control character {control[0]!r}")
        if words and words[0] != "#":
            try:
                yield from checks.words(option, [" ".join(words)])
            except PolicyError as error:
                raise PolicyError(f"{path}, line {number}: {error}") from None


def write_entries(option: str, value: Any) -> Any:
    if isinstance(value, Mapping) and not value:
        return {}
    if not isinstance(value, Mapping):
        return [entry if isinstance(entry, str) else _tagged(entry) for entry in value]
    return [
        _tagged(entry) | {WEIGHTS[option]: BAN if weight == -math.inf else weight} for entry, weight in value.items()
    ]


def _tagged(entry: Entry) -> dict[str, Any]:
    if not isinstance(entry, re.Pattern):
        return {"id" if isinstance(entry, int) else "text": entry}
    letters = "".join(letter for letter, flag in PATTERN_FLAGS.items() if entry.flags & flag)
    return {"pattern": entry.pattern} | ({"flags": letters} if letters else {})
