"""The bytes of every token, in tables that are built once for a tokenizer."""

from __future__ import annotations

import copy
import json
import re
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar, cast

from safedecode._errors import SafeDecodeError
from safedecode._forking import Shared

T = TypeVar("T")

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE writes each unprintable byte as a character from U+0100 on.
_BYTE_OF_CHARACTER = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}

_built: dict[int, tuple[object, Vocabulary]] = {}
_building = threading.Lock()


class Vocabulary(Shared):
    """What the core needs of a tokenizer. `pieces[id]` is a token's bytes; a control token's is its name."""

    def __init__(self, tokenizer: Any) -> None:
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self.pieces: list[bytes] = _read_pieces(tokenizer)
        for token, entry in added.items():
            if entry.content.isspace() or not entry.content.startswith("▁"):
                self.pieces[token] = entry.content.encode()
        controls = (token for token, entry in added.items() if entry.special or _is_marker(entry.content))
        self.special: frozenset[int] = frozenset([*tokenizer.all_special_ids, *controls])
        self.eos_id: int | None = tokenizer.eos_token_id
        self.pad_id: int | None = tokenizer.pad_token_id
        self.encode = _private_encoder(tokenizer)
        self.prefixes_space = self.join(self.encode("a")).startswith(b" ")
        self._tables: dict[Callable[..., Any], Any] = {}

    @classmethod
    def of(cls, tokenizer: Any) -> Vocabulary:
        """The shared vocabulary of a tokenizer, or of the one inside a multimodal processor."""
        tokenizer = text_tokenizer(tokenizer)
        key = id(tokenizer)
        # Users add tokens and set pads after loading, which calls for new tables.
        edition = (len(tokenizer), tokenizer.eos_token_id, tokenizer.pad_token_id)
        with _building:
            if key not in _built:
                weakref.finalize(tokenizer, _built.pop, key, None)
            if key not in _built or _built[key][0] != edition:
                _built[key] = (edition, cls(tokenizer))
            return _built[key][1]

    def __len__(self) -> int:
        return len(self.pieces)

    def piece(self, token: int) -> bytes:
        """A token's bytes; empty for the spare ids of a model that is wider than its tokenizer."""
        return self.pieces[token] if 0 <= token < len(self.pieces) else b""

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def table(self, build: Callable[[Vocabulary], T]) -> T:
        """`build(self)`, computed on first use and kept for as long as the tokenizer lives."""
        if build not in self._tables:
            self._tables[build] = build(self)
        return cast("T", self._tables[build])

    @cached_property
    def ids(self) -> dict[bytes, int]:
        """The ordinary token for each byte string. Where a byte-fallback token has a twin, the twin."""
        return {piece: token for token, piece in enumerate(self.pieces) if piece and token not in self.special}

    def spell(self, text: str) -> list[int] | None:
        """Tokens whose bytes are exactly `text`, as it would be split in mid-reply; None if there are none."""
        wanted = text.encode(errors="replace")
        # SentencePiece adds a space to the start of its input; a newline in front takes that space.
        for framed in (text, text.removeprefix(" "), "\n" + text):
            tokens = self.encode(framed)
            for start in range(3 if framed.startswith("\n") else 1):
                if self.join(tokens[start:]) == wanted:
                    return tokens[start:]
        return self._spell_greedily(wanted)

    def _spell_greedily(self, rest: bytes) -> list[int] | None:
        tokens = []
        while rest:
            size = next((n for n in range(min(len(rest), 64), 0, -1) if rest[:n] in self.ids), 0)
            if not size:
                return None
            tokens.append(self.ids[rest[:size]])
            rest = rest[size:]
        return tokens


def text_tokenizer(tokenizer: Any) -> Any:
    """The tokenizer itself, or the one inside a multimodal processor."""
    for candidate in (tokenizer, getattr(tokenizer, "tokenizer", None)):
        if hasattr(candidate, "convert_ids_to_tokens"):
            return candidate
    raise SafeDecodeError(f"expected a transformers tokenizer or processor, got {type(tokenizer).__name__}")


def _is_marker(text: str) -> bool:
    return len(text) > 2 and text[0] + text[-1] in ("<>", "[]")


def _private_encoder(tokenizer: Any) -> Callable[..., list[int]]:
    """An encoder that leaves the caller's tokenizer alone: `encode` would reset its padding and truncation."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        slow = weakref.proxy(tokenizer)
        return lambda text, add_special_tokens=False: list(slow.encode(text, add_special_tokens=add_special_tokens))

    def encode(text: str, add_special_tokens: bool = False) -> list[int]:
        encoding = backend.encode(text.encode(errors="replace").decode(), add_special_tokens=add_special_tokens)
        # Truncation may be left on from the caller's last call, and must not cut our text.
        if encoding.overflowing:
            whole = copy.deepcopy(backend)
            whole.no_truncation()
            encoding = whole.encode(text, add_special_tokens=add_special_tokens)
        return [token for token, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real]

    return encode


def _read_pieces(tokenizer: Any) -> list[bytes]:
    names: dict[str, int] = tokenizer.get_vocab()
    to_bytes = _piece_reader(tokenizer, names)
    pieces = [b""] * max(len(tokenizer), max(names.values()) + 1)
    for name, token in names.items():
        pieces[token] = to_bytes(name)
    return pieces


def _piece_reader(tokenizer: Any, names: dict[str, int]) -> Callable[[str], bytes]:
    decoder = getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None)
    settings = json.dumps(json.loads(decoder.__getstate__()), ensure_ascii=False) if decoder else ""
    if "ByteLevel" in settings or (not settings and "Ġ" in names):
        return _byte_level_piece
    if "▁" in settings or (not settings and "▁" in names):
        return _sentencepiece_piece
    if "WordPiece" in settings:
        return lambda name: (name[2:] if name.startswith("##") else " " + name).encode()
    if len(names) < 1024 and all(chr(byte) in names for byte in range(256)):
        return lambda name: name.encode("latin-1" if len(name) == 1 else "utf-8")
    # Any other scheme: see what the token adds to a text that has already begun.
    anchor = min((name for name in names if name.isalpha()), key=len, default=next(iter(names)))
    head = tokenizer.convert_tokens_to_string([anchor])
    return lambda name: tokenizer.convert_tokens_to_string([anchor, name]).removeprefix(head).encode()


def _byte_level_piece(name: str) -> bytes:
    try:
        return name.translate(_BYTE_OF_CHARACTER).encode("latin-1")
    except UnicodeEncodeError:  # an added token, stored as plain text
        return name.encode()


def _sentencepiece_piece(name: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()
