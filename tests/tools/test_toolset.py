"""What callers give as tools, and what the chat template makes of them."""

import datetime
import enum
import functools
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from harness.calling import Conversation, scripted
from safedecode import PolicyError, SchemaError, SchemaWarning
from safedecode._tools import Toolset
from safedecode._vocabulary import Vocabulary
from tests.support import load_tokenizer
from tests.tools.templates import vocabulary
from tests.tools.test_guide import WEATHER, made, rendered, write


class Unit(enum.Enum):
    KM = "km"
    MILES = "miles"


class Place(BaseModel):
    """Looks a place up."""

    title: str = Field(description="Its name.")
    near: "Place | None" = None


def google(day: datetime.date, unit: Unit = Unit.KM, note: str | None = None):
    """Plans a trip.

    Args:
        day (date): When to go,
            at the earliest.
        note: Anything else.

    Returns:
        A plan.
    """


def sphinx(day: str, note: str):
    """Plans a trip.

    :param str day: When to go,
        at the earliest.
    :param note: Anything else.
    """


def numpy(day: str, note: str):
    """Plans a trip.

    Parameters
    ----------
    day : str
        When to go,
        at the earliest.
    note
        Anything else.
    """


def shown(*tools):
    return [tool["function"] for tool in Toolset.parse(tools).for_template(vocabulary("hermes"))]


@pytest.mark.parametrize("function", [google, sphinx, numpy, functools.partial(sphinx)])
def test_a_functions_docstring_describes_it_and_its_parameters(function):
    [tool] = shown(function)
    properties = tool["parameters"]["properties"]
    assert tool["description"] == "Plans a trip."
    assert properties["day"]["description"] == "When to go, at the earliest."
    assert properties["note"]["description"] == "Anything else."


def test_the_template_is_shown_plain_types():
    trip, place = shown(google, Place)
    assert trip["parameters"]["required"] == ["day"]
    assert trip["parameters"]["properties"]["unit"] == {"type": "string", "enum": ["km", "miles"]}
    assert trip["parameters"]["properties"]["note"].items() >= {"type": "string", "nullable": True}.items()
    assert (place["name"], place["description"]) == ("Place", "Looks a place up.")
    assert place["parameters"]["properties"]["title"] == {"type": "string", "description": "Its name."}
    assert "Place" in place["parameters"]["$defs"]


def test_every_form_of_dict_is_shown_wrapped():
    mcp = {"name": WEATHER["name"], "inputSchema": WEATHER["parameters"]}
    for spec in (WEATHER, {"type": "function", **WEATHER}, {"type": "function", "function": WEATHER}, mcp):
        assert Toolset.parse([spec]).for_template(vocabulary("hermes")) == [{"type": "function", "function": WEATHER}]


@pytest.mark.parametrize("kind", ["hermes", "xml"])
def test_a_function_gets_its_own_types_and_the_message_plain_data(kind):
    calls = [("google", {"unit": "miles", "day": "2031-05-17"}), ("Place", {"title": "a", "near": {"title": "b"}})]
    conversation = write(kind, rendered(kind, calls), [google, Place])
    assert made(conversation) == [("google", {"unit": Unit.MILES, "day": datetime.date(2031, 5, 17)}), calls[1]]
    assert conversation.guide.message("")["tool_calls"][0]["function"]["arguments"] == calls[0][1]


def untyped(city):
    pass


@pytest.mark.parametrize(
    ("tools", "complaint"),
    [
        (google, "must be a list"),
        (["get_weather"], r"tools\[0\]: a tool is a function"),
        ([Literal["a"]], "a tool is a function"),
        ([int], "arguments are named"),
        ([google, untyped], r"tools\[1\].*'city' has no type annotation"),
        ([lambda: None], "needs a name"),
        ([{"name": "two words"}], "needs a name"),
        ([{"type": "web_search"}], "got the type 'web_search'"),
        ([{"function": "f"}], "must be a dict"),
        ([{"name": "f", "params": {}}], r"has \['params'\]"),
        ([{"name": "f", "parameters": {"type": "string"}}], 'of the type "object"'),
        ([{"name": "f", "parameters": {"properties": {"a": {"type": "text"}}}}], "/properties/a/type"),
        ([WEATHER, WEATHER], "two tools are named 'get_weather'"),
    ],
)
def test_a_bad_tool_is_named(tools, complaint):
    with pytest.raises(SchemaError, match=complaint):
        Toolset.parse(tools)


def test_a_tool_is_chosen_by_name_by_dict_or_as_itself():
    choices = ["google", google, {"type": "function", "function": {"name": "google"}}, {"name": "google"}]
    for choice in choices:
        toolset = Toolset.parse([WEATHER, google], choice=choice)
        assert ([tool.name for tool in toolset.callable], toolset.choice) == (["google"], "required")


@pytest.mark.parametrize(
    ("tools", "options", "complaint"),
    [
        ([WEATHER], {"choice": "any"}, r"one of \['get_weather'\]"),
        ([WEATHER], {"choice": 1}, "tool_choice must be"),
        ([WEATHER], {"choice": {"type": "allowed_tools", "tools": [{"name": "f"}]}}, "got 'f'"),
        ([WEATHER], {"choice": {"type": "allowed_tools", "mode": "none", "tools": []}}, "needs a mode"),
        ([], {"choice": "required"}, "there are no tools"),
        ([WEATHER], {"parallel": "no"}, "True or False"),
    ],
)
def test_a_bad_choice_is_refused(tools, options, complaint):
    with pytest.raises(PolicyError, match=complaint):
        Toolset.parse(tools, **options)


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        ("no tools", "template with tool support"),
        ("unexplained", "not how to call one"),
        ("unquoted", r"cannot bind .* look like .*NAME KEY=VALUE"),
    ],
)
def test_a_template_that_cannot_be_bound_is_refused(template, complaint):
    with pytest.raises(SchemaError, match=complaint):
        Toolset.parse([WEATHER]).for_template(vocabulary(template))


def test_a_tokenizer_with_no_template_is_refused():
    with pytest.raises(SchemaError, match="template with tool support"):
        Toolset.parse([WEATHER]).for_template(Vocabulary.of(load_tokenizer("gpt2")))


def test_a_template_that_does_not_show_the_tools_is_warned_of():
    with pytest.warns(SchemaWarning, match="does not show the tools"):
        Toolset.parse([WEATHER]).for_template(vocabulary("hidden tools"))


def read_mail(folder: str, user: str, count: int = 1):
    """Reads mail."""


@pytest.mark.parametrize(
    "bound",
    [
        functools.partial(read_mail, user="alice"),
        functools.update_wrapper(functools.partial(read_mail, user="alice"), read_mail),
        functools.partial(functools.wraps(read_mail)(functools.partial(read_mail, user="alice"))),
    ],
)
def test_a_bound_argument_is_never_shown_and_never_accepted(bound):
    [tool] = shown(bound)
    assert (tool["description"], list(tool["parameters"]["properties"])) == ("Reads mail.", ["folder", "count"])
    wrong, right = (rendered("hermes", [("read_mail", {"folder": "in", **more})]) for more in ({"user": "bob"}, {}))
    [(_, arguments)] = made(
        Conversation(vocabulary("hermes"), [bound], budget=80).write(scripted(vocabulary("hermes"), wrong, right))
    )
    assert "user" not in arguments


def order(item: str = Field(description="What."), n: int = Field(3, ge=1, le=5), size: str | None = None):
    """Orders.

    Args:
        size: How big. (choices: ["S", "L"])
    """


def test_a_functions_own_limits_hold():
    parameters = shown(order)[0]["parameters"]
    assert parameters["required"] == ["item"]
    assert parameters["properties"]["size"].items() >= {"enum": ["S", "L"], "description": "How big."}.items()
    schema = Toolset.parse([order]).tools[0].schema
    assert schema.read('{"item": "tea", "size": null}') == {"item": "tea", "n": 3, "size": None}
    for wrong in ('{"item": "tea", "n": 99}', '{"n": 1}', '{"item": "tea", "size": "M"}'):
        with pytest.raises(ValueError, match=r"99|item|'M'"):
            schema.read(wrong)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_callable_ones_though_all_are_shown(mode):
    allowed = {
        "mode": mode,
        "tools": [{"type": "function", "function": {"name": name}} for name in ("google", "order")],
    }
    for choice in ({"type": "allowed_tools", "allowed_tools": allowed}, {"type": "allowed_tools", **allowed}):
        toolset = Toolset.parse([WEATHER, google, order], choice=choice)
        assert [tool.name for tool in toolset.callable] == ["google", "order"]
        assert (toolset.choice, toolset.parallel, len(toolset.tools)) == (mode, True, 3)


@pytest.mark.parametrize("kind", ["hermes", "xml"])
def test_a_second_request_with_the_same_300_tools_compiles_nothing(kind, monkeypatch):
    def request():
        tools = [{"name": f"f{n}", "parameters": {"properties": {"a": {"const": n}}}} for n in range(298)]
        tools += [google, functools.partial(read_mail, user=object())]
        assert made(write(kind, rendered(kind, [("f7", {"a": 7})]), tools)) == [("f7", {"a": 7})]

    request()
    for name in ("schema.build_graph", "schema.graph_of", "follow.value.start_matcher", "specs._adapt"):
        monkeypatch.setattr(f"safedecode._schema.{name}", None)
    request()
