"""A refused value is finished with no mask, and then written as the schema wants it, or reported whole."""

import datetime
import json
from typing import Literal

import pytest
import torch
from pydantic import create_model

import safedecode
from safedecode import Change, PolicyError
from safedecode._vocabulary import Vocabulary
from tests.hosts.decoding.scripted import ScriptedModel, saying
from tests.server.conftest import hermes_tokenizer
from tests.support import scripted_model

EMAIL = {"type": "object", "properties": {"value": {"type": "string", "format": "email"}}, "required": ["value"]}


def on_generate(tokenizer, *replies):
    """The same model behind transformers' `generate`, as one that takes pictures is."""
    scores_after = saying(Vocabulary.of(tokenizer), *replies)

    def scores_of_rows(ids, scores):
        return torch.stack([torch.from_numpy(scores_after(row)) for row in ids.tolist()])

    return scripted_model(tokenizer, scores_of_rows)


@pytest.fixture(params=[ScriptedModel, on_generate], ids=["an engine", "generate"])
def speaker(request):
    return request.param


def row(kind):
    return create_model("Row", value=kind, more=(int | None, None))


def document(value):
    return f'{{"value": {value}, "more": 7}}'


@pytest.mark.parametrize(
    ("kind", "said", "written", "options"),
    [
        (datetime.date, '"12/25/2024"', '"2024-12-25"', {}),
        (datetime.date, '"27/03/2018"', '"2018-03-27"', {}),
        (datetime.date, '"04/05/2024"', '"2024-05-04"', {"locale": "en_GB"}),
        (datetime.date, '"tomorrow"', '"2019-03-02"', {"today": datetime.date(2019, 3, 1)}),
        (datetime.date, '"3. März 2025"', '"2025-03-03"', {}),
        (datetime.time, '"5:30 pm"', '"17:30:00"', {}),
        (float | None, '"-250.00"', "-250.00", {}),
        (float, '"$1,200.50"', "1200.50", {}),
        (float, "1,200.50", "1200.50", {}),
        (bool, '"true"', "true", {}),
        (str, '"Press "Save" and then "Close"."', r'"Press \"Save\" and then \"Close\"."', {}),
        (str, '"Two\nlines"', r'"Two\nlines"', {}),
    ],
)
def test_another_spelling_is_converted_whole_and_in_a_stream(tokenizer, speaker, kind, said, written, options):
    model = speaker(tokenizer, document(said), document(written))
    options = {"schema": row(kind), "logprobs": True, **options}
    result = safedecode.generate(model, tokenizer, "Read it.", **options)
    assert (result.text, result.changes, result.attempts) == (document(written), (), 2)
    assert tokenizer.decode(result.token_ids) == result.text
    assert len(result.logprobs) == len(result.token_ids)
    events = list(safedecode.stream(model, tokenizer, "Read it.", **options))
    assert "".join(event.text for event in events) == result.text
    assert events[-1].result == result


@pytest.mark.parametrize(
    ("schema", "said", "wanted", "options"),
    [
        (row(Literal["USD", "EUR"]), '"JPY"', "JPY", {}),
        (row(int), "0.46", "0.46", {}),
        (row(datetime.date), '"04/05/2024"', "04/05/2024", {}),
        (row(datetime.date), '"March 4"', "March 4", {}),
        (row(datetime.date), '"12/25/2024"', "12/25/2024", {"retry_overruled": False}),
        (EMAIL, '"no e-mail known"', "no e-mail known", {}),
    ],
)
def test_anything_else_is_reported_whole(tokenizer, speaker, schema, said, wanted, options):
    model = speaker(tokenizer, document(said))
    result = safedecode.generate(model, tokenizer, "Read it.", schema=schema, max_new_tokens=60, **options)
    assert (result.valid, result.attempts) == (True, 1)
    assert Change("/value", "schema", wanted) in result.changes


@pytest.mark.parametrize("budget", range(19, 34))
def test_a_conversion_keeps_the_budgets_promise_and_hides_nothing(tokenizer, budget):
    model = ScriptedModel(tokenizer, document('"12/25/2024"'), document('"2024-12-25"'))
    result = safedecode.generate(model, tokenizer, "Hi", schema=row(datetime.date), max_new_tokens=budget)
    assert result.valid
    assert len(result.token_ids) <= budget
    assert result.data.value == datetime.date(2024, 12, 25) or "/value" in result.forced


def test_a_reply_with_nothing_overruled_costs_no_extra_pass(tokenizer):
    model = ScriptedModel(tokenizer, document('"2024-12-25"'))
    result = safedecode.generate(model, tokenizer, "Hi", schema=row(datetime.date), drafts=False)
    assert (len(model.passes), result.attempts) == (len(result.token_ids) + 1, 1)


def test_each_value_and_each_row_is_revised_by_itself(tokenizer, speaker):
    days = ["12/25/2024", "13/01/2025", "2025-02-01", "March 3, 2025"]
    iso = ["2024-12-25", "2025-01-13", "2025-02-01", "2025-03-03"]
    model = speaker(tokenizer, *(json.dumps(iso[:done] + days[done:]) for done in range(5)))
    dates, texts = safedecode.generate(model, tokenizer, ["Hi", "Hi there"], schemas=[list[datetime.date], list[str]])
    assert (json.loads(dates.text), dates.changes) == (iso, ())
    assert (texts.data, texts.attempts) == (days, 1)


@pytest.mark.parametrize(("said", "is_offered"), [("12/25/2024", True), ("unknown", False)])
def test_a_call_is_offered_once_its_value_is_converted(speaker, said, is_offered):
    call = '<tool_call>\n{"name": "book", "arguments": {"day": "%s"}}\n</tool_call>'
    tools = [{"name": "book", "parameters": {"properties": {"day": {"type": "string", "format": "date"}}}}]
    model = speaker(hermes_tokenizer(), call % said, call % "2024-12-25")
    result = safedecode.generate(model, hermes_tokenizer(), "Book 25 Dec 2024.", tools=tools, source=True)
    if is_offered:
        assert [call.arguments for call in result.tool_calls] == [{"day": "2024-12-25"}]
        assert result.evidence == {"/0/arguments/day": (5, 16)}
    else:
        assert result.tool_calls == []
        assert result.withheld_tool_calls[0].changes == (Change("/day", "schema", "unknown"),)


def test_explain_shows_the_reply_as_it_was_written_in_the_end(tokenizer, speaker):
    model = speaker(tokenizer, document('"12/25/2024"'), document('"2024-12-25"'))
    explanation = safedecode.explain(model, tokenizer, "Hi", schema=row(datetime.date))
    assert "".join(token.text for token in explanation.tokens) == document('"2024-12-25"')
    assert [token.id for token in explanation.tokens][:-1] == explanation.result.token_ids


def test_a_source_places_each_value_or_lists_it(tokenizer):
    model = ScriptedModel(tokenizer, document('"Bolt Ltd"'))
    options = {"schema": row(str)}
    results = safedecode.generate(model, tokenizer, ["A", "B"], source=["From BOLT LTD.", "Only 7."], **options)
    assert [(each.evidence, each.ungrounded) for each in results] == [
        ({"/value": (5, 13)}, ["/more"]),
        ({"/more": (5, 6)}, ["/value"]),
    ]
    messages = [{"role": "system", "content": "Bolt Ltd"}, {"role": "user", "content": "7"}]
    assert safedecode.generate(model, tokenizer, messages, source=True, **options).ungrounded == ["/value"]
    assert safedecode.generate(model, tokenizer, messages, **options).evidence is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": "Text"}, "source would have no effect without a schema or tools"),
        ({"source": ["One", "Two"], "schema": int}, "source has 2 texts, but there are 1 prompts"),
        ({"locale": "klingon", "schema": int}, "locale must name a known locale"),
        ({"today": "1 March", "schema": int}, "today must be a date"),
    ],
)
def test_a_bad_option_is_named(tokenizer, options, cause):
    with pytest.raises(PolicyError, match=cause):
        safedecode.generate(ScriptedModel(tokenizer), tokenizer, "Hi", **options)


def test_beams_say_that_they_convert_nothing(tokenizer):
    model = on_generate(tokenizer, document(1))
    with pytest.warns(UserWarning, match="locale has no effect"):
        safedecode.generate(model, tokenizer, "Hi", schema=row(int), locale="de", num_beams=2)


@pytest.mark.parametrize("drafts", [True, False])
def test_a_prefill_that_ends_at_a_closing_quote_keeps_its_remaining_keys(tokenizer, drafts):
    model = ScriptedModel(tokenizer, document('"tea"'))
    own_scores = model.scores_after

    def scores_after(ids):
        """A lone quote is one that it has seen only before the object's end."""
        scores = own_scores(ids)
        if tokenizer.decode(ids[-2:]) == 'tea"':
            scores[model.vocabulary.ids[b"}"]] = 5
        return scores

    model.scores_after = scores_after
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '{"value": "tea"'}]
    assert safedecode.generate(model, tokenizer, messages, schema=row(str), drafts=drafts).data.more == 7


def test_an_item_that_is_lost_just_after_a_converted_one_is_reported(tokenizer):
    schema = {"type": "array", "items": {"type": "string", "format": "date"}, "maxItems": 1}
    model = ScriptedModel(tokenizer, '["12/25/2024", "2025-01-01"]', '["2024-12-25", "2025-01-01"]')
    result = safedecode.generate(model, tokenizer, "Hi", schema=schema)
    assert (result.data, result.forced) == (["2024-12-25"], [""])


@pytest.mark.parametrize(
    ("kind", "said", "written"),
    [
        (datetime.date, "25/12/2024 17:30", "2024-12-25"),
        (datetime.date, "2024-12-25T17:30:00", "2024-12-25"),
        (datetime.date, "Dec 25, 2024, 5:30 pm", "2024-12-25"),
        (datetime.time, "25/12/2024 17:30", "17:30:00"),
    ],
)
def test_half_of_a_date_with_a_time_is_kept_and_reported(tokenizer, kind, said, written):
    model = ScriptedModel(tokenizer, document(f'"{said}"'), document(f'"{written}"'))
    result = safedecode.generate(model, tokenizer, "Hi", schema=row(kind))
    assert (result.data.value.isoformat(), result.changes) == (written, (Change("/value", "schema", said),))


def test_a_call_with_half_of_a_date_with_a_time_is_withheld():
    call = '<tool_call>\n{"name": "book", "arguments": {"day": "%s"}}\n</tool_call>'
    tools = [{"name": "book", "parameters": {"properties": {"day": {"type": "string", "format": "date"}}}}]
    model = ScriptedModel(hermes_tokenizer(), call % "25/12/2024 17:30", call % "2024-12-25")
    (withheld,) = safedecode.generate(model, hermes_tokenizer(), "Hi", tools=tools).withheld_tool_calls
    assert (withheld.arguments, withheld.forced) == ({"day": "2024-12-25"}, ["/day"])
