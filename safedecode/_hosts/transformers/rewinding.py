"""`loop_rewind`: a row that loops is stopped, rewound, and generated again from before its first redundant copy.

A row is rewound once, so it costs at most twice its budget. The rows that looped run again as one batch, in
their old layout: as much as all of them keep is prefilled, and the rest is forced token by token.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from safedecode._core import Job, Keywords, Reply, Rows, rewind_point
from .call import Call, Pass
from .hooks import is_stateless
from .processor import ForceTokens, Step
from .settings import GenerationSettings

# These count from the end of the prompt, so the kept tokens must not become part of it.
_NEUTRAL_UNLESS_FORCED = {
    "token_healing": False,
    "guidance_scale": 1,
    "begin_suppress_tokens": [],
    "exponential_decay_length_penalty": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
}


class Rewind(NamedTuple):
    """Of a reply's first `length` tokens, `kept` stay."""

    kept: int
    length: int


def run_rewinding(call: Call) -> Pass:
    """Run the call, rewinding loops where that can be done."""
    step = call.step()
    call.rewinds = _can_rewind(call)
    if call.settings.is_segmented:
        erase = functools.partial(_erase_loops, call, step) if call.rewinds else None
        return call.run(step, _fallback_first(call, step), stops=erase)
    if not call.rewinds:
        return call.run(step)
    found: dict[int, Rewind] = {}

    def stops(input_ids: torch.Tensor) -> list[bool]:
        # A model that hands its steps no prompt may add one to its output, which could then not be pieced together.
        if step.groups[0].prompt_width or call.settings.ids_keyword is None:
            found.update(_rewinds(call, step, input_ids) | found)
        return [row in found for row in range(len(input_ids))]

    first = call.run(step, stops=stops)
    # A row that something else had stopped goes on in pads, which are no loop of the model's.
    rewinds = {row: each for row, each in sorted(found.items()) if each.length <= len(first.replies[row].tokens)}
    if not rewinds:
        return first
    width = step.groups[0].prompt_width
    replies = [*first.replies]
    cut = {row: replies[row].rewound(*rewind) for row, rewind in rewinds.items()}
    if call.stream:
        call.stream.rewind(len(cut[0].tokens), cut[0].start.discarded)
    for row, reply in _generate_on(call, first.ids, width, cut).items():
        replies[row] = reply
    ids = _joined(first.ids[:, :width], replies, call.settings)
    return Pass(ids, lambda _: replies, first.pushed_rows | rewinds.keys())


def run_scripts(call: Call, jobs: list[Job], *, normalises: bool) -> list[Reply]:
    """Has the model write each job's `script`. Beam search `normalises` the scores that it hands its processors."""
    scripts = [job.script or [] for job in jobs]
    call.observer = jobs[0].observer
    start = jobs[0].start
    step = Step([Rows(lambda _: start)], call.observer) if start else call.step()
    own = call.settings["logits_processor"] or ()
    changes = {"logits_processor": [lambda _, scores: scores.log_softmax(-1), *own]} if normalises and start else {}

    def stops(input_ids: torch.Tensor) -> list[bool]:
        return [input_ids.shape[1] - step.groups[0].prompt_width >= len(script) for script in scripts]

    replies = call.run(step, changes, [ForceTokens(scripts)], stops).replies
    return [
        reply.first(len(script), reply.ending) if len(reply.ids) > len(script) else reply
        for reply, script in zip(replies, scripts, strict=True)
    ]


def _can_rewind(call: Call) -> bool:
    settings = call.settings
    if not any(rules.rewinds for rules in call.rules) or settings.branches or settings["return_dict_in_generate"]:
        return False
    if stateful := [hook for hook in _hooks(settings) if not is_stateless(hook)]:
        if any(rules.policy.loop_rewind for rules in call.rules):
            warnings.warn(
                f"loops are not rewound under {stateful[0]!r:.80}, unless it sets stateless = True", stacklevel=2
            )
        return False
    # Ranks that hold shards of the weights must all make the same number of calls.
    is_sharded = settings["synced_gpus"] or is_deepspeed_zero3_enabled() or is_fsdp_managed_module(call.model)
    return not is_sharded and not _is_irrevocable(settings.keywords)


def _is_irrevocable(keywords: Keywords) -> bool:
    """Whether the call cannot be rewound: tokens leave our hands, or the caller holds state of the first run."""
    return any(keywords.get(name) is not None for name in ("streamer", "cache", "past_key_values", "cache_params"))


def _hooks(settings: GenerationSettings) -> list[Any]:
    return [*(settings["logits_processor"] or ()), *(settings["stopping_criteria"] or ())]


def _rewinds(call: Call, step: Step, input_ids: torch.Tensor) -> dict[int, Rewind]:
    """For each row that has to be rewound, how many of its tokens to keep.

    The step's sequences may be a token behind the ids, which matters only at the end of the budget.
    """
    if any(sequence.length + 1 == sequence.task.budget for sequence in step.sequences):
        step.follow(input_ids)
    points = ((rewind_point(sequence, call.stream), sequence.length) for sequence in step.sequences)
    return {row: Rewind(kept, length) for row, (kept, length) in enumerate(points) if kept is not None}


def _fallback_first(call: Call, step: Step) -> dict[str, Any]:
    """The keywords that make the guard rest until Whisper's last attempt at a segment.

    Whisper tries a repetitive segment again at its next temperature, which can also recover the speech after the loop.
    Only its walk over the temperatures shows which attempt has begun.
    """
    given = call.settings.keywords.get("temperature")

    class Temperatures(list[float]):
        def __iter__(self) -> Iterator[float]:
            for attempt, temperature in enumerate(super().__iter__(), 1):
                call.guards = attempt == len(self)
                step.groups = call.step().groups
                yield temperature

    falls_back = isinstance(given, list | tuple) and call.settings["compression_ratio_threshold"] is not None
    return {"temperature": Temperatures(given or ())} if falls_back else {}


def _erase_loops(call: Call, step: Step, input_ids: torch.Tensor) -> list[bool]:
    """Overwrites loops with an ending, in the ids that transformers holds. Returns for each row whether it did.

    Whisper cannot be made to go on from the middle of a segment. But where the guard would only end the text, nothing
    need be generated.
    """
    rewinds = {row: each for row, each in _rewinds(call, step, input_ids).items() if step.sequences[row].would_only_end}
    for row, rewind in rewinds.items():
        task = step.sequences[row].task
        end = step.groups[0].prompt_width + rewind.kept
        input_ids[row, end:] = min(task.eos_ids) if task.pad_id is None else task.pad_id
        input_ids[row, end] = min(task.eos_ids)
        step.pushed_rows.add(row)
    return [row in rewinds for row in range(len(input_ids))]


def _generate_on(call: Call, ids: torch.Tensor, width: int, cut: dict[int, Reply]) -> dict[int, Reply]:
    """The whole reply of each row that was `cut`. `ids` are the first run's, whose prompts are `width` wide."""
    settings = call.settings
    is_sliced = _can_slice(settings, len(ids))
    rows = list(cut) if is_sliced else list(range(len(ids)))
    changes = _inputs_of(settings, ids, rows) if len(rows) < len(ids) else {}
    prefilled = min(len(reply.tokens) for reply in cut.values()) if is_sliced and _can_prefill(settings) else 0
    if prefilled:
        changes |= _prefill(settings, ids, rows, width, prefilled)
    if settings["max_time"] is not None:
        changes["max_time"] = max(call.seconds_left or 0, 0)
    # Rows that cannot be left out stand in for one that looped, and are stopped after a token.
    begun = [cut.get(row, next(iter(cut.values()))) for row in rows]
    step = Step([Rows(_starting_at(reply, prefilled)) for reply in begun])
    forced = ForceTokens([reply.tokens[prefilled:] for reply in begun])
    again = call.run(step, changes, [forced], lambda _: [row not in cut for row in rows]).replies
    # Time may run out before a row has been given back all that it keeps.
    return {
        row: cut[row].continued(prefilled, rest) if prefilled + len(rest.ids) >= len(cut[row].tokens) else cut[row]
        for row, rest in zip(rows, again, strict=True)
        if row in cut
    }


def _starting_at(reply: Reply, length: int) -> Callable[[list[int]], Any]:
    return lambda _: reply.replayed(length)


def _tensors(settings: GenerationSettings) -> dict[str, torch.Tensor]:
    return {name: value for name, value in settings.keywords.items() if torch.is_tensor(value) and value.ndim > 1}


def _can_slice(settings: GenerationSettings, rows: int) -> bool:
    """Whether some rows of the call can be run again without the others.

    Images and encoded inputs need not have one entry for each row, and hooks may go by a row's index.
    """
    has_hooks = settings["prefix_allowed_tokens_fn"] or _hooks(settings)
    is_even = len({len(tensor) for tensor in _tensors(settings).values()}) == 1
    is_encoded = settings.has_media or any(name.endswith("encoder_outputs") for name in settings.keywords)
    return is_even and not is_encoded and not (has_hooks and rows > 1)


def _can_prefill(settings: GenerationSettings) -> bool:
    is_plain = all(settings[name] in (None, neutral) for name, neutral in _NEUTRAL_UNLESS_FORCED.items())
    only_ids = settings.ids_keyword and _tensors(settings).keys() <= {settings.ids_keyword, "attention_mask"}
    return bool(is_plain and only_ids)


def _inputs_of(settings: GenerationSettings, ids: torch.Tensor, rows: list[int]) -> dict[str, Any]:
    """The inputs of some of the returned rows, of which there may have been several for each."""
    changes: dict[str, Any] = {
        name: tensor[[row * len(tensor) // len(ids) for row in rows]] for name, tensor in _tensors(settings).items()
    }
    return changes | ({"num_return_sequences": 1} if (settings["num_return_sequences"] or 1) > 1 else {})


def _prefill(
    settings: GenerationSettings, ids: torch.Tensor, rows: list[int], width: int, count: int
) -> dict[str, Any]:
    """The keywords that put the replies' first `count` tokens behind their prompts."""
    changes = _inputs_of(settings, ids, rows)
    if settings.is_encoder_decoder:
        changes["decoder_input_ids"] = ids[rows, : width + count]
    else:
        changes[str(settings.ids_keyword)] = ids[rows, : width + count]
        if "attention_mask" in changes:
            changes["attention_mask"] = torch.nn.functional.pad(changes["attention_mask"], (0, count), value=1)
    if settings["max_new_tokens"] is not None or settings["max_length"] is None:
        changes["max_new_tokens"] = settings.budget(width) - count
    if settings["min_new_tokens"]:
        changes["min_new_tokens"] = max(settings["min_new_tokens"] - count, 0)
    return changes


def _joined(prompts: torch.Tensor, replies: list[Reply], settings: GenerationSettings) -> torch.Tensor:
    """Prompts and replies as transformers returns them."""
    rows = [reply.ids for reply in replies]
    longest = max(map(len, rows))
    pad = settings.filler_id
    return torch.cat([prompts, prompts.new_tensor([row + [pad] * (longest - len(row)) for row in rows])], 1)
