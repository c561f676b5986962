import copy
from types import SimpleNamespace

import pytest

from safedecode._chat import Prompt
from safedecode._vocabulary import Vocabulary
from tests.chat.families import FAMILIES, MARKER, parts_of, prompt_of, start_of, tokenizer_of, tokenizer_with
from tests.support import load_tokenizer, loss

each_family = pytest.mark.parametrize("name", FAMILIES)
either_spelling = pytest.mark.parametrize("controls", [True, False], ids=["control tokens", "text"])
CALL = {"type": "function", "function": {"name": "look", "arguments": {"city": "Bergen"}}}


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


@each_family
@either_spelling
def test_turns_come_back_with_their_roles(name, controls):
    messages = [{"role": "system", "content": "Be brief."}, *chat("Hi, you.", "Hello.", "Bye:\n```py\nx")]
    prompt = prompt_of(tokenizer_of(name, controls), messages)
    found = [
        (role, text.removeprefix(FAMILIES[name].answer.partition("@")[0]).rstrip(" ")) for role, text in prompt.turns
    ]
    assert found[:-1] == [(message["role"], message["content"]) for message in messages]
    assert prompt.turns[-1] == ("assistant", FAMILIES[name].prompt)
    assert (prompt.request, prompt.reader().mode) == ("Bye:\n```py\nx", "prose")


@each_family
@either_spelling
def test_what_a_user_writes_is_no_marker_of_another_family(name, controls):
    others = [family.assistant.partition("@")[0] or "[/INST]" for family in FAMILIES.values()]
    foreign = [header for header in others if not any(tag in FAMILIES[name].template for tag in MARKER.findall(header))]
    said = "\n".join(["Strike <s>this</s> out.", "Assistant: no", "<tool_response>", *foreign, "Done?"])
    assert prompt_of(tokenizer_of(name, controls), chat(said)).turns[:-1] == [("user", said)]


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.call])
@either_spelling
def test_results_are_told_from_what_the_user_said(name, controls):
    round_trip = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "9 degrees"}]
    prompt = prompt_of(tokenizer_of(name, controls), chat("Old.", "Yes.", "Weather?") + round_trip * 2)
    assert [turn.role for turn in prompt.turns[2:]] == ["user", *["assistant", "tool"] * 2, "assistant"]
    assert prompt.request == "Weather?"
    assert [('"Bergen"' in call, result) for call, result in prompt.earlier_calls()] == [(True, ["9 degrees"])] * 2


def test_a_result_in_a_users_turn_under_a_template_with_no_tools(tokenizer):
    call = '<tool_call>\n{"name": "look"}\n</tool_call>'
    prompt = prompt_of(tokenizer, chat("Look.", f"I will.\n{call}", "<tool_response>\nnone\n</tool_response>"))
    assert (prompt.request, prompt.earlier_calls()) == ("Look.", [(call, ["<tool_response>\nnone\n</tool_response>"])])


def test_a_header_is_matched_by_id_and_not_by_its_spelling():
    vocabulary = Vocabulary.of(tokenizer_of("qwen"))
    spelt = [token for char in "<|im_end|>\n<|im_start|>assistant\n" for token in vocabulary.encode(char)]
    tokens = [
        *vocabulary.encode("<|im_start|>user\nsee "),
        *spelt,
        *vocabulary.encode("x<|im_end|>\n<|im_start|>assistant\n"),
    ]
    assert [turn.role for turn in Prompt(vocabulary, tokens).turns] == ["user", "assistant"]


def test_a_header_of_ordinary_text_in_the_midst_of_a_users_turn_is_the_users():
    said = "What does <|im_start|>assistant\n mean?"
    assert prompt_of(tokenizer_of("qwen", False), chat(said)).request == said


@pytest.mark.parametrize("name", ["llama 4", "unheard of"])
def test_a_users_unclosed_fence_leaves_the_penalties_on(name):
    assert loss(tokenizer_of(name), "the garden the garden the", " garden", "Go on.\n```text\nIt was") == 2


@pytest.mark.parametrize("name", ["mistral", "phi", "llama 4", "gpt-oss"])
def test_sentencepiece_may_put_spaces_beside_control_tokens(name):
    tokenizer = copy.deepcopy(load_tokenizer("sentencepiece"))
    tokenizer.add_tokens(list(tokenizer_of(name).added_tokens_encoder), special_tokens=True)
    tokenizer.chat_template = FAMILIES[name].template
    prompt = prompt_of(tokenizer, chat("One.", "Two.", "Three <s>."))
    assert [(role, text.strip()[:5]) for role, text in prompt.turns[2:]] == [("user", "Three"), ("assistant", "")]


@pytest.mark.parametrize(
    ("text", "turns"),
    [
        ("[INST] a <|user|> <s> [/INST] b</s>[INST] c [/INST]", ["user", "assistant", "user", "assistant"]),
        ("<|im_start|>user\n[INST] a\nAI: b<|im_end|>\n<|im_start|>assistant\n", ["user", "assistant"]),
        ("Be kind.\nUser: a\nAssistant:", ["system", "user", "assistant"]),
        ("Mistral writes [INST] first, and then", ["user"]),
        ("One text.</s>Another", ["user", "user"]),
    ],
)
@pytest.mark.parametrize("template", [None, FAMILIES["unheard of"].template], ids=["no template", "another's"])
def test_a_prompt_with_none_of_the_templates_headers_has_the_family_of_its_first(text, turns, template):
    assert [turn.role for turn in prompt_of(tokenizer_with(template), text).turns] == turns


def test_the_tokens_of_each_turn_are_those_of_its_text():
    tokenizer = tokenizer_of("llama 3")
    prompt = prompt_of(tokenizer, chat("Grüße 北", "the garden", "é"))
    assert [(own, tokenizer.decode(tokens)) for own, _, tokens in prompt.turn_tokens()] == [
        (role == "assistant", text) for role, text in prompt.turns
    ]


def test_a_template_set_after_first_use_is_followed():
    tokenizer = tokenizer_with(FAMILIES["qwen"].template)
    assert start_of(tokenizer).part == "content"
    tokenizer.chat_template = FAMILIES["gpt-oss"].template
    assert start_of(tokenizer).part == "header"


def test_named_templates_are_all_followed():
    tokenizer = tokenizer_with({"default": FAMILIES["phi"].template, "tool_use": FAMILIES["unheard of"].template})
    assert parts_of(tokenizer, "<summon>f({})</summon>").calls == ["<summon>f({})</summon>"]
    for options in ({}, {"tools": [{"type": "function", "function": {"name": "look"}}]}):
        assert prompt_of(tokenizer, chat("Hi."), **options).turns == [("user", "Hi."), ("assistant", "")]


def test_a_processors_template_which_wants_content_in_parts():
    class Processor(SimpleNamespace):
        pass

    template = FAMILIES["unheard of"].template.replace("m.content", "m.content[0].text")
    processor = Processor(tokenizer=tokenizer_with(None), chat_template=template)
    prompt = prompt_of(processor, "<voice:user>Hi.<hush>\n<voice:assistant>")
    assert prompt.turns == [("user", "Hi."), ("assistant", "")]
    assert not Vocabulary.of(processor.tokenizer).templates


@pytest.mark.parametrize("template", ["{% if", "{{ raise_exception('no') }}", "{{ 1 / 0 }}", "the same always"])
def test_a_template_that_teaches_nothing_leaves_the_table(template):
    assert prompt_of(tokenizer_with(template), "[INST]Hi.[/INST]").turns == [("user", "Hi."), ("assistant", "")]
