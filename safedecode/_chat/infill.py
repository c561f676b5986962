"""Fill in the middle: the prompt that asks a code model for the text between a prefix and a suffix."""

from typing import NamedTuple

from safedecode._base import SafeDecodeError
from safedecode._vocabulary import Vocabulary

# Each family's markers, in the order of its prompt, and the side of the gap that follows each.
_LAYOUTS = (
    {"<|fim_prefix|>": "prefix", "<|fim_suffix|>": "suffix", "<|fim_middle|>": ""},
    {"<fim_prefix>": "prefix", "<fim_suffix>": "suffix", "<fim_middle>": ""},
    {"<fim-prefix>": "prefix", "<fim-suffix>": "suffix", "<fim-middle>": ""},
    {"<｜fim▁begin｜>": "prefix", "<｜fim▁hole｜>": "suffix", "<｜fim▁end｜>": ""},
    {"<|code_prefix|>": "prefix", "<|code_suffix|>": "suffix", "<|code_middle|>": ""},
    {"<PRE>": "prefix", "<SUF>": "suffix", "<MID>": ""},
    {"[SUFFIX]": "suffix", "[PREFIX]": "prefix"},
)
_ENDINGS = """<|fim_pad|> <fim_pad> <fim-pad> <|file_sep|> <file_sep> <|file_separator|> <|repo_name|> <reponame> <EOT>
    <|endoftext|> <|end_of_text|>""".split()


class Infill(NamedTuple):
    vocabulary: Vocabulary
    layout: dict[int, str]
    endings: frozenset[int]  # the tokens with which the model may leave the gap, beside its usual ones

    def prompt(self, prefix: str, suffix: str) -> list[int]:
        vocabulary = self.vocabulary
        sides = {"prefix": prefix, "suffix": suffix}
        # The BOS, where the tokenizer adds one.
        tokens = [token for token in vocabulary.encode("a", add_special_tokens=True)[:1] if token in vocabulary.special]
        for marker, side in self.layout.items():
            tokens.append(marker)
            if text := sides.get(side):
                tokens += self._as_text(text)
        return tokens

    def _as_text(self, text: str) -> list[int]:
        """Tokenises source code, in which the name of a marker is no marker."""
        vocabulary = self.vocabulary
        # A space before the text would change its indentation.
        exact = vocabulary.spell(text) if vocabulary.prefixes_space else None
        tokens: list[int] = []
        for token in exact or vocabulary.encode(text):
            if token in vocabulary.special or token in self.layout or token in self.endings:
                name = vocabulary.piece(token)
                tokens += vocabulary.spell_bytes(name[:1]) or ()
                tokens += vocabulary.spell_bytes(name[1:]) or ()
            else:
                tokens.append(token)
        return tokens


def infill_of(vocabulary: Vocabulary) -> Infill:
    """Finds the model's markers among its tokens."""
    names = {name.encode(): name for layout in (*_LAYOUTS, _ENDINGS) for name in layout}
    ids = {names[piece.strip()]: token for token, piece in enumerate(vocabulary.pieces) if piece.strip() in names}
    for layout in _LAYOUTS:
        if layout.keys() <= ids.keys():
            endings = frozenset(ids[name] for name in (*_ENDINGS, *layout) if name in ids)
            return Infill(vocabulary, {ids[name]: side for name, side in layout.items()}, endings)
    raise SafeDecodeError("suffix needs a model that can fill in the middle, and this one has no tokens for that")
