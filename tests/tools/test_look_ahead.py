"""A call's values are finished and converted as a document's are, in each kind of format."""

import pytest

from harness.calling import Conversation
from safedecode import Change
from safedecode._schema import Rejection
from tests.schema.finishing import Writer, finish
from tests.tools.templates import BOUND, vocabulary
from tests.tools.test_guide import rendered

DATE = {"type": "string", "format": "date"}
JSON_STYLE = ["hermes", "bare", "array", "named", "section", "numbered", "channels"]


def call(kind, schema, value, *, spelt=None, controls=True, **options):
    """The model writes the value as the template does, or as it is `spelt`."""
    parameters = {"type": "object", "properties": {"v": schema, "next": {"type": "integer"}}, "required": ["v", "next"]}
    words = vocabulary(kind, controls)
    conversation = Conversation(words, [{"name": "book", "parameters": parameters}], budget=140)
    before, own, after = rendered(kind, [("book", {"v": value, "next": 7})]).partition(str(value))
    if before.endswith('"') and kind in JSON_STYLE:
        before, own, after = before[:-1], f'"{own}"', after[1:]
    return finish(conversation.guide, conversation.reader, Writer(words, before, spelt or own, after), **options)


def made(finished):
    return [(each.arguments, each.changes) for each in finished.guide.calls]


@pytest.mark.parametrize("kind", BOUND)
@pytest.mark.parametrize("controls", [True, False])
def test_a_date_is_converted(kind, controls):
    assert made(call(kind, DATE, "12/25/2024", controls=controls)) == [({"v": "2024-12-25", "next": 7}, ())]


@pytest.mark.parametrize("kind", BOUND)
@pytest.mark.parametrize("spelt", ["$1,200.50", "1,200.50", '"1200.50"'])
def test_a_number_is_converted(kind, spelt):
    assert made(call(kind, {"type": "number"}, 98765, spelt=spelt)) == [({"v": 1200.5, "next": 7}, ())]


@pytest.mark.parametrize("kind", JSON_STYLE)
def test_a_bare_quote_is_escaped(kind):
    finished = call(kind, {"type": "string"}, "TEXT", spelt='"Press "Save" now"')
    assert made(finished) == [({"v": 'Press "Save" now', "next": 7}, ())]


@pytest.mark.parametrize("kind", JSON_STYLE)
def test_with_no_look_ahead_a_bare_quote_is_reported(kind):
    finished = call(kind, {"type": "string"}, "TEXT", spelt='"Press "Save" now"', looks_ahead=False)
    assert finished.guide.calls[0].forced[:1] == ["/v"]


@pytest.mark.parametrize("kind", BOUND)
def test_a_right_call_costs_nothing(kind):
    finished = call(kind, DATE, "2024-12-25")
    assert (finished.verdicts, made(finished)) == ([], [({"v": "2024-12-25", "next": 7}, ())])


@pytest.mark.parametrize("kind", BOUND)
def test_anything_else_is_reported_whole(kind):
    finished = call(kind, {"enum": ["USD", "EUR"]}, "Japanese yen")
    assert finished.verdicts[0] == Rejection("Japanese yen")
    assert finished.guide.calls[0].changes[0] == Change("/v", "schema", "Japanese yen")
