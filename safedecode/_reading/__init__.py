"""Bytes to mode, place and JSON path: a streaming reader of Markdown, JSON, code and chat markers."""

from safedecode._reading.json_cursor import (
    JsonCursor,
    JsonPath,
    PartialJson,
    Scalar,
    ValueSpan,
    to_pointer,
    value_spans,
)
from safedecode._reading.markers import ReplyFormat, ReplyPart
from safedecode._reading.reader import Reader, ReplyParts, ReplySplitter, classify, split_reply
from safedecode._reading.spans import MODES, Mode, Span, Zone

__all__ = [
    "MODES",
    "JsonCursor",
    "JsonPath",
    "Mode",
    "PartialJson",
    "Reader",
    "ReplyFormat",
    "ReplyPart",
    "ReplyParts",
    "ReplySplitter",
    "Scalar",
    "Span",
    "ValueSpan",
    "Zone",
    "classify",
    "split_reply",
    "to_pointer",
    "value_spans",
]
