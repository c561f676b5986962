"""Rearranges a conversation for a template that refuses it, or would leave part of it out. No text is lost."""

import itertools
import operator
import re
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from safedecode._base import SafeDecodeError
from .probes import KEY, TOOLS, Probes, tool_call
from .template import Message

INSTRUCTING = ("system", "developer")
_STAND_IN = re.compile(r"Probe\d+(?:Text|Call\d+Value)")
_NOTHING_SAID = "..."  # templates that demand a turn may also demand that it has text

Conversation = list[dict[str, Any]]


def all_shown(messages: Conversation, probes: Probes) -> Conversation:
    """The messages, arranged so that the template shows each. Raises, or warns, if it would still leave one out."""
    if not probes.knows_developer:
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    dropped = _dropped(messages, probes)
    for arranged in _arrangements(messages):
        if dropped is not None and not any(_may_be_moved(messages[at]) for at in dropped):
            break
        if (still_dropped := _dropped(arranged, probes)) is not None:
            messages = arranged
            dropped = still_dropped
    _report(messages, dropped or [])
    return messages


def _may_be_moved(message: Message) -> bool:
    return message["role"] in INSTRUCTING or len(message.get("tool_calls", ())) > 1


def _arrangements(messages: Conversation) -> Iterator[Conversation]:
    """Other ways to put the same messages, from the least changed to the most."""
    tried = [messages]
    for has_system in (True, False):
        instructed = _with_one_system_turn(messages, has_system=has_system)
        alternating = _alternating(instructed)
        for arranged in (instructed, _one_call_a_turn(instructed), alternating, _one_call_a_turn(alternating)):
            if not _is_among(arranged, tried):
                tried.append(arranged)
                yield arranged


def _is_among(messages: Conversation, others: list[Conversation]) -> bool:
    """Compares messages by identity, since the samples of a sound have no plain equality."""
    return any(len(other) == len(messages) and all(map(operator.is_, other, messages)) for other in others)


def _report(messages: Conversation, dropped: list[int]) -> None:
    missing = set(dropped)
    shown_roles = {message["role"] for at, message in enumerate(messages) if at not in missing}
    for at in dropped:
        role = messages[at]["role"]
        has_calls = "tool_calls" in messages[at]
        what = "a tool call" if has_calls else f"a message with the role {role!r}"
        complaint = f"the model's chat template leaves out {what}: {messages[at]!r:.120}"
        if has_calls or role not in shown_roles or at == len(messages) - 1:
            raise SafeDecodeError(complaint)
        warnings.warn(complaint, stacklevel=3)  # some templates shorten the history on purpose


def _dropped(messages: Sequence[Message], probes: Probes) -> list[int] | None:
    """The messages whose text, or one of whose calls, the template leaves out. None if it refuses them."""
    stand_ins = [_stand_in(message, at, probes) for at, message in enumerate(messages)]
    options = {}
    if any("tool_calls" in message for message in messages):
        options["tools"] = TOOLS
    text = probes.render([message for message, _ in stand_ins], **options)
    if not text:
        return None
    shown = set(_STAND_IN.findall(text))
    return [at for at, (_, words) in enumerate(stand_ins) if not shown.issuperset(words)]


def _stand_in(message: Message, number: int, probes: Probes) -> tuple[Message, list[str]]:
    """The message with known words in place of its calls' arguments or of its text, and those words."""
    if probes.renders_calls and (calls := message.get("tool_calls")):
        words = [f"Probe{number}Call{index}Value" for index in range(len(calls))]
        pairs = zip(calls, words, strict=True)
        probed = [tool_call(call["id"], call["function"]["name"], {KEY: word}) for call, word in pairs]
        return {**message, "tool_calls": probed}, words
    if isinstance(message["content"], str | list) and message["content"]:
        word = f"Probe{number}Text"
        return {**message, "content": word}, [word]
    return message, []


def _with_one_system_turn(messages: Conversation, *, has_system: bool) -> Conversation:
    """Joins the instructions that come first. Any others are given in the user's turn, as Gemma's template does."""
    turns: list[Conversation] = []
    is_at_start = has_system
    was_instruction = False
    for message in messages:
        is_instruction = message["role"] in INSTRUCTING
        is_at_start = is_at_start and is_instruction
        role = "system" if is_at_start else "user"
        if is_instruction and message["role"] != role:
            message = {**message, "role": role}
        if turns and turns[-1][0]["role"] == message["role"] and (is_instruction or was_instruction):
            turns[-1].append(message)
        else:
            turns.append([message])
        was_instruction = is_instruction
    return [_joined(turn) for turn in turns]


def _alternating(messages: Conversation) -> Conversation:
    """Makes the user and the assistant take turns, as Mistral's and Gemma's templates demand.

    Neighbours of one role are joined, and where one side has said nothing, it gets a turn that says so.
    """
    said = [message for message in messages[:-1] if not _is_empty_reply(message)]
    turns: list[Conversation] = []
    for message in [*said, messages[-1]]:
        role = message["role"]
        previous = turns[-1][-1] if turns else {"role": "system"}
        if role == previous["role"] and role in ("user", "assistant") and "tool_calls" not in previous:
            turns[-1].append(message)
            continue
        if role == "assistant" and previous["role"] in INSTRUCTING:
            turns.append([{"role": "user", "content": _NOTHING_SAID}])
        elif role == "user" and (previous["role"] == "tool" or "tool_calls" in previous):
            turns.append([{"role": "assistant", "content": _NOTHING_SAID}])
        turns.append([message])
    return [_joined(turn) for turn in turns]


def _one_call_a_turn(messages: Conversation) -> Conversation:
    """Gives each of a turn's calls a turn of its own before its result, as Llama 3 and gpt-oss need."""
    arranged = []
    waiting: deque[dict[str, Any]] = deque()  # the turn's calls that have not been placed
    for message in messages:
        calls = message.get("tool_calls", ())
        is_result = message["role"] == "tool"
        while waiting and not is_result:
            arranged.append(waiting.popleft())
        if len(calls) > 1:
            waiting.append({**message, "tool_calls": calls[:1]})
            waiting.extend({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
            continue
        if waiting:
            answered = (turn for turn in waiting if turn["tool_calls"][0]["id"] == message.get("tool_call_id"))
            turn = next(answered, waiting[0])
            waiting.remove(turn)
            arranged.append(turn)
        arranged.append(message)
    # Calls that have no result go before the last call and its result, since the model answers those.
    return [*arranged[:-2], *waiting, *arranged[-2:]]


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"] and "tool_calls" not in message


def _joined(messages: Conversation) -> dict[str, Any]:
    """One message with the content of several of the same role."""
    if len(messages) == 1:
        return messages[0]
    joined = {key: value for message in messages for key, value in message.items()}
    contents = [message["content"] for message in messages]
    if all(isinstance(content, str) for content in contents):
        return joined | {"content": "\n\n".join(filter(None, contents))}
    parts = ([{"type": "text", "text": each}] if isinstance(each, str) else each for each in contents)
    return joined | {"content": list(itertools.chain.from_iterable(parts))}
