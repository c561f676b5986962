"""A value that the mask refuses is finished, and then written as the schema wants it, or reported whole."""

import re

import pytest

from safedecode import Change
from safedecode._schema import Conversion, Rejection, Unchanged
from safedecode._schema.changes import MaskedToken, RefusedValue, overruled_values
from safedecode._values import Conventions
from safedecode._vocabulary import Vocabulary
from tests.schema.driver import begin, replay
from tests.schema.finishing import Writer, finish

DATE, TIME, MOMENT, EMAIL = ({"type": "string", "format": name} for name in ("date", "time", "date-time", "email"))
TEXT, NUMBER, INTEGER, BOOLEAN = ({"type": name} for name in ("string", "number", "integer", "boolean"))
MAYBE_NUMBER = {"type": ["number", "null"]}
CURRENCY = {"enum": ["USD", "EUR"]}


def row_of(kind):
    properties = {"v": kind, "next": INTEGER}
    return {"type": "object", "properties": properties, "required": ["v", "next"], "additionalProperties": False}


def write(tokenizer, kind, said, conventions=None, doubt=20, **options):
    model = Writer(Vocabulary.of(tokenizer), '{"v": ', said, ', "next": 7}', doubt=doubt)
    return finish(*begin(row_of(kind), tokenizer, 60), model, conventions, **options)


def verdict_of(tokenizer, schema, written, *pieces, prefill=""):
    """What the guide makes of the pieces, of which the first was refused after the written text."""
    vocabulary = Vocabulary.of(tokenizer)
    guide, reader = begin(schema, tokenizer, None, prefill=prefill)
    replay(guide, reader, vocabulary, vocabulary.spell(written))
    ahead = guide.look_ahead(pieces[0].encode(), Conventions())
    if ahead is None:
        return None
    for piece in pieces:
        assert not ahead.is_over
        ahead.read(piece.encode())
    return ahead.verdict()


@pytest.mark.parametrize(
    ("kind", "said", "value"),
    [
        (DATE, '"12/25/2024"', "2024-12-25"),
        (DATE, '"27/03/2018"', "2018-03-27"),
        (DATE, '"3. März 2025"', "2025-03-03"),
        (DATE, "2024-12-25", "2024-12-25"),
        (TIME, '"5:30 pm"', "17:30:00"),
        (TIME, '"17:30"', "17:30:00"),
        (MOMENT, '"2024-12-25 17:30 UTC"', "2024-12-25T17:30:00Z"),
        ({"type": "string", "pattern": r"^\d\d:\d\d$"}, '"5:30 pm"', "17:30"),
        (MAYBE_NUMBER, '"-250.00"', -250),
        (MAYBE_NUMBER, "None", None),
        (NUMBER, "$1,200.50", 1200.5),
        (NUMBER, "1,200.50", 1200.5),
        (NUMBER, '"1.200,50 €"', 1200.5),
        (NUMBER, "12 USD", 12),
        (INTEGER, "1,200", 1200),
        (INTEGER, "1 200", 1200),
        (INTEGER, '"3.00"', 3),
        ({"enum": [1, 2, 3]}, '"three"', 3),
        (BOOLEAN, "True", True),
        (BOOLEAN, '"false"', False),
        (CURRENCY, '"eur"', "EUR"),
        (TEXT, "12.50", "12.50"),
        (TEXT, "'Oslo'", "Oslo"),
        (TEXT, '"Press "Save" and then "Close"."', 'Press "Save" and then "Close".'),
        (TEXT, '"She said "yes", "no" and "maybe""', 'She said "yes", "no" and "maybe"'),
        (TEXT, '"A 5" disk, at 2 o"clock"', 'A 5" disk, at 2 o"clock'),
        (TEXT, '"Send {"a": "b", "c": 1} now"', 'Send {"a": "b", "c": 1} now'),
        (TEXT, '"one\ntwo\tthree"', "one\ntwo\tthree"),
        (TEXT, r'"C:\Users\Ann"', r"C:\Users\Ann"),
        (TEXT, r'"it\'s"', "it's"),
    ],
)
def test_another_spelling_is_converted_and_is_no_change(any_tokenizer, kind, said, value):
    outcome = write(any_tokenizer, kind, said).guide.outcome()
    assert (outcome.data, outcome.changes) == ({"v": value, "next": 7}, ())


@pytest.mark.parametrize(
    ("kind", "said", "wanted"),
    [
        (CURRENCY, '"JPY"', "JPY"),
        (EMAIL, '"no e-mail known"', "no e-mail known"),
        (INTEGER, "0.46", "0.46"),
        (INTEGER, "null", "null"),
        (INTEGER, '"N/A"', "N/A"),
        (INTEGER, '""', ""),
        (TEXT, "null", "null"),
        (TEXT, '["Oslo", "Rome"]', '["Oslo", "Rome"]'),
        (NUMBER, "12k", "12k"),
        (NUMBER, "12 kg", "12 kg"),
        (NUMBER, "1,200", "1,200"),
        (MAYBE_NUMBER, '"about 5"', "about 5"),
        ({"type": "integer", "maximum": 100}, '"250"', "250"),
        ({"type": "integer", "minimum": 10}, "5", "5"),
        ({"type": "string", "maxLength": 5}, '"Hello there"', "Hello there"),
        (DATE, '"04/05/2024"', "04/05/2024"),
        (DATE, '"March 4"', "March 4"),
        (MOMENT, '"2024-12-25"', "2024-12-25"),
        (TEXT, r'"C:\Users\new"', r"C:\Users\new"),
        (TEXT, '"Oslo" (I think)', 'Oslo" (I think)'),
    ],
)
@pytest.mark.parametrize("doubt", [20, 0.5], ids=["sure", "unsure"])
def test_anything_else_is_reported_whole_however_unsure_the_model_was(tokenizer, kind, said, wanted, doubt):
    finished = write(tokenizer, kind, said, doubt=doubt)
    assert finished.verdicts[0] == Rejection(wanted)
    assert Change("/v", "schema", wanted) in finished.guide.outcome().changes


def test_the_locale_and_today_settle_what_is_ambiguous(tokenizer):
    conventions = Conventions.of("en_GB", "2019-03-01")
    cases = [(DATE, '"04/05/2024"', "2024-05-04"), (DATE, '"tomorrow"', "2019-03-02"), (NUMBER, "1,200", 1200)]
    for kind, said, value in cases:
        outcome = write(tokenizer, kind, said, conventions).guide.outcome()
        assert (outcome.data["v"], outcome.changes) == (value, ())


@pytest.mark.parametrize(
    ("written", "wanted", "is_reported"),
    [("1.200", "1.200", False), ('"OSLO"', "Oslo", False), ('"Oslo!"', "Oslo", True), ('"null"', "null", True)],
)
def test_a_refused_value_is_no_change_if_it_comes_out_the_same(written, wanted, is_reported):
    refused = [RefusedValue(("v",), wanted, 0.5)]
    values = overruled_values(f'{{"v": {written}}}'.encode(), [MaskedToken(7, b"?", 0)], "", refused=refused)
    assert [value.change for value in values] == ([Change("/v", "schema", wanted)] if is_reported else [])


@pytest.mark.parametrize(
    ("written", "wanted"),
    [("", "```"), ("", "Sure"), ("{", "'"), ('{"', "other"), ('{"v"', " ="), ('{"v":', " " * 40), ('{"v": 1, "', "x")],
)
def test_keys_whitespace_and_wrapping_cost_nothing(tokenizer, written, wanted):
    assert verdict_of(tokenizer, row_of(INTEGER), written, wanted) is None


def test_what_follows_a_sound_value_changes_nothing(tokenizer):
    assert verdict_of(tokenizer, row_of(INTEGER), '{"v": 1', "}") == Unchanged("1")
    assert verdict_of(tokenizer, row_of(TEXT), '{"v": "a', '"}') == Unchanged("a")
    assert verdict_of(tokenizer, row_of(TEXT), '{"v": "a"', ' "', 'next":') == Unchanged("a")
    assert verdict_of(tokenizer, row_of(TEXT), '{"v": "a",', " //") == Unchanged("a")
    assert verdict_of(tokenizer, {"items": INTEGER, "maxItems": 2}, "[1,2", ",") == Unchanged("2")


def test_a_key_with_no_quotes_is_not_taken_for_more_of_the_string_before_it(tokenizer):
    model = Writer(Vocabulary.of(tokenizer), '{"v": ', '"Oslo"', ", next: 7}")
    finished = finish(*begin(row_of(TEXT), tokenizer, 30), model)
    assert finished.verdicts[0] == Unchanged("Oslo")
    assert "/v" not in finished.guide.outcome().forced


def test_a_string_that_lacks_its_closing_quote_does_not_swallow_the_next_member(tokenizer):
    assert verdict_of(tokenizer, row_of(TEXT), '{"v": "Oslo,', "\n", ' "next":') == Rejection("Oslo")


def test_a_value_that_does_not_end_is_refused_at_a_bound(tokenizer):
    vocabulary = Vocabulary.of(tokenizer)
    guide, reader = begin(row_of(DATE), tokenizer, None)
    ahead = replay(guide, reader, vocabulary, vocabulary.spell('{"v": "')).look_ahead(b"la ", Conventions())
    reads = 0
    while not ahead.is_over:
        ahead.read(b"la ")
        reads += 1
    assert reads < 60
    assert ahead.verdict() == Rejection(" ".join(["la"] * reads))


def test_only_what_differs_is_taken_back(tokenizer):
    verdict = verdict_of(tokenizer, row_of(TEXT), '{"v": "Press "', "Save", '""}')
    assert verdict == Conversion(1, rb'\"Save\""', 'Press "Save"')


def test_a_value_may_begin_inside_the_refused_token(tokenizer):
    assert verdict_of(tokenizer, row_of(INTEGER), '{"v', '":"', "12", '",') == Conversion(0, b'":12', "12")


def test_what_the_prompt_wrote_is_never_taken_back(tokenizer):
    assert verdict_of(tokenizer, row_of(DATE), "", "/25/2024", '",', prefill='{"v": "12') == Rejection("12/25/2024")
    verdict = verdict_of(tokenizer, row_of(DATE), "12", "/25/2024", '",', prefill='{"v": "')
    assert verdict == Conversion(2, b'2024-12-25"', "12/25/2024")


def test_a_value_is_looked_at_once_and_never_converted_after_the_mask_has_bent_it(tokenizer):
    finished = write(tokenizer, DATE, '"04/05/2024"')
    assert finished.verdicts.count(Rejection("04/05/2024")) == 1
    assert not any(isinstance(verdict, Conversion) for verdict in finished.verdicts)


@pytest.mark.parametrize(
    ("schema", "before", "said", "after", "data"),
    [
        ({"type": "array", "items": DATE}, '["2024-01-01", ', '"12/25/2024"', "]", ["2024-01-01", "2024-12-25"]),
        ({"type": "array", "items": TEXT}, "[", '"say "a", "b" now"', ', "c"]', ['say "a", "b" now', "c"]),
        ({"additionalProperties": {"items": NUMBER}}, '{"é": [', '"5"', "]}", {"é": [5]}),
        (DATE, "", '"12/25/2024"', "", "2024-12-25"),
        (NUMBER, "", "$1,200.50", "", 1200.5),
        (TEXT, "", '"Press "Save" now"', "", 'Press "Save" now'),
        (CURRENCY, "", '"eur"', "", "EUR"),
        (re.compile(r"\d{4}-\d\d-\d\d"), "", "12/25/2024", "", "2024-12-25"),
    ],
)
def test_in_arrays_and_alone(tokenizer, schema, before, said, after, data):
    finished = finish(*begin(schema, tokenizer, 60), Writer(Vocabulary.of(tokenizer), before, said, after))
    assert (finished.guide.outcome().data, finished.guide.outcome().changes) == (data, ())


def test_prose_around_a_lone_word_is_no_part_of_it(tokenizer):
    assert verdict_of(tokenizer, re.compile("yes|no"), "yes", ",") is None
    assert verdict_of(tokenizer, CURRENCY, "", "EUR") is None


def test_an_item_that_the_mask_left_out_is_reported_at_its_array(tokenizer):
    model = Writer(Vocabulary.of(tokenizer), "[", '"many"', "]")
    outcome = finish(*begin({"type": "array", "items": INTEGER}, tokenizer, 60), model).guide.outcome()
    assert (outcome.data, outcome.changes) == ([], (Change("", "schema", "many"),))


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        (MAYBE_NUMBER, '"-250.00"'),
        (TEXT, '"Press "Save" and then "Close"."'),
        (TEXT, '"He said "Yes", then left"'),
        (TEXT, '"A 5" disk"'),
        (EMAIL, '"no e-mail known"'),
        (DATE, '"27/03/2018"'),
    ],
)
@pytest.mark.parametrize("doubt", [20, 0.5], ids=["sure", "unsure"])
def test_with_no_look_ahead_one_token_still_shows_it(any_tokenizer, kind, said, doubt):
    outcome = write(any_tokenizer, kind, said, doubt=doubt, looks_ahead=False).guide.outcome()
    assert outcome.forced[:1] == ["/v"]
