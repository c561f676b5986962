"""The push against a call that the last turns have already made."""

import pytest

from safedecode._base.adjustment import Adjustment
from safedecode._chat import ChatFormat, Prompt
from safedecode._tools import RepeatGuard
from safedecode._vocabulary import Vocabulary
from tests.support import load_tokenizer, read_rows, shared_path
from tests.tools.templates import BOUND, vocabulary
from tests.tools.test_guide import rendered

LIST = ("shell", {"command": "ls -l /srv/notes"})


def history(kind, turns):
    messages = [{"role": "user", "content": "Add a stylesheet."}]
    for at, ((name, arguments), result) in enumerate(turns):
        id_ = f"functions.{name}:{at}" if kind == "numbered" else f"turn{at:05}"
        call = {"id": id_, "function": {"name": name, "arguments": arguments}}
        messages.append({"role": "assistant", "content": "", "reasoning_content": f"Try {at}.", "tool_calls": [call]})
        messages.append({"role": "tool", "content": result, "tool_call_id": id_})
    return messages


def lowered(words, messages, reply, **options):
    """The reply's text from its first lowered token on; None if none is."""
    prompt = Prompt(words, words.encode(ChatFormat.of(words).render(messages, None, True)))
    guard, reader, tokens = RepeatGuard.of(3, prompt, words, **options), prompt.reader(), words.encode(reply)
    for at, token in enumerate(tokens if guard else ()):
        guard.push(adjustment := Adjustment())
        if any(token in ids for ids in (*adjustment.bans, *(ids for ids, _ in adjustment.shifts))):
            assert guard.pushing
            return words.join(tokens[at:]).decode()
        reader.feed(words.piece(token), token)
        guard.accept(words.piece(token), reader)
    return None


def after(kind, turns, call, controls=True, **options):
    return lowered(vocabulary(kind, controls), history(kind, turns), rendered(kind, [call]), **options)


@pytest.mark.parametrize("kind", BOUND)
@pytest.mark.parametrize("controls", [True, False])
def test_the_fourth_call_is_pushed_at_its_end_and_no_other_call_is(kind, controls):
    turns = [(LIST, "app.js")] * 3
    assert "notes" not in after(kind, turns, LIST, controls)
    assert after(kind, turns[:2], LIST, controls) is None
    for other in (("shell", {"command": "ls -l /srv/notes/css"}), ("shell", {"command": "pwd"}), ("run", LIST[1])):
        assert after(kind, turns, other, controls) is None


@pytest.mark.parametrize("kind", ["hermes", "array", "named", "numbered", "xml"])
def test_polling_and_paging_pass(kind):
    assert after(kind, [(LIST, f"{done}% done") for done in range(6)], LIST) is None
    pages = [("read", {"id": f"page{at:05}"}) for at in range(6)]
    assert after(kind, [(page, "(empty)") for page in pages], pages[-1]) is None


def test_a_users_turn_begins_the_count_again():
    messages = [*history("hermes", [(LIST, "app.js")] * 3), {"role": "user", "content": "Once more."}]
    assert lowered(vocabulary("hermes"), messages, rendered("hermes", [LIST])) is None


@pytest.mark.parametrize("kind", ["hermes", "bare", "xml", "pairs"])
@pytest.mark.parametrize("controls", [True, False])
def test_a_call_with_no_free_value_is_pushed_at_its_opener(kind, controls):
    for call in (("status", {}), ("status", {"verbose": True})):
        assert after(kind, [(call, "busy")] * 3, call, controls) == rendered(kind, [call])


def test_once_the_push_has_failed_it_is_against_any_call():
    stuck, variant, other = [(LIST, "app.js")] * 3, ("shell", {"command": "ls -l /srv/notes/"}), ("run", {})
    whole = rendered("hermes", [other])
    assert after("hermes", [*stuck, (variant, "app.js")], other) == whole
    assert after("hermes", [*stuck, (variant, "no such file"), *stuck], other) == whole
    assert after("hermes", [*stuck, stuck[0]], other, is_bound=True) == whole
    assert after("hermes", [*stuck, (variant, "news")], other) is None


def test_the_shared_loops_are_pushed_under_a_template_with_no_tools():
    words = Vocabulary.of(load_tokenizer("smollm2"))
    for case in read_rows(shared_path("cases/turns.jsonl")):
        assert lowered(words, case["prompt"], case["reply"])
