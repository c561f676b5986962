"""TOML, JSON and YAML: text to plain data and back."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tomli
import tomli_w

from safedecode._base import PolicyError
from .parse_errors import ParseError, unique_keys

# In characters: enough for the longest list, with a weight for each entry. YAML spells it shorter, and is slow to read.
MAX_FILE_LENGTH = 8_000_000
_MAX_YAML_LENGTH = 4_000_000
_MAX_SEPARATORS = 400_000  # the parsers of TOML and YAML take seconds over this many values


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
            cause = str(error)
            line = None
        raise ParseError(f"not valid {self.name}: {cause}", line)


def _read_toml(text: str) -> Any:
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise ParseError(error.msg, error.lineno) from None


def _read_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        raise ParseError(f"{error.msg} (column {error.colno})", error.lineno) from None


def _read_yaml(text: str) -> Any:
    from . import yaml_files  # its library takes a while to import

    return yaml_files.read(text)


def _write_yaml(data: dict[str, Any]) -> str:
    from . import yaml_files

    return yaml_files.write(data)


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
