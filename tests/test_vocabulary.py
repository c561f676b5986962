import copy
import pickle

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from safedecode._vocabulary import Vocabulary
from tests.support import encode, load_tokenizer, loss


@pytest.mark.parametrize("name", ["smollm2", "multilingual", "sentencepiece", "gpt2"])
def test_pieces_spell_any_text_byte_for_byte(name):
    tokenizer, text = load_tokenizer(name), " Grüße,\t北京 😀\n\n  x=1"
    vocabulary = Vocabulary.of(tokenizer)
    assert vocabulary.join(encode(tokenizer, text)).lstrip(b" ") == text.encode().lstrip(b" ")
    for part in (text, "Acme", " Acme", "\n"):
        assert vocabulary.join(vocabulary.spell(part)) == part.encode()


def test_metaspace_has_no_braces_to_spell():
    vocabulary = Vocabulary.of(load_tokenizer("t5"))
    assert vocabulary.join(vocabulary.spell(" the garden")) == b" the garden"
    assert vocabulary.spell("{") is None


def small_tokenizer(model, decoder=None):
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if decoder:
        backend.decoder = decoder
    return PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="[UNK]", eos_token="[EOS]")


NAMES = {name: at for at, name in enumerate(["[UNK]", "[EOS]", "a", "garden", "the", "##s"])}


@pytest.mark.parametrize(
    "make",
    [
        lambda: load_tokenizer("t5"),
        lambda: small_tokenizer(models.WordLevel(NAMES, "[UNK]")),
        lambda: small_tokenizer(models.WordPiece(NAMES, unk_token="[UNK]"), decoders.WordPiece()),
    ],
    ids=["metaspace", "word level", "word piece"],
)
def test_other_schemes_tell_content_from_function_words(make):
    tokenizer = make()
    assert loss(tokenizer, "the garden the garden", " garden", "a", chat=False) == 2
    assert loss(tokenizer, "the garden the garden", " the", "a", chat=False) == 0


def test_a_slow_tokenizer_of_single_bytes():
    tokenizer = ByT5Tokenizer()
    assert Vocabulary.of(tokenizer).join(encode(tokenizer, "é {")) == "é {".encode()


@pytest.mark.parametrize("make", [ByT5Tokenizer, lambda: small_tokenizer(models.WordLevel(NAMES, "[UNK]"))])
def test_a_vocabulary_pickles_without_its_tables(make):
    tokenizer = make()
    vocabulary = Vocabulary.of(tokenizer)
    vocabulary.table(lambda _: lambda: "no pickle can hold this")
    twin = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(vocabulary))))
    assert (twin.pieces, twin.encode("the garden")) == (vocabulary.pieces, encode(tokenizer, "the garden"))


def test_tables_are_built_once_and_again_when_tokens_are_added(tokenizer):
    assert Vocabulary.of(tokenizer) is Vocabulary.of(tokenizer)
    grown = copy.deepcopy(tokenizer)
    size = len(Vocabulary.of(grown))
    grown.add_tokens(["<think>", "Wojciechowski"])
    assert Vocabulary.of(grown).pieces[size:] == [b"<think>", b"Wojciechowski"]
    assert Vocabulary.of(grown).special & {size, size + 1} == {size}


def test_padding_and_truncation_left_on_the_tokenizer_do_not_reach_us(tokenizer):
    used = copy.deepcopy(tokenizer)
    used("a", padding="max_length", truncation=True, max_length=4)
    for text in ("one", "one two three four five six"):
        assert Vocabulary.of(used).encode(text) == encode(tokenizer, text)
