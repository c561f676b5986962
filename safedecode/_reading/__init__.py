"""Bytes to mode and position: a streaming reader of Markdown, JSON, code and chat markers."""

from safedecode._reading.reader import Reader, classify
from safedecode._reading.spans import MODES, Mode, Span, Zone

__all__ = ["MODES", "Mode", "Reader", "Span", "Zone", "classify"]
