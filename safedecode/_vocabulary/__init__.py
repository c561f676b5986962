"""The bytes of every token, in tables that are built once for a tokenizer."""

from safedecode._vocabulary.tokenizers import REPLY_MARKER, is_marker, text_tokenizer
from safedecode._vocabulary.vocabulary import Vocabulary

__all__ = ["REPLY_MARKER", "Vocabulary", "is_marker", "text_tokenizer"]
