"""Whether a model reasons, for how long, and whether the client sees it. Each server has its own words for these."""

from typing import Literal, NamedTuple, get_args

from safedecode._base import PolicyError
from safedecode._chat import ChatFormat
from safedecode._chat.template import variables_of
from safedecode._vocabulary import Vocabulary
from .fields import AnyObject, SharedFields
from .json_objects import Json, JsonObject
from .reports import warn_client
from .samplers import Count

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_VERBOSITIES = ("low", "medium", "high")
_BUDGETS = ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget")
_SWITCHES = ("enable_thinking", "thinking")  # as templates call it
# Keywords of `apply_chat_template` itself. One of them is the template, which is a program.
_RESERVED = """self conversation messages tools documents chat_template add_generation_prompt continue_final_message
    tokenize padding truncation max_length return_tensors return_dict return_assistant_tokens_mask tokenizer_kwargs
    processor_kwargs load_audio_from_video source""".split()


class ConversationFields(SharedFields, total=False):
    """Those of every route whose prompt goes through the chat template."""

    chat_template_kwargs: AnyObject
    reasoning: AnyObject  # Responses and OpenRouter
    thinking: AnyObject  # Messages and DeepSeek
    reasoning_effort: Effort
    enable_thinking: bool
    reasoning_budget_tokens: Count
    thinking_budget_tokens: Count
    thinking_token_budget: Count
    include_reasoning: bool


class ReasoningWishes(NamedTuple):
    """Each is None where the client has left it to the model."""

    is_on: bool | None
    effort: str | None
    budget: int | None
    is_hidden: bool


def read_reasoning(fields: Json, effort: str | None = None) -> ReasoningWishes:
    """Gathers the wishes from all of their fields. `effort` is from a field that only the route has."""
    reasoning = JsonObject(fields.get("reasoning", {}), "reasoning")
    thinking = JsonObject(fields.get("thinking", {}), "thinking")
    effort = effort or read_effort(reasoning) or fields.get("reasoning_effort")
    switches = [fields.get("enable_thinking"), reasoning.optional("enabled", bool)]
    if thinking.members:
        switches.append(thinking.one_of("type", "enabled", "adaptive", "disabled") != "disabled")
    if effort:
        switches.append(effort != "none")
    budgets = [fields.get(name) for name in _BUDGETS]
    budgets += [reasoning.optional("max_tokens", int), thinking.optional("budget_tokens", int)]
    is_hidden = (
        fields.get("include_reasoning") is False
        or reasoning.optional("exclude", bool) is True
        or thinking.optional("display", str) == "omitted"
    )
    return ReasoningWishes(
        is_on=min((each for each in switches if each is not None), default=None),  # where they disagree, it is off
        effort=effort,
        budget=min((each for each in budgets if each is not None and each >= 0), default=None),
        is_hidden=is_hidden,
    )


def read_effort(owner: JsonObject) -> str | None:
    return owner.optional("effort", str) and owner.one_of("effort", *get_args(Effort))


def read_verbosity(owner: JsonObject) -> str | None:
    return owner.optional("verbosity", str) and owner.one_of("verbosity", *_VERBOSITIES)


def template_keywords(fields: Json, wishes: ReasoningWishes, verbosity: str | None, vocabulary: Vocabulary) -> Json:
    """Returns the keywords of `generate` that carry the wishes out, through the template where it has a way."""
    given = fields.get("chat_template_kwargs", {})
    if reserved := [name for name in given if name in _RESERVED]:
        raise PolicyError(f"chat_template_kwargs may hold the template's own variables, and {reserved[0]} is none")
    known = frozenset().union(*map(variables_of, vocabulary.templates.values()))
    asked = {"reasoning_effort": wishes.effort, "verbosity": verbosity, **dict.fromkeys(_SWITCHES, wishes.is_on)}
    variables = {name: value for name, value in asked.items() if name in known and value is not None}
    keywords: Json = {"chat_template_kwargs": variables | given}

    reasons = bool(ChatFormat.of(vocabulary).reply.reasoning_closer)
    if wishes.is_on is False and reasons and known.isdisjoint(_SWITCHES):
        keywords["max_reasoning_tokens"] = 0
    elif wishes.budget is not None:
        keywords["max_reasoning_tokens"] = wishes.budget

    if verbosity not in (None, "medium") and "verbosity" not in known:
        warn_client("verbosity has no effect, since the model's chat template has no such setting")
    if wishes.effort not in (None, "none") and "reasoning_effort" not in known:
        warn_client("the level of reasoning effort has no effect, since the model's chat template has no such setting")
    return keywords
