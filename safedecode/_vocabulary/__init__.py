"""What the core needs of a tokenizer: its pieces, its control tokens, an encoder and a template."""

from __future__ import annotations

import copy
import functools
import json
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from safedecode._base import SafeDecodeError

P = ParamSpec("P")
T = TypeVar("T")

_KEPT_TABLES = 32  # policies, word lists, schemas or sets of tools
_LONGEST_PIECE = 64  # bytes; a longer token is never needed to spell a text

_built: dict[int, tuple[object, Vocabulary]] = {}
_building = threading.Lock()

# The names that families give to the markers inside a reply.
REPLY_MARKER = re.compile(
    r"(?<![a-z])(?:think(?:ing)?|tools?|(?:tool)?calls?|functions?|python|channel|args?|DSML|escape)(?![a-z])"
    r'|<\|(?:message|constrain|start|end|")\|>',
    re.IGNORECASE,
)
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level BPE writes each unprintable byte as a character from U+0100 on.
_BYTE_OF_CHARACTER = {256 + n: byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


@dataclass(eq=False, repr=False)
class Vocabulary:
    pieces: list[bytes]  # each token's bytes; a control token's are its name
    special: frozenset[int]  # the control tokens
    encode: Callable[..., list[int]]  # (text, add_special_tokens=False)
    eos_id: int | None = None
    pad_id: int | None = None
    templates: Mapping[str, str] = field(default_factory=dict)  # chat templates by name, the default first
    template_variables: Mapping[str, str] = field(default_factory=dict)  # `bos_token` and its like
    response_template: Mapping[str, Any] = field(default_factory=dict)
    _tables: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, owner: Any) -> Vocabulary:
        """The shared vocabulary of a transformers tokenizer, of a multimodal processor, or of a GGUF."""
        if isinstance(own := getattr(owner, "__dict__", {}).get("safedecode_vocabulary"), Vocabulary):
            return own
        tokenizer = text_tokenizer(owner)
        settings = _settings_of(owner)
        if settings == _settings_of(tokenizer):
            owner = tokenizer
        # Users add tokens, and set pads and templates, after loading, which calls for new tables.
        key = id(owner)
        edition = (len(tokenizer), settings)
        with _building:
            if key not in _built:
                weakref.finalize(owner, _built.pop, key, None)
            if key not in _built or _built[key][0] != edition:
                special = _control_tokens(tokenizer, settings["templates"].values())
                pieces = _pieces_of(tokenizer)
                encoder = Encoder(tokenizer)
                _built[key] = (edition, cls(pieces, special, encoder, **settings))
            return _built[key][1]

    def __getstate__(self) -> dict[str, Any]:
        """Tables are built again where they are needed."""
        return {**vars(self), "_tables": {}}

    @functools.cached_property
    def prefixes_space(self) -> bool:
        """Whether the encoder puts a space before a text, as SentencePiece does."""
        return self.join(self.encode("a")).startswith(b" ")

    def __len__(self) -> int:
        return len(self.pieces)

    def piece(self, token: int) -> bytes:
        """A token's bytes; empty for the extra ids of a model that is wider than its tokenizer."""
        return self.pieces[token] if 0 <= token < len(self.pieces) else b""

    def join(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def table(self, build: Callable[Concatenate[Vocabulary, P], T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """`build(self, ...)`, computed on first use. Each `build` keeps its latest few while the tokenizer lives."""
        if build not in self._tables:
            self._tables[build] = functools.lru_cache(_KEPT_TABLES)(functools.partial(build, self))
        return cast("T", self._tables[build](*arguments, **keywords))

    @functools.cached_property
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
        return self.spell_bytes(wanted)

    def spell_bytes(self, rest: bytes) -> list[int] | None:
        """Ordinary tokens with exactly these bytes, each as long as can be; None if there are none."""
        tokens = []
        while rest:
            size = next((n for n in range(min(len(rest), _LONGEST_PIECE), 0, -1) if rest[:n] in self.ids), 0)
            if not size:
                return None
            tokens.append(self.ids[rest[:size]])
            rest = rest[size:]
        return tokens


def character_size(lead: int) -> int:
    """Returns how many bytes a character has in UTF-8, given the first of them, which is not ASCII."""
    if lead < 0xE0:
        return 2
    return 3 if lead < 0xF0 else 4


def text_tokenizer(tokenizer: Any) -> Any:
    """The tokenizer itself, or the one inside a multimodal processor."""
    for candidate in (tokenizer, getattr(tokenizer, "tokenizer", None)):
        if hasattr(candidate, "convert_ids_to_tokens"):
            return candidate
    raise SafeDecodeError(f"expected a transformers tokenizer or processor, got {type(tokenizer).__name__}")


def _settings_of(owner: Any) -> dict[str, Any]:
    """What a user may set after loading. A processor's own template comes before its tokenizer's."""
    tokenizer = text_tokenizer(owner)
    given = getattr(owner, "chat_template", None) or getattr(tokenizer, "chat_template", None) or {}
    named = {"default": given} if isinstance(given, str) else given
    declared = getattr(owner, "response_template", None) or getattr(tokenizer, "response_template", None) or {}
    return {
        "eos_id": tokenizer.eos_token_id,
        "pad_id": tokenizer.pad_token_id,
        # transformers chooses no other by itself, but a tokenizer with no default has only others.
        "templates": {name: named[name] for name in ("default", "tool_use") if name in named} or dict(named),
        "template_variables": {
            name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)
        },
        "response_template": copy.deepcopy(declared),
    }


def _control_tokens(tokenizer: Any, templates: Iterable[str]) -> frozenset[int]:
    """The special tokens, and those added ones that are markers as `<think>` is, and not text as `<td>` is."""
    added = getattr(tokenizer, "added_tokens_decoder", {}).items()
    controls = (token for token, entry in added if entry.special or is_marker(entry.content, templates))
    return frozenset([*tokenizer.all_special_ids, *controls])


def is_marker(name: str, templates: Iterable[str]) -> bool:
    is_named_so = name[1:2] in "|｜" or REPLY_MARKER.search(name) or any(name in source for source in templates)
    return bool(_BRACKETED.fullmatch(name) and is_named_so)


class Encoder:
    """The tokenizer's own `encode` would reset its padding and truncation."""

    def __init__(self, tokenizer: Any) -> None:
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        # A strong reference would keep the tokenizer's tables for ever.
        self._slow: Callable[[], Any] = weakref.ref(tokenizer)

    def __getstate__(self) -> Any:
        return self._backend, None if self._backend else self._slow()

    def __setstate__(self, state: Any) -> None:
        self._backend = state[0]
        self._slow = lambda: state[1]

    def __call__(self, text: str, add_special_tokens: bool = False) -> list[int]:
        if self._backend is None:
            return list(self._slow().encode(text, add_special_tokens=add_special_tokens))
        text = text.encode(errors="replace").decode()
        encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        # Truncation may be left on from the caller's last call, and must not cut our text.
        if encoding.overflowing:
            whole = copy.deepcopy(self._backend)
            whole.no_truncation()
            encoding = whole.encode(text, add_special_tokens=add_special_tokens)
        return [token for token, real in zip(encoding.ids, encoding.attention_mask, strict=True) if real]


def _pieces_of(tokenizer: Any) -> list[bytes]:
    names: dict[str, int] = tokenizer.get_vocab()
    to_bytes = _piece_reader(tokenizer, names)
    pieces = [b""] * max(len(tokenizer), max(names.values()) + 1)
    for name, token in names.items():
        pieces[token] = to_bytes(name)
    for token, entry in getattr(tokenizer, "added_tokens_decoder", {}).items():
        if entry.content.isspace() or not entry.content.startswith("▁"):
            pieces[token] = entry.content.encode()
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
