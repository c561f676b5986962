"""What a reply may repeat because it follows a source. Each case has a twin that is penalised."""

import pytest

from tests.penalties.support import penalised

SOURCE = (
    "The guests walked to the station in the rain, and the guests waited at the station for an hour. "
    "When the rain stopped, the guests walked home."
)
NOTE = "Please bring warm boots and a spare coat."


def hit(tokenizer, reply, prompt="Go on."):
    return [text for text, _ in penalised(tokenizer, reply, prompt, frequency_penalty=1.0, loop_guard=False)]


@pytest.mark.parametrize(
    "reply",
    [
        SOURCE.replace("guests", "tourists"),
        SOURCE.replace("walked", "walk").replace("waited", "wait"),
        SOURCE.replace("the station", "the old harbour"),
        SOURCE.replace(" for an hour", ""),
    ],
    ids=["replaced", "inflected", "inserted", "deleted"],
)
def test_an_edit_is_not_penalised_even_for_its_new_words(any_tokenizer, reply):
    assert hit(any_tokenizer, reply, f"Edit this as we agreed: {SOURCE}") == []
    assert hit(any_tokenizer, reply)


def test_tracking_ends_when_the_reply_leaves_its_source(tokenizer):
    reply = SOURCE + " Nobody who has ever owned a small boat on any northern lake would lend that boat."
    assert hit(tokenizer, reply, SOURCE) == ["boat"]


def test_a_word_may_come_as_often_as_the_prompt_has_it(tokenizer):
    prompt = "Order 1: lamp. Order 2: lamp."
    assert hit(tokenizer, "One lamp is here and one lamp is late.", prompt) == []
    assert hit(tokenizer, "One lamp is here and one lamp is late, so no lamp is lost.", prompt) == ["lamp"]


def test_a_value_may_repeat_a_fact_from_the_prose(any_tokenizer):
    prose = "We chose the copper kettle for its handle.\n\n"
    assert hit(any_tokenizer, prose + '{"item": "the copper kettle"}') == []
    assert hit(any_tokenizer, prose + "| a | b |\n| x | copper kettle |") == []
    assert hit(any_tokenizer, prose + '{"item": "a brass handle"}') == ["handle"]


def test_an_answer_may_repeat_its_draft(tokenizer):
    draft = "Our shop opens at noon, and the shop closes when the last customer leaves the shop."
    assert hit(tokenizer, f"<think>Try: {draft} Good.</think>{draft}") == []
    assert hit(tokenizer, f"<think>Hm.</think>{draft}") == ["shop", "shop"]


def test_a_sentence_may_come_back_under_each_item_if_the_request_says_so(any_tokenizer):
    reply = f"Monday is for hiking. {NOTE}\n\nFriday is for sailing. {NOTE}"
    assert hit(any_tokenizer, reply, "Plan two days. Close both with an identical reminder.") == []
    assert "boots" in hit(any_tokenizer, reply, "Plan two days.")
    assert "boots" in hit(any_tokenizer, f"{NOTE} {NOTE}", "Plan two days. Close both with an identical reminder.")


@pytest.mark.parametrize("path", ["src/app/report_card.py", "C:\\work\\report_card.py", "https://a.org/report_card.py"])
def test_a_file_is_named_by_the_end_of_its_path(any_tokenizer, path):
    reply = "The report is in report_card.py."
    assert hit(any_tokenizer, reply, f"Open {path}") == []
    assert hit(any_tokenizer, reply) == ["report"]


@pytest.mark.parametrize(
    "line", ["{}. fairly happy", "{}) **fairly happy**", "- fairly happy", "{}. It - fairly happy"]
)
def test_a_short_line_is_a_label(any_tokenizer, line):
    assert hit(any_tokenizer, "\n".join(line.format(number) for number in (1, 2, 3))) == []
    assert "happy" in hit(any_tokenizer, "\n".join(line.format(n) + " with all of it today" for n in (1, 2, 3)))
