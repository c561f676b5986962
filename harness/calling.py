"""Writes replies with tools and no model: the scores come from a script, or from a random generator."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.replay import choose
from safedecode._api.result import Result, read_result
from safedecode._base.changes import Override
from safedecode._chat import ChatFormat, Prompt, normalize_messages
from safedecode._chat.messages import read_message
from safedecode._chat.probes import TOOLS
from safedecode._core.reply import Reply
from safedecode._core.request import request_of
from safedecode._core.sequence import Rules, Sequence, Task
from safedecode._hosts.scores import adjust_row
from safedecode._reading import Reader
from safedecode._schema import GuideOptions, Schema, start_guide
from safedecode._tools import CallGuide, Toolset
from safedecode._vocabulary import Vocabulary

Scores = Callable[[list[int]], NDArray[np.float32]]

EOS = "</s>"
_MARKER = re.compile(
    r"<\|[^<>\s]*?\|>|<｜[^<>\s]*｜>|｜DSML｜|<[/|]?\w*(?:tool|think|arg_)[\w:]*\|?>|\[/?[A-Z_]{4,}\]|\]<\]\w+\[>\["
)


def with_template(base: Vocabulary, template: str, *, controls: bool) -> Vocabulary:
    """A tokenizer's ordinary tokens under another template, whose markers are `controls` or ordinary text."""
    names = sorted({EOS, *(_MARKER.findall(template) if controls else ())}, key=lambda name: (-len(name), name))
    pieces = [b"" if token in base.special else piece for token, piece in enumerate(base.pieces)]
    ids = {name: len(pieces) + at for at, name in enumerate(names)}
    return Vocabulary(
        pieces + [name.encode() for name in names],
        frozenset(ids.values()),
        _Encoder(base, ids),
        eos_id=ids[EOS],
        templates={"default": template},
        template_variables={"bos_token": "", "eos_token": EOS},
    )


class _Encoder:
    def __init__(self, base: Vocabulary, controls: dict[str, int]) -> None:
        self._base, self._controls = base, controls
        self._split = re.compile(f"({'|'.join(map(re.escape, controls))})").split

    def __call__(self, text: str, add_special_tokens: bool = False) -> list[int]:
        parts = ([self._controls[part]] if part in self._controls else self._plain(part) for part in self._split(text))
        return [token for part in parts for token in part]

    def _plain(self, text: str) -> list[int]:
        base = self._base
        spelt = ([*self._halves(token)] if token in base.special else [token] for token in base.spell(text) or ())
        return [token for tokens in spelt for token in tokens] if text else []

    def _halves(self, control: int) -> Iterable[int]:
        name = self._base.piece(control).decode()
        return self._plain(name[:1]) + self._plain(name[1:])


class Conversation:
    """One request, and the reply to it as it is written."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        tools: list[Any],
        *,
        budget: int | None = None,
        prefill: str = "",
        schema: Any = None,
        scope: Any = "reply",
        choice: Any = None,
        parallel: bool | None = None,
        **ending: Any,
    ) -> None:
        toolset = Toolset.parse(tools, choice=choice, parallel=parallel)
        assert toolset is not None
        self.vocabulary, self.budget, self.eos = vocabulary, budget, vocabulary.eos_id
        self.shown = toolset.for_template(vocabulary)
        text = ChatFormat.of(vocabulary).render([{"role": "user", "content": "Go on."}], self.shown, True)
        prompt = Prompt(vocabulary, vocabulary.encode(f"{text}{prefill}"))
        self.reader = reader = prompt.reader()
        options = GuideOptions(**{"budget": budget, "eos_ids": frozenset([self.eos]), "schema_scope": scope, **ending})
        answer = schema and start_guide(Schema.parse(schema), options, vocabulary, reader, b"", "")
        self.guide = CallGuide(toolset, options, vocabulary, prompt, reader, answer)
        self.tokens: list[int] = []

    @property
    def text(self) -> str:
        return self.vocabulary.join(self.tokens).decode(errors="replace").removesuffix(EOS)

    def accept(self, token: int, override: Override | None = None) -> None:
        self.reader.feed(self.vocabulary.piece(token), token)
        self.guide.accept(token, self.reader, override)
        self.tokens.append(token)

    def write(self, scores_after: Scores) -> "Conversation":
        """Greedily, to the end."""
        while self.tokens[-1:] != [self.eos] and len(self.tokens) != self.budget:
            self.accept(*choose(self.guide, scores_after(self.tokens)))
        return self


def result_of(vocabulary: Vocabulary, messages: list[Any], scores_after: Scores, **keywords: Any) -> Result:
    """What `generate` returns for a model with these scores, greedily. The template gets the messages as it would."""
    budget, eos = keywords.pop("max_new_tokens", 1000), vocabulary.eos_id
    request, chat = request_of(keywords), ChatFormat.of(vocabulary)
    tools = request.toolset and request.toolset.for_template(vocabulary)
    text = chat.probes().template.render(normalize_messages(messages, vocabulary), tools, generation_prompt=True)
    assert text, "the template refused the messages"
    [task] = request.tasks(Task(eos_ids=frozenset([eos]), budget=budget))
    start = Sequence(Rules.of(request.policy, vocabulary), Prompt(vocabulary, vocabulary.encode(text)), task)
    sequence, tokens, overrides = start.fork(), [], {}
    while not sequence.has_ended and len(tokens) < budget:
        scores = scores_after(tokens)
        if override := adjust_row(scores, sequence.adjustment()):
            overrides[len(tokens)] = override
        tokens.append(int(scores.argmax()))
        sequence.accept(tokens[-1], override)
    reply = (
        Reply(start, tokens[:-1], "eos", overrides, eos)
        if sequence.has_ended
        else Reply(start, tokens, "limit", overrides)
    )
    return read_result(reply, reply.outcome())


def scripted(vocabulary: Vocabulary, *replies: str, lead: float = 20) -> Scores:
    """A model that wants to write the first of the replies that is still open to it. With none left, it ends."""
    ties = -np.linspace(1, 2, len(vocabulary), dtype=np.float32)
    ties[vocabulary.eos_id] = 0
    scripts = [(reply.encode(), [*vocabulary.encode(reply), vocabulary.eos_id]) for reply in replies]

    def scores_after(tokens: list[int]) -> NDArray[np.float32]:
        scores, written = ties.copy(), vocabulary.join(tokens)
        for rank, (text, wanted) in enumerate(reversed(scripts), 1):
            if tokens == wanted[: len(tokens)]:
                scores[wanted[len(tokens)]] = lead * rank
            elif text.startswith(written):
                scores[[*vocabulary.encode(text[len(written) :].decode(errors="ignore")), vocabulary.eos_id][0]] = (
                    lead * rank
                )
        return scores

    return scores_after


def at_random(vocabulary: Vocabulary, seed: int) -> Scores:
    """Noise, with a varying liking for the punctuation that leads a reply into the corners of a schema."""
    generator, liked = np.random.default_rng(seed), vocabulary.table(_punctuation)
    return lambda _: generator.random(len(vocabulary), np.float32) * (1 + liked * np.float32(generator.random() ** 8))


def _punctuation(vocabulary: Vocabulary) -> NDArray[np.float32]:
    is_liked = [bool(piece) and not piece.strip(b'"{}[],:<>/\n01.-\\') for piece in vocabulary.pieces]
    return np.array(is_liked, np.float32)


def reply_with_calls(vocabulary: Vocabulary, calls: list[tuple[str, Any]], start: Reader) -> str:
    """The calls as the template renders them, as a reply that begins where the reader stands."""
    chat = ChatFormat.of(vocabulary)
    message = chat.probes().calling(calls, [f"call0000{at}" for at in range(len(calls))])
    text = chat.reply_of(chat.with_calls_as_text(message), TOOLS) or ""
    before, name, after = text.partition(calls[0][0])
    # Some templates always go on to the next turn's header.
    closer = chat.require_call_syntax().closer.strip()
    end = after.find(closer, max(after.rfind(calls[-1][0]), 0)) if len(closer) > len("}]") else -1
    text = before.rpartition(chat.reply.reasoning_closer.strip() or "\0")[2] + name
    text += after if end < 0 else after[: end + len(closer)]
    return start.to_content.removesuffix(chat.reply.content_opener) * (start.part == "reasoning") + text


def two_turn_faults(vocabulary: Vocabulary) -> Iterator[str]:
    """An agent calls a tool, calls it again, and answers; after the user's next turn it makes the same call twice.

    It reasons and talks before a call where its format lets it, and each `Result.message` is sent back as it is.
    """

    def look_up(city: str, days: list[int]) -> None:
        """Gives the weather."""

    chat, messages, ids = ChatFormat.of(vocabulary), [{"role": "user", "content": "Is it raining?"}], set()
    markers, cities = chat.reply, ["Bergen", "Athens", None, "Quito", "Quito", "Quito"]
    for at, city in enumerate(cities):
        shown = Toolset.parse([look_up]).for_template(vocabulary)
        prompt = chat.probes().template.render(normalize_messages(messages, vocabulary), shown, generation_prompt=True)
        if prompt is None:
            yield f"the template refuses the messages before reply {at}"
            return
        said = [text for each in cities[3 * (at > 2) : at] if each for text in (each, f"Rain in {each}")]
        yield from (f"the prompt of reply {at} lacks {text!r}" for text in said if text not in prompt)
        start = Prompt(vocabulary, vocabulary.encode(prompt)).reader()
        may_reason = markers.reasoning_opener and not start.answers and start.part != "reasoning"
        thought = (
            markers.reasoning_opener * bool(may_reason) + "I see." if may_reason or start.part == "reasoning" else ""
        )
        start.feed(thought.encode())
        calls = [("look_up", {"city": city, "days": [1, 2]})] if city else []
        reply = thought + (reply_with_calls(vocabulary, calls, start) if city else start.to_content + "It is.")
        if city and not markers.content_opener and chat.require_call_syntax().marker:
            head = thought + start.to_content
            reply = f"{head}One moment.\n{reply.removeprefix(head)}"
        result = result_of(vocabulary, messages, scripted(vocabulary, reply), tools=[look_up])
        usual = read_message(result.message)
        made = [(call.name, call.arguments, call.repeats, call.changes) for call in result.tool_calls]
        if made != [(*call, max(at - 3, 0), ()) for call in calls] or result.valid is not (True if city else None):
            yield f"reply {at} gives {made} and the error {result.error!r}"
            return
        if usual["content"] not in ("", "One moment.", "It is.") and chat.probes().renders_calls:
            yield f"reply {at} has the content {usual['content']!r}"
        if not ids.isdisjoint(call.id for call in result.tool_calls):
            yield f"reply {at} uses an id again"
        ids.update(call.id for call in result.tool_calls)
        answers = [
            {"role": "tool", "tool_call_id": call.id, "content": f"Rain in {city}"} for call in result.tool_calls
        ]
        messages += [result.message, *(answers or [{"role": "user", "content": "And further west?"}])]
