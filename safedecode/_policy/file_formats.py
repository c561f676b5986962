"""TOML, JSON and YAML: text to plain data and back."""

import contextlib
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
import yaml

from safedecode._base import PolicyError, SafeDecodeError
from .checks import quote

# In characters: enough for the longest list, with a weight for each entry. YAML spells it shorter, and is slow to read.
MAX_FILE_LENGTH = 8_000_000
_MAX_YAML_LENGTH = 4_000_000
_MAX_SEPARATORS = 400_000  # the parsers of TOML and YAML take seconds over this many values
_LONGEST_CAUSE = 200  # a parser's message may quote the file

TOKEN_ID = re.compile("0|[1-9][0-9]{0,9}")  # text that could as well be one
# tomllib's work grows with the square of a key's parts. A policy's keys have four at most.
_LONG_TOML_KEY = re.compile(
    r"""(?:^|[{,])[ \t\[]*+(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){32}""", re.MULTILINE
)
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+(e[-+]\d+)?)?")
_YAML_TEXT_KEYS = ("text", "pattern", "flags", "file")
_YAML_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_YAML_OCTAL = re.compile(r"[-+]?0[0-9_]+")


class ParseError(SafeDecodeError):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause[:_LONGEST_CAUSE])
        self.line = line


@contextlib.contextmanager
def faults_in(source: str | os.PathLike[str], text: str = "") -> Iterator[None]:
    """Put a file's name before any fault inside, and the line where its parser gave one."""
    try:
        yield
    except SafeDecodeError as error:
        if not (line := getattr(error, "line", None)):
            raise PolicyError(f"{source}: {error}") from None
        # Quoted, the line shows a stray no-break space or tab for what it is.
        excerpt = "".join(text.split("\n")[line - 1 : line]).strip(" ")
        raise PolicyError(f"{source}, line {line}: {error}" + (f", in {quote(excerpt)}" if excerpt else "")) from None


class FileFormat(NamedTuple):
    name: str
    read: Callable[[str], Any]
    write: Callable[[dict[str, Any]], str]
    limit: int = MAX_FILE_LENGTH

    def check_size(self, text: str) -> None:
        if self is not JSON and text.count("\n") + text.count(",") > _MAX_SEPARATORS:
            raise PolicyError(f"{self.name} may have {_MAX_SEPARATORS:,} lines and commas in all; use JSON")

    def parse(self, text: str) -> Any:
        self.check_size(text)
        try:
            return self.read(text)
        except ParseError as error:
            cause = str(error)
            line = error.line
        except RecursionError:
            cause = "it is nested too deeply"
            line = None
        except (ValueError, OverflowError) as error:  # such as a number of thousands of digits
            cause = str(error).partition(";")[0]
            line = None
        raise ParseError(f"not valid {self.name}: {cause}", line)


def _read_toml(text: str) -> Any:
    if found := _LONG_TOML_KEY.search(text):
        raise ParseError("a dotted key has too many parts", text.count("\n", 0, found.end()) + 1)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).rpartition(" (at ")
        line = re.match(r"line (\d+)", place)
        raise ParseError(cause, int(line[1]) if line else text.rstrip().count("\n") + 1) from None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ParseError(f"the key {quote(key)} is given twice")
    return table


def _read_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        raise ParseError(f"{error.msg.removesuffix(' at')} at column {error.colno}", error.lineno) from None


class _YamlLoader(yaml.SafeLoader):
    """Words stay words: to plain YAML, the `no`, `on` and `null` of a word list would be something else."""

    def construct_sequence(self, node: Any, deep: bool = False) -> Any:
        number = getattr(node, "number", TOKEN_ID)
        for item in node.value if isinstance(node, yaml.SequenceNode) else ():
            if isinstance(item.value, str) and item.value and not number.fullmatch(item.value):
                self._keep_as_text(item)
        return super().construct_sequence(node, deep)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode) or key.tag.endswith(":merge"):
                continue
            if key.value in seen:
                raise ParseError(f"the key {quote(key.value)} is given twice", key.start_mark.line + 1)
            seen.add(key.value)
            self._keep_as_text(key)
            if key.value[:1] in ("", "/"):  # a pointer of `vary`, at which any number may have been taken
                value.number = _DECIMAL
            if key.value in _YAML_TEXT_KEYS and value.value != "" and not value.tag.endswith((":int", ":float")):
                self._keep_as_text(value)
            elif isinstance(value, yaml.ScalarNode) and value.style is None:
                self._read_as_decimal(value)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: Any) -> None:
        """`<<` may name one table many times, and tables that do so may name each other: keep each key once."""
        super().flatten_mapping(node)
        node.value = list({_node_key(key): (key, value) for key, value in node.value}.values())

    @staticmethod
    def _keep_as_text(node: yaml.Node) -> None:
        if isinstance(node, yaml.ScalarNode) and node.tag.startswith("tag:yaml.org"):
            node.tag = "tag:yaml.org,2002:str"

    @staticmethod
    def _read_as_decimal(node: yaml.ScalarNode) -> None:
        """As YAML 1.2 does. PyYAML would take `1e-3` for text, `0100` for 64 and `1:30` for 90."""
        if _YAML_EXPONENT.fullmatch(node.value):
            node.tag = "tag:yaml.org,2002:float"
        elif _YAML_OCTAL.fullmatch(node.value):
            node.tag, node.value = "tag:yaml.org,2002:int", str(int(node.value.replace("_", "")))
        elif ":" in node.value:
            node.tag = "tag:yaml.org,2002:str"


def _node_key(node: yaml.Node) -> object:
    return node.value if isinstance(node, yaml.ScalarNode) else id(node)


def _read_yaml(text: str) -> Any:
    try:
        documents = [document for document in yaml.load_all(text, _YamlLoader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise ParseError(str(error.problem), error.problem_mark.line + 1 if error.problem_mark else None) from None
    except yaml.reader.ReaderError as error:
        raise ParseError(str(error.reason), text.count("\n", 0, error.position) + 1) from None
    except (LookupError, AttributeError, TypeError):  # PyYAML's own, from the likes of `!!bool maybe`
        raise ParseError("a value does not fit its !!tag") from None
    if len(documents) > 1:
        raise ParseError(f"it holds {len(documents)} documents, parted by '---'; keep one")
    return documents[0] if documents else {}


class _YamlDumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """PyYAML writes a few control characters, such as U+0085, in a form that it does not read back."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')


_YamlDumper.add_representer(str, _YamlDumper.represent_str)


def _write_yaml(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_YamlDumper, sort_keys=False, allow_unicode=True)


TOML = FileFormat("TOML", _read_toml, tomli_w.dumps)
JSON = FileFormat("JSON", _read_json, lambda data: json.dumps(data, indent=2, ensure_ascii=False) + "\n")
YAML = FileFormat("YAML", _read_yaml, _write_yaml, _MAX_YAML_LENGTH)
_BY_SUFFIX = {".toml": TOML, ".json": JSON, ".yaml": YAML, ".yml": YAML}


def whole(value: Any) -> Any:
    """12.0 as 12. They are one number to JSON, and a data frame with gaps writes the first."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def format_of(path: Path) -> FileFormat:
    if path.suffix.lower() not in _BY_SUFFIX:
        raise PolicyError(f"{path}: the name of a policy file must end in one of {', '.join(_BY_SUFFIX)}")
    return _BY_SUFFIX[path.suffix.lower()]
