"""Policy files in YAML 1.2, where a word in a list needs no quotes even if it looks like `null` or a date."""

import io
import json
import re
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, ScalarNode, SequenceNode

from safedecode._base import first_line
from .checks import MAX_ENTRIES, TOKEN_ID
from .parse_errors import ParseError, unique_keys

_TEXT = "tag:yaml.org,2002:str"
_BOOLEAN = "tag:yaml.org,2002:bool"
_MERGE = "tag:yaml.org,2002:merge"
_DECIMAL = re.compile(r"-?(0|[1-9]\d*)(\.\d+(e[-+]\d+)?)?")
# `{file: 0.5}` weighs the word "file". Stored files quote exactly these numerals where they are text, and not `1e3`.
_WHOLE = r"0[0-7_]*|[1-9][\d_]*|0x[\da-fA-F_]+|0b[01_]+"
_FRACTION = r"([-+]?\d[\d_]*\.[\d_]*|\.\d[\d_]*)([eE][-+]\d+)?"
_WEIGHT = re.compile(rf"[-+]?({_WHOLE})|{_FRACTION}|-\.(inf|Inf|INF)")
_TEXT_KEYS = ("text", "pattern", "flags", "file")
_SWITCHES = ("yes", "no", "on", "off")


class _PolicyConstructor(SafeConstructor):
    """Gives each scalar the type that its place in a policy calls for."""

    def flatten_mapping(self, node: MappingNode) -> None:
        """Is called for each table, to bring in those that its `<<` names."""
        own_pairs = node.value[len(node.merge or ()) :]
        for key, value in own_pairs:
            if key.tag == _MERGE:  # beside it, the library lets a key be given twice
                unique_keys([(key.value, value) for key, value in own_pairs])
            else:
                key.tag = _TEXT
                _tag_value(key.value, value)
        super().flatten_mapping(node)
        if len(node.merge or ()) > MAX_ENTRIES:  # tables that name each other many times grow exponentially
            raise ParseError(f"a << brings in more than {MAX_ENTRIES:,} keys")


def _tag_value(key: str, value: Any) -> None:
    if isinstance(value, SequenceNode):
        is_pointer = key[:1] in ("", "/")  # of `vary`, at which any number may have been taken
        number = _DECIMAL if is_pointer else TOKEN_ID
        for item in filter(_is_written, value.value):
            if not number.fullmatch(item.value):
                item.tag = _TEXT
    elif _is_written(value) and key in _TEXT_KEYS and not _WEIGHT.fullmatch(value.value):
        value.tag = _TEXT
    elif _is_written(value) and not value.style and value.value.lower() in _SWITCHES:
        value.tag = _BOOLEAN


def _is_written(node: Any) -> bool:
    return isinstance(node, ScalarNode) and node.value != ""


def read(text: str) -> Any:
    reader = YAML(typ="safe", pure=True)
    reader.Constructor = _PolicyConstructor
    try:
        documents = [document for document in reader.load_all(text) if document is not None]
    except MarkedYAMLError as error:
        raise ParseError(str(error.problem), error.problem_mark and error.problem_mark.line + 1) from None
    except YAMLError as error:
        raise ParseError(first_line(error)) from None
    except (LookupError, AttributeError, TypeError):  # from the likes of `!!bool maybe`
        raise ParseError("a value does not fit its !!tag, or a key is not a word") from None
    if len(documents) > 1:
        raise ParseError(f"it holds {len(documents)} documents, parted by '---'; keep one")
    return documents[0] if documents else {}


def write(data: dict[str, Any]) -> str:
    writer = YAML()
    # A few control characters, such as U+0085, are read back only if they are written as escapes.
    writer.allow_unicode = json.dumps(data, ensure_ascii=False).isprintable()
    text = io.StringIO()
    writer.dump(data, text)
    return text.getvalue()
