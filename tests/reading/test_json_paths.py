import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from safedecode._reading import Reader, to_pointer, value_spans
from safedecode._reading.json_cursor import JsonCursor, PartialJson, Scalar

DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def cursor_after(text):
    cursor = JsonCursor()
    assert cursor.read(text) == len(text)
    return cursor


@pytest.mark.parametrize(
    ("text", "pointer", "next_path"),
    [
        ("", "", ()),
        ('{"items": [1, [], {}, {"city": "Ja', "/items/3/city", None),
        ('{"items": [1, ', "/items", ("items", 1)),
        ('{"items": [12', "/items/0", None),
        ('{"a": {"b": tr', "/a/b", None),
        ('{"a": {"b": true', "/a", None),
        ('{"a": {"b": 1, "c', "/a", None),
        ('{"a": {"b":', "/a", ("a", "b")),
        (r'{"a/b~\u00e9\ud83d\ude00\"": "', '/a~1b~0é😀"', None),
    ],
)
def test_the_cursor_knows_its_path(text, pointer, next_path):
    cursor = cursor_after(text)
    assert (cursor.pointer, cursor.next_path) == (pointer, next_path)


def test_reading_stops_where_json_does():
    assert JsonCursor().read('{"a": 1} and so on') == len('{"a": 1} ')


@given(DATA, st.booleans(), st.sampled_from([None, 1]))
def test_each_span_holds_the_value_at_its_path(data, ascii_only, indent):
    text = json.dumps(data, ensure_ascii=ascii_only, indent=indent)
    spans = value_spans(text)
    assert spans[-1] == ((), 0, len(text))
    for path, start, end in spans:
        value = data
        for step in path:
            value = value[step]
        assert json.loads(text[start:end]) == value


@given(DATA, st.booleans())
def test_partial_data_ends_as_the_whole_and_earlier_views_stay(data, ascii_only):
    partial, views = PartialJson(), []
    for char in json.dumps(data, ensure_ascii=ascii_only):
        partial.read(char)
        views.append((partial.value, json.dumps(partial.value)))
    partial.finish()
    assert partial.value == data
    assert all(json.dumps(view) == then for view, then in views)


@pytest.mark.parametrize(
    ("text", "value"),
    [('{"a": [1, 2', {"a": [1]}), ('{"a": "x\\ny\\u00', {"a": "x\ny"}), ('{"a": 1, "b', {"a": 1}), ("tr", None)],
)
def test_partial_data_shows_only_what_is_sure(text, value):
    partial = PartialJson()
    partial.read(text)
    assert partial.value == value


def test_half_a_surrogate_pair_reads_as_json_loads_reads_it():
    text = r'["\ud83d", "\ud83dx", "\ud83d\ud83d\ude00", "\ud83d\n"]'
    assert [scalar.text for scalar in cursor_after(text).ended] == json.loads(text)


def test_forks_go_their_own_ways():
    one = cursor_after('{"a": [1, ')
    other, third = one.fork(), pickle.loads(pickle.dumps(one))
    one.read('2, {"b": "')
    other.read('2], "c": 1')
    assert (one.path, other.path, third.next_path) == (("a", 2, "b"), ("c",), ("a", 1))


def test_a_reader_gives_the_path_past_flaws_and_the_scalars_that_a_token_ends():
    reader = Reader()
    reader.feed(b'Here:\n```json\n[{"n": None,}, {"city": "San Jos')
    assert (reader.document.path, reader.document.text) == ((1, "city"), "San Jos")
    reader.feed(b'e", "n": 4}]')
    assert reader.ended_scalars == (Scalar((1, "city"), "San Jose", True), Scalar((1, "n"), "4", False))
    reader.feed(b"\n")
    assert reader.ended_scalars == ()
    assert to_pointer((1, "city")) == "/1/city"
