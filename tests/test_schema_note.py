"""`schema_in_prompt="auto"` shows the model only what the prompt does not already say."""

import pytest
from pydantic import BaseModel, Field

from safedecode._api.answering import Batch, host_of


class Trip(BaseModel):
    fromCity: str
    head_count: int = Field(description="Adults and children together.")


NAMED = "Give the from city and head_count."


@pytest.fixture
def note(model, tokenizer):
    def note(prompt, schema=Trip, shown="auto"):
        (job,) = Batch(host_of(model, tokenizer), [prompt], {"schema": schema, "schema_in_prompt": shown}).jobs
        return tokenizer.decode(job.tokens).partition(prompt)[2].partition("<|im_end|>")[0].strip()

    return note


def test_named_fields_need_only_their_descriptions(note):
    assert note(NAMED) == "head_count: Adults and children together."
    assert note(NAMED + " Adults and children together.") == ""


@pytest.mark.parametrize("prompt", ["Give the trip.", "Give the from city and the head counter."])
def test_a_field_that_is_not_named_calls_for_the_whole_schema(note, prompt):
    assert note(prompt) == note(NAMED, shown=True)
    assert '"head_count"' in note(prompt)


@pytest.mark.parametrize("prompt", [NAMED, "Give the trip."])
def test_a_response_formats_description_reaches_the_model(note, prompt):
    wrapper = {"name": "trip", "description": "One leg only.", "schema": Trip.model_json_schema()}
    assert "One leg only." in note(prompt, {"type": "json_schema", "json_schema": wrapper})


def test_a_script_with_no_spaces(note):
    assert note("请给出城市和人数", {"properties": {"城市": {}, "人数": {}}}) == ""
