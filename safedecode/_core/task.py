"""What a reply is decoded under: the policy's `Rules`, and the `Task`, which says what it must be and how it ends."""

import json
from dataclasses import dataclass

from safedecode._chat import Prompt
from safedecode._loops import GuardRules
from safedecode._penalties import PenaltyRules
from safedecode._policy import Policy, settle
from safedecode._reading import Reader
from safedecode._schema import Guide, GuideOptions, Schema, start_guide
from safedecode._tools import CallGuide, Toolset
from safedecode._vocabulary import Vocabulary

ReplyGuide = Guide | CallGuide  # holds a reply to its schema, or to its tools


class Rules:
    """A policy made ready for one tokenizer."""

    def __init__(self, vocabulary: Vocabulary, policy: Policy) -> None:
        self.policy = policy
        self.vocabulary = vocabulary
        self.penalties = PenaltyRules(policy, vocabulary)
        exempt_texts = {mode: rules.exempt_texts for mode, rules in self.penalties.modes.items()}
        self.guard = GuardRules(policy, vocabulary, exempt_texts)
        prose = settle(policy, "prose")
        self.rewinds: bool = self.guard.guards and prose["loop_rewind"]
        self.max_repeated_calls: int = prose["max_repeated_calls"]
        self.ends_loops: bool = prose["loop_exit"] == "close"

    @staticmethod
    def of(policy: Policy, vocabulary: Vocabulary) -> "Rules":
        return vocabulary.table(Rules, policy)


@dataclass(frozen=True, kw_only=True)
class Task(GuideOptions):
    pad_id: int | None = None
    schema: Schema | None = None
    tools: Toolset | None = None
    stop: tuple[str, ...] = ()
    rewinds: bool = False  # the host will rewind a loop, even at the budget; if not, the guard acts before that

    @property
    def min_items(self) -> int:
        """The most items that a schema may demand, which the loop guard must let pass however alike they are."""
        schemas = [self.schema, *(tool.schema for tool in (self.tools.tools if self.tools else ()))]
        return _min_items([json.loads(schema.json_schema) for schema in schemas if schema and not schema.bare])

    def start_guide(self, vocabulary: Vocabulary, prompt: Prompt, reader: Reader, prefill: str) -> ReplyGuide | None:
        """The guide of a reply whose document has begun with `prefill`; None if it needs none."""
        answer = None
        if self.schema is not None or self.answer_tokens is not None or self.max_reasoning_tokens is not None:
            answer = start_guide(self.schema, self, vocabulary, reader, prefill.encode(), prompt.given)
        return answer if self.tools is None else CallGuide(self.tools, self, vocabulary, prompt, reader, answer)


def _min_items(schema: object) -> int:
    """An array of arrays has as many as its cells."""
    if isinstance(schema, dict):
        own = schema.get("minItems")
        return max(own if isinstance(own, int) else 1, 1) * _min_items([*schema.values()])
    return max(map(_min_items, schema), default=1) if isinstance(schema, list) else 1
