"""TOML, JSON and YAML: text to plain data and back, and the line on which a value stands."""

import itertools
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
import yaml

from safedecode._errors import PolicyError

Keys = tuple[str | int, ...]  # the way to a value, through tables and lists

TOKEN_ID = re.compile("0|[1-9][0-9]{0,9}")  # text that could as well be one
_HUGE_NUMBER = re.compile(r"0[xob][0-9a-fA-F_]{1000}")  # too long for Python even to print
_MAX_GUESSES = 30
_YAML_TEXT_KEYS = ("text", "pattern", "flags", "file")
_YAML_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_YAML_OCTAL = re.compile(r"[-+]?0[0-9_]+")


class SyntaxFault(ValueError):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause[:200])
        self.line = line

    def excerpt(self, text: str) -> str:
        """The faulty line, if it is short. Quoted, it shows a stray no-break space or tab for what it is."""
        found = text.split("\n")[self.line - 1 : self.line] if self.line else []
        return f", in {found[0].strip(' ')!r}" if found and 0 < len(found[0].strip(" ")) <= 80 else ""


class Format(NamedTuple):
    name: str
    read: Callable[[str], Any]
    write: Callable[[dict[str, Any]], str]

    def parse(self, text: str) -> Any:
        try:
            return self.read(text)
        except SyntaxFault:
            raise
        except RecursionError:
            raise SyntaxFault("it is nested too deeply") from None
        except (ValueError, OverflowError) as error:  # such as a number of thousands of digits
            raise SyntaxFault(str(error).partition(";")[0]) from None

    def line_of(self, text: str, keys: Keys) -> int | None:
        """The line of the value at `keys`, or failing that of the nearest table or list around it.

        Parsers keep no positions. So each place that spells the key, or the list's item, is misspelt in turn:
        the right one is where that changes what stands at `keys`.
        """
        if not keys:
            return None
        value = _value_at(self.parse(text), keys)
        spelling = keys[-1] if isinstance(keys[-1], str) else _first_scalar(value)
        line = _find_line(text, spelling, lambda changed: _differs(_value_at(self.parse(changed), keys), value))
        return line or self.line_of(text, keys[:-1])


def _value_at(data: Any, keys: Keys) -> Any:
    try:
        for key in keys:
            data = data[key]
    except (LookupError, TypeError):
        return ...
    return data


def _differs(one: Any, other: Any) -> bool:
    return type(one) is not type(other) or _first_scalar(one) != _first_scalar(other)


def _first_scalar(value: Any) -> str:
    """The value, or the first one inside it. A YAML alias can make a list that holds itself."""
    if isinstance(value, dict | list) and value:
        value = next(iter(value.values() if isinstance(value, dict) else value))
    return str(value) if isinstance(value, str | int | float) else ""


def _find_line(text: str, spelling: str, matters: Callable[[str], bool], *, last: bool = False) -> int | None:
    found = re.finditer(rf"(?<!\w){re.escape(spelling[:200])}", text) if spelling else iter(())
    starts = [match.start() for match in itertools.islice(found, _MAX_GUESSES)]
    for start in reversed(starts) if last else starts:
        try:
            if matters(f"{text[:start]}1{text[start:]}"):
                return text.count("\n", 0, start) + 1
        except ValueError:
            continue
    return None


def _check_numbers(text: str) -> None:
    if found := _HUGE_NUMBER.search(text):
        raise SyntaxFault("a number has too many digits", text.count("\n", 0, found.start()) + 1)


def _read_toml(text: str) -> Any:
    _check_numbers(text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        cause, _, place = str(error).rpartition(" (at ")
        line = re.match(r"line (\d+)", place)
        raise SyntaxFault(cause, int(line[1]) if line else text.rstrip().count("\n") + 1) from None


class _RepeatedKey(ValueError):
    pass


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise _RepeatedKey(key)
        table[key] = value
    return table


def _read_json(text: str) -> Any:
    def is_valid(text: str) -> bool:
        return json.loads(text, object_pairs_hook=_unique_keys) is not None

    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        raise SyntaxFault(f"{error.msg.removesuffix(' at')} at column {error.colno}", error.lineno) from None
    except _RepeatedKey as error:
        line = _find_line(text, str(error), is_valid, last=True)
        raise SyntaxFault(f"the key {str(error)!r:.80} is given twice", line) from None


class _YamlLoader(yaml.SafeLoader):
    """Words stay words: to plain YAML, the `no`, `on` and `null` of a word list would be something else."""

    def construct_sequence(self, node: Any, deep: bool = False) -> Any:
        for item in node.value if isinstance(node, yaml.SequenceNode) else ():
            if isinstance(item.value, str) and item.value and not TOKEN_ID.fullmatch(item.value):
                self._keep_as_text(item)
        return super().construct_sequence(node, deep)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode) or key.tag.endswith(":merge"):
                continue
            if key.value in seen:
                raise SyntaxFault(f"the key {key.value!r:.80} is given twice", key.start_mark.line + 1)
            seen.add(key.value)
            self._keep_as_text(key)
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
    _check_numbers(text)
    try:
        documents = [document for document in yaml.load_all(text, _YamlLoader) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise SyntaxFault(str(error.problem), error.problem_mark.line + 1 if error.problem_mark else None) from None
    except yaml.reader.ReaderError as error:
        raise SyntaxFault(str(error.reason), text.count("\n", 0, error.position) + 1) from None
    except (LookupError, AttributeError, TypeError):  # PyYAML's own, from the likes of `!!bool maybe`
        raise SyntaxFault("a value does not fit its !!tag") from None
    if len(documents) > 1:
        raise SyntaxFault(f"it holds {len(documents)} documents, parted by '---'; keep one")
    return documents[0] if documents else {}


class _YamlDumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        """PyYAML writes a few control characters, such as U+0085, in a form that it does not read back."""
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if data.isprintable() else '"')


_YamlDumper.add_representer(str, _YamlDumper.represent_str)

TOML = Format("TOML", _read_toml, tomli_w.dumps)
JSON = Format("JSON", _read_json, lambda data: json.dumps(data, indent=2, ensure_ascii=False) + "\n")
YAML = Format("YAML", _read_yaml, lambda data: yaml.dump(data, Dumper=_YamlDumper, sort_keys=False, allow_unicode=True))
_BY_SUFFIX = {".toml": TOML, ".json": JSON, ".yaml": YAML, ".yml": YAML}


def whole(value: Any) -> Any:
    """12.0 as 12. They are one number to JSON, and a data frame with gaps writes the first."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in _BY_SUFFIX:
        raise PolicyError(f"{path}: the name of a policy file must end in one of {', '.join(_BY_SUFFIX)}")
    return _BY_SUFFIX[path.suffix.lower()]
