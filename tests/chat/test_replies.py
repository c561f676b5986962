import pytest

from safedecode import Span, classify
from safedecode._chat import ChatFormat
from safedecode._reading import Zone
from safedecode._vocabulary import Vocabulary
from tests.chat.families import FAMILIES, parts_of, prompt_of, read, start_of, tokenizer_of, tokenizer_with
from tests.support import scores_after

either_spelling = pytest.mark.parametrize("controls", [True, False], ids=["control tokens", "text"])
THOUGHT, ANSWER = "Let me see.\n```py\nunclosed", "It is raining."


def opening(family):
    """What the model writes before its answer when it does not reason."""
    return (family.thought.partition("@")[2] if family.prompt else "") + family.answer.partition("@")[0]


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thought])
@either_spelling
def test_reasoning_is_told_from_the_answer(name, controls):
    family, tokenizer = FAMILIES[name], tokenizer_of(name, controls)
    opener, _, closer = family.thought.removeprefix(family.prompt).partition("@")
    reader = read(tokenizer, opener + THOUGHT)
    assert (reader.part, reader.to_content) == ("reasoning", closer + family.answer.partition("@")[0])
    reply = opener + THOUGHT + reader.to_content + ANSWER
    reader = read(tokenizer, reply)
    assert (reader.part, reader.mode, reader.zone, reader.answers) == ("content", "prose", Zone.TEXT, 1)
    assert parts_of(tokenizer, reply)[1:4] == (THOUGHT, ANSWER, [])


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.call and name != "llama 3"])
@either_spelling
def test_a_call_is_protected_and_told_from_content(name, controls):
    family, tokenizer = FAMILIES[name], tokenizer_of(name, controls)
    call = family.calls.replace("@", family.call.replace("NAME", "look").replace("ARGUMENTS", '{"city": "New York"}'))
    reasoning = family.thought.partition("@")[2] if family.prompt else ""
    reader = read(tokenizer, reasoning + call.partition(" York")[0])
    assert (reader.part, reader.zone) == ("call", Zone.CODE)
    parts = parts_of(tokenizer, reasoning + call)
    assert (parts.content, [text.strip() for text in parts.calls]) == ("", [call.strip()])


@pytest.mark.parametrize("name", FAMILIES)
@either_spelling
@pytest.mark.parametrize(
    "mention",
    [
        "Mistral writes [TOOL_CALLS] before a call, and Claude <thinking> before a thought. That is",
        "[TOOL_CALLS] is a marker, as is\n<thinking> and so on. That is",
        "Use <tool_call>, <think> or <|channel|>.\nAll of that is",
        "It begins with [TOOL_CALLS]\nand that is",
        "The marker:\n[TOOL_CALLS]\n\nThat is",
        "Write `<tool_call>{}` or\n```\n<think>\n<tool_call>{\n```\nThat is",
    ],
)
def test_a_marker_that_is_only_mentioned_changes_nothing(name, controls, mention):
    tokenizer, reply = tokenizer_of(name, controls), opening(FAMILIES[name]) + mention
    reader, parts = read(tokenizer, reply), parts_of(tokenizer, reply)
    assert (reader.part, reader.mode, reader.zone) == ("content", "prose", Zone.TEXT)
    assert (parts.reasoning, parts.content, parts.calls) == ("", mention, [])


@pytest.mark.parametrize("text", ["The marker is [TOOL_CALLS]", "<tool_call> opens a call.", "See <function= here."])
def test_classify_takes_no_mention_for_a_call(text):
    assert classify(text) == [Span("prose", 0, len(text))]


@pytest.mark.parametrize("name", ["phi", "mistral"])
def test_a_call_with_no_closer_ends_where_a_sentence_follows_it(name):
    reply = 'It writes [TOOL_CALLS][{"name": "f"}] and then it stops for'
    reader = read(tokenizer_of(name), reply)
    assert (reader.part, reader.mode, reader.zone) == ("content", "prose", Zone.TEXT)
    assert [span.mode for span in classify(reply)] == ["prose", "json", "prose"]


def test_a_control_token_is_not_matched_by_its_spelling():
    tokenizer = tokenizer_of("qwen")
    encode = Vocabulary.of(tokenizer).encode
    assert read(tokenizer, [*encode("<think>"), *encode("</"), *encode("think>")]).part == "reasoning"
    assert read(tokenizer, [*encode("<"), *encode("think>")]).part == "content"


def test_a_model_with_no_markers_of_its_own_may_use_anothers():
    parts = parts_of(tokenizer_of("phi"), '<think>\nHm.\n</think>\nSure.\n<tool_call>{"name": "f"}</tool_call>\nDone.')
    assert parts[1:4] == ("Hm.", "Sure.\n\nDone.", ['<tool_call>{"name": "f"}</tool_call>'])
    assert parts_of(tokenizer_of("qwen"), '[TOOL_CALLS][{"name": "f"}]').calls == []


@either_spelling
def test_a_header_says_how_it_may_end(controls):
    tokenizer = tokenizer_of("gpt-oss", controls)
    assert start_of(tokenizer).header_endings == ("<|channel|>final<|message|>", "<|channel|>analysis<|message|>")
    reader = read(tokenizer, "<|channel|>ana")
    assert (reader.part, reader.zone, reader.header_endings) == ("header", Zone.SYNTAX, ("lysis<|message|>",))
    assert reader.to_content == "lysis<|message|><|end|><|start|>assistant<|channel|>final<|message|>"
    reader = read(tokenizer, "<|channel|>analysis<|message|>Hm.<|end|><|start|>")
    assert reader.header_endings == ("assistant<|channel|>final<|message|>",)


@pytest.mark.parametrize(
    ("reply", "content", "calls"),
    [
        ("<|channel|>final <|constrain|>json<|message|>{}", "{}", 0),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=python<|channel|>x<|message|>1",
            "Wait.",
            1,
        ),
        ("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>", "", 1),
        ("No header at all.", "No header at all.", 0),
    ],
)
def test_headers_that_the_template_never_writes(reply, content, calls):
    parts = parts_of(tokenizer_of("gpt-oss"), reply)
    assert (parts.content, len(parts.calls)) == (content, calls)


def test_a_long_open_end_still_begins_in_its_reasoning():
    text = "<voice:user>Hi.<hush>\n<voice:assistant><ponder>" + "It is raining.\n\n" * 1000
    assert prompt_of(tokenizer_of("unheard of"), text).reader().part == "reasoning"


def test_a_tag_may_hold_a_space():
    tokenizer = tokenizer_with(
        FAMILIES["phi"]._replace(call="<｜DSML｜ calls><f NAME>ARGUMENTS</｜DSML｜ calls>").template
    )
    assert parts_of(tokenizer, "<｜DSML｜ calls><f a>{}</｜DSML｜ calls>Done.").content == "Done."


def test_a_schema_lets_the_model_write_its_header():
    tokenizer = tokenizer_of("gpt-oss")

    def allowed(reply):
        scores = scores_after(tokenizer, reply, schema={"type": "object"})
        return {tokenizer.decode(token) for token in scores.isfinite().nonzero().flatten().tolist()}

    assert allowed("") & {"<|channel|>", "{"} == {"<|channel|>"}
    assert {text[0] for text in allowed("<|channel|>")} == {"a", "f"}
    assert allowed("<|channel|>final<|message|>") & {"{", "a"} == {"{"}


def test_a_generation_prompt_shows_reasoning_that_history_drops():
    family = FAMILIES["phi"]._replace(prompt="<ponder>\n")
    tokenizer = tokenizer_with(family.template + "{# cut at </ponder> #}")
    assert parts_of(tokenizer, "Hm.\n</ponder>\n\nYes.")[1:3] == ("Hm.", "Yes.")


def test_a_response_template_gives_what_the_chat_template_does_not():
    tokenizer = tokenizer_with(FAMILIES["phi"].template)
    tokenizer.response_template = {
        "fields": {
            "thinking": {"open": "<muse>", "close": ["</muse>"]},
            "tool_calls": {"open_pattern": r"\s*<\|do\|>(?P<name>\w+)", "close": "<|done|>"},
        }
    }
    assert parts_of(tokenizer, "<muse>Hm.</muse>Yes.<|do|>f{}<|done|>")[1:4] == ("Hm.", "Yes.", ["<|do|>f{}<|done|>"])


def test_only_control_tokens_with_no_place_in_a_reply_are_silent():
    tokenizer = tokenizer_with(FAMILIES["kimi"].template)
    tokenizer.add_tokens(["<td>", "<b>", "[1]", "<target>", "<think>", "<|fim_pad|>"])
    vocabulary = Vocabulary.of(tokenizer)
    silent = {vocabulary.piece(token).decode() for token in ChatFormat.of(vocabulary).silent}
    assert silent == {"<s>", "</s>", "<|fim_pad|>"} | {
        f"<|im_{name}|>" for name in "user assistant system middle end".split()
    }
    assert vocabulary.special.isdisjoint(vocabulary.encode("<td><b>[1]<target>"))


def test_reasoning_that_a_template_shows_only_as_an_empty_block_is_closed_on_a_new_line():
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think>\n\n</think>\n{% endif %}{% endif %}"
    )
    tokenizer = tokenizer_with(template)
    assert read(tokenizer, "<think>\nSo").to_content.startswith("\n</think>")
