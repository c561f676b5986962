"""Two kinds of tokenizer, made from ones that anyone can download. Neither has a chat template."""

import json

from tokenizers import Tokenizer, decoders
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
SENTENCEPIECE_CONTROLS = ["<unk>", "<s>", "</s>"]
SENTENCEPIECE_SIZE = 32_000
SPACE = "▁"


def with_chatml_controls_only(name: str) -> PreTrainedTokenizerFast:
    """A byte-level tokenizer from the Hub, less its added tokens, so that `<think>` and the like are ordinary text."""
    whole = Tokenizer.from_pretrained(name)
    backend = Tokenizer(whole.model)
    backend.pre_tokenizer = whole.pre_tokenizer
    backend.decoder = whole.decoder
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", padding_side="left")


def as_sentencepiece(byte_level: PreTrainedTokenizerFast) -> LlamaTokenizer:
    """Respells a byte-level tokenizer in the layout of Llama 2's, with a prefixed space and byte fallback.

    It keeps each printable character that has a token, and the commonest longer pieces.
    """
    model = json.loads(byte_level.backend_tokenizer.to_str())["model"]
    decoder = decoders.ByteLevel()
    added = byte_level.added_tokens_encoder
    pieces = {}
    for name in sorted(model["vocab"], key=model["vocab"].get):
        text = decoder.decode([name])
        if name not in added and text.isprintable() and "\ufffd" not in text and SPACE not in text:
            pieces[name] = text.replace(" ", SPACE)
    characters_first = sorted(pieces.values(), key=lambda piece: len(piece) > 1)
    names = [*SENTENCEPIECE_CONTROLS, *BYTE_TOKENS, *characters_first][:SENTENCEPIECE_SIZE]
    ids = {name: at for at, name in enumerate(names)}
    merges = [(pieces[left], pieces[right]) for left, right in model["merges"] if left in pieces and right in pieces]
    merges = [(left, right) for left, right in merges if left in ids and right in ids and left + right in ids]
    # Nothing splits the text into words first, so spaces join last, or a word would lose its own to an indent.
    merges.sort(key=lambda pair: not "".join(pair).strip(SPACE))
    return LlamaTokenizer(vocab=ids, merges=merges, padding_side="left")
