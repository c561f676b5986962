"""What the core needs of a tokenizer: its pieces, its control tokens, an encoder and a template."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, cast

from safedecode._base.forking import Shared
from safedecode._vocabulary import tokenizers

T = TypeVar("T")

_LONGEST_PIECE = 64  # bytes; a longer token is never needed to spell a text

_built: dict[int, tuple[object, Vocabulary]] = {}
_building = threading.Lock()


@dataclass(eq=False, repr=False)
class Vocabulary(Shared):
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
        tokenizer = tokenizers.text_tokenizer(owner)
        settings = tokenizers.settings_of(owner)
        if settings == tokenizers.settings_of(tokenizer):
            owner = tokenizer
        # Users add tokens, and set pads and templates, after loading, which calls for new tables.
        key, edition = id(owner), (len(tokenizer), settings)
        with _building:
            if key not in _built:
                weakref.finalize(owner, _built.pop, key, None)
            if key not in _built or _built[key][0] != edition:
                special = tokenizers.control_tokens(tokenizer, settings["templates"].values())
                pieces, encoder = tokenizers.pieces_of(tokenizer), tokenizers.Encoder(tokenizer)
                _built[key] = (edition, cls(pieces, special, encoder, **settings))
            return _built[key][1]

    def __getstate__(self) -> dict[str, Any]:
        """Tables are built again where they are needed."""
        return {**vars(self), "_tables": {}}

    @cached_property
    def prefixes_space(self) -> bool:
        """Whether the encoder puts a space before a text, as SentencePiece does."""
        return self.join(self.encode("a")).startswith(b" ")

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
            size = next((n for n in range(min(len(rest), _LONGEST_PIECE), 0, -1) if rest[:n] in self.ids), 0)
            if not size:
                return None
            tokens.append(self.ids[rest[:size]])
            rest = rest[size:]
        return tokens
