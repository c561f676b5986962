"""Between a policy file and the keywords of `Policy`. Its lists hold words, tagged entries and word lists."""

import math
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, with_config
from typing_extensions import TypedDict

from safedecode._base import PolicyError, SafeDecodeError
from safedecode._base.text_files import read_text, write_text
from safedecode._reading import MODES
from . import checks
from .checks import TOKEN_ID, Entry, Word
from .file_formats import MAX_FILE_LENGTH, format_of, whole
from .parse_errors import faults_in

VERSION = 1
_HEADER = ("$schema", "version", "preset")

TAG_KEYS = ("text", "id", "pattern", "file")  # an entry has exactly one
BAN = "-inf"  # JSON has no number for it
_PATTERN_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "m": re.MULTILINE, "s": re.DOTALL, "x": re.VERBOSE}
_LETTERS = "".join(_PATTERN_FLAGS)
_CONTROL = re.compile("[\x00-\x1f\x7f]")

SpeltBias = Annotated[
    checks.Signed | Literal["-inf"],
    BeforeValidator(lambda bias: BAN if bias == -math.inf else bias),
    checks.wanted(f"a number from {-checks.LARGEST:g} to {checks.LARGEST:g}, or -inf to ban"),
]
_closed = with_config(ConfigDict(strict=True, extra="forbid"))


def read(path: Path) -> Any:
    file_format = format_of(path)
    try:
        text = read_text(path, limit=file_format.limit)
    except SafeDecodeError as error:
        raise PolicyError(str(error)) from None
    if not text.strip():
        raise PolicyError(f"{path} is empty; a policy that sets nothing still has version = {VERSION}")
    with faults_in(path, text):
        return file_format.parse(text)


def write(path: Path, data: Mapping[str, Any]) -> None:
    file_format = format_of(path)
    text = file_format.write({"version": VERSION, **data})
    if len(text) > file_format.limit:
        raise PolicyError(f"{path} would be longer than the {file_format.limit:,} characters that can be loaded")
    with faults_in(path):
        file_format.check_size(text)
    write_text(path, text)


def read_options(data: Any, known: Collection[str], folder: Path | None) -> tuple[str | None, dict[str, Any]]:
    """The preset that a parsed file names, and its other options as `Policy` takes them."""
    if not isinstance(data, Mapping):
        checks.refuse("a policy", "a table of options", data)
    # First, since a later version may have keys that this one does not know.
    version = data.get("version", VERSION)
    if isinstance(version, bool) or version not in (VERSION, str(VERSION)):
        checks.refuse("version", f"{VERSION}, the only format that this release reads", version)
    if mode := next((mode for mode in MODES if mode in data), None):
        raise PolicyError(f"unknown key {mode!r}; a section for one mode is called 'modes.{mode}'")
    checks.require_known("key", data, [*_HEADER, *known])
    options = _read_section({key: value for key, value in data.items() if key not in _HEADER}, "", folder)
    if isinstance(modes := options.get("modes"), Mapping):
        checks.require_known("mode", modes, MODES, "modes")
        options["modes"] = {mode: _read_section(modes[mode], f"modes.{mode}.", folder) for mode in modes}
    return data.get("preset"), options


def _read_section(section: Any, prefix: str, folder: Path | None) -> Any:
    if not isinstance(section, Mapping):
        return {} if section is None else section
    return {
        name: _read_entries(name, prefix + name, value, folder)
        if name in ENTRY_OPTIONS and value is not None
        else whole(value)
        for name, value in section.items()
    }


def write_value(name: str, value: Any) -> Any:
    if name in ENTRY_OPTIONS:
        return _write_entries(name, value)
    if isinstance(value, Mapping):
        return {key: list(taken) for key, taken in value.items()}
    return list(value) if isinstance(value, tuple) else value


@_closed
class WordEntry(TypedDict, total=False):
    text: Annotated[Word, Field(description="A word or phrase.")]
    file: Annotated[Word, Field(description="A word list, one entry a line, found from this file's folder.")]


@_closed
class TokenEntry(WordEntry, total=False):
    id: Annotated[checks.TokenId, BeforeValidator(whole), Field(description="A token id.")]
    pattern: Annotated[Word, Field(description="A Python regular expression, searched for in each token's text.")]
    flags: Annotated[str, Field(pattern=f"^[{_LETTERS}]*$"), checks.wanted(f"letters from {_LETTERS!r}")]


@_closed
class ExemptEntry(TokenEntry, total=False):
    share: Annotated[checks.Share | None, Field(description="How much of the penalty is waived.")]


@_closed
class BiasEntry(TokenEntry):
    bias: SpeltBias


ENTRY_OPTIONS = {"exempt": ExemptEntry, "penalize": TokenEntry, "logit_bias": BiasEntry, "stopwords": WordEntry}
WEIGHT_KEYS = {"exempt": "share", "logit_bias": "bias"}


def _read_entries(option: str, path: str, value: Any, folder: Path | None) -> list[Entry] | dict[Entry, Any]:
    """A list or table from a file, as the value that `Policy` takes."""
    listed: list[Entry] = []
    weights: dict[Entry, Any] = {}
    for place, item in _items(option, path, value):
        table = _checked_table(option, place, item)
        weight = table.get(WEIGHT_KEYS.get(option))
        weight = -math.inf if weight == BAN else weight
        for entry in _entries_of(place, table, folder):
            if weights.setdefault(entry, weight) != weight:
                raise PolicyError(f"{path} gives {checks.quote(entry)} two values of {WEIGHT_KEYS[option]}")
            listed.append(entry)
            if len(listed) > checks.MAX_ENTRIES:
                raise PolicyError(f"{path} may hold at most {checks.MAX_ENTRIES:,} entries")
    if option == "logit_bias" or value == {} or any(weight is not None for weight in weights.values()):
        return {entry: 1.0 if weight is None else weight for entry, weight in weights.items()}
    return listed


def _items(option: str, path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each item and its path, from a list, a lone tagged entry, or the short form `{word = weight}`."""
    if isinstance(value, list | tuple):
        yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
    elif not isinstance(value, Mapping):
        checks.refuse(path, 'a list, or {file = "words.txt"}', value)
    elif any(isinstance(value.get(tag), str) and value[tag] != BAN for tag in ("text", "pattern", "file")):
        yield path, value
    elif option not in WEIGHT_KEYS or "id" in value:
        checks.refuse(path, 'a list, such as ["word", {id = 13}]', value)
    else:
        for word, weight in value.items():
            if not isinstance(word, str) or TOKEN_ID.fullmatch(word):
                raise _ambiguous(option, path, word if isinstance(word, str) else checks.quote(word))
            yield checks.path_to(path, word), {"text": word, WEIGHT_KEYS[option]: weight}


def _ambiguous(option: str, path: str, number: str) -> PolicyError:
    weight = ", bias = ..." if option == "logit_bias" else ""
    as_id = "" if option == "stopwords" else f"{{id = {number}{weight}}} for a token id, or "
    return PolicyError(f'{path}: {number} is ambiguous; write {as_id}{{text = "{number}"{weight}}} for the text')


def _checked_table(option: str, path: str, item: Any) -> Any:
    if type(item) is int:
        raise _ambiguous(option, path, checks.quote(item))
    table = dict(item) if isinstance(item, Mapping) else {"text": checks.check(Word, path, item)}
    keys = ENTRY_OPTIONS[option].__annotations__
    checks.require_known("key", table, keys, path)
    if len(table.keys() & TAG_KEYS) != 1 or ("flags" in table and "pattern" not in table):
        checks.refuse(path, f"a word, or a table with one of {', '.join(tag for tag in TAG_KEYS if tag in keys)}", item)
    if option == "logit_bias" and "bias" not in table:
        checks.refuse(path, 'given a bias, as in {text = "word", bias = -2}', item)
    return checks.check(ENTRY_OPTIONS[option], path, table)


def _entries_of(path: str, table: Mapping[str, Any], folder: Path | None) -> list[Entry]:
    if "pattern" in table:
        return [_compile(path, table["pattern"], table.get("flags", ""))]
    if "file" not in table:
        return [table["id"] if "id" in table else table["text"]]
    if folder is None:
        raise PolicyError(f"{path}: a word list cannot be read from a file here; give its words")
    try:
        return [*read_words(folder / table["file"])]
    except SafeDecodeError as error:
        raise PolicyError(f"{path}: {error}") from None


def _compile(path: str, pattern: str, letters: str) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return re.compile(pattern, sum(_PATTERN_FLAGS[letter] for letter in set(letters)))
    except (re.error, OverflowError, RecursionError, ValueError) as error:
        raise PolicyError(f"{path}: {checks.quote(pattern)} is not a regular expression: {error}") from None


def read_words(path: Path) -> Iterator[str]:
    """A word or phrase on each line. Blank lines, and comments that begin with `# `, are skipped."""
    # Models write composed characters, whichever form the list's editor saved.
    text = unicodedata.normalize("NFC", read_text(path, limit=MAX_FILE_LENGTH))
    lines = text.replace("\u200b", "").replace("\ufeff", "").split("\n")
    if len(lines) - lines.count("") > 2 * checks.MAX_ENTRIES:  # allows for a comment on each
        raise PolicyError(f"{path} may hold at most {checks.MAX_ENTRIES:,} entries")
    for number, line in enumerate(lines, 1):
        words = line.split()
        entry = " ".join(words)
        if control := _CONTROL.search(entry):
            raise PolicyError(f"{path}, line {number}: a word cannot hold the control character {control[0]!r}")
        if words and words[0] != "#":
            yield checks.check(Word, f"{path}, line {number}: an entry", entry)


def _write_entries(option: str, value: Any) -> Any:
    if isinstance(value, Mapping) and not value:
        return {}
    if not isinstance(value, Mapping):
        return [entry if isinstance(entry, str) else _tagged(entry) for entry in value]
    return [
        _tagged(entry) | {WEIGHT_KEYS[option]: BAN if weight == -math.inf else weight}
        for entry, weight in value.items()
    ]


def _tagged(entry: Entry) -> dict[str, Any]:
    if not isinstance(entry, re.Pattern):
        return {"id" if isinstance(entry, int) else "text": entry}
    letters = "".join(letter for letter, flag in _PATTERN_FLAGS.items() if entry.flags & flag)
    return {"pattern": entry.pattern} | ({"flags": letters} if letters else {})
