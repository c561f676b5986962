"""Bytes to mode, place and JSON path: a streaming reader of Markdown, JSON, code and chat markers."""

from .json_cursor import JsonPath, to_pointer, value_spans
from .reader import Reader, classify
from .spans import MODES, Mode, Span, Zone

__all__ = ["MODES", "JsonPath", "Mode", "Reader", "Span", "Zone", "classify", "to_pointer", "value_spans"]
