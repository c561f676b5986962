"""`loop_rewind`: a row that loops is stopped, taken back, and generated again from before its first needless copy.

A row is taken back once, so it costs at most twice its budget. The rows that looped run again as one batch, in
their old layout: as much as all of them keep is prefilled, and the rest is dictated.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import StoppingCriteria
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from safedecode._core.reply import Reply
from safedecode._core.rows import Rows
from safedecode._hosts.transformers.call import Call, Pass
from safedecode._hosts.transformers.settings import GenerationSettings
from safedecode._hosts.transformers.step import Dictation, Step
from safedecode._hosts.transformers.stopping import flags

# With any of these, tokens have left our hands, or the caller holds state that describes the first run.
_IRREVOCABLE = ("streamer", "cache", "past_key_values", "cache_params")
# These count from the end of the prompt, so the kept tokens must not become part of it.
_NEUTRAL_UNLESS_DICTATED = {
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


def run_rewinding(call: Call, step: Step | None = None) -> Pass:
    """Run the call, taking loops back where that can be done."""
    step = step or call.step()
    call.rewinds = _can_rewind(call)
    if not call.rewinds:
        return call.run(step)
    if call.settings.is_segmented:
        return call.run(step, criteria=[_TailEraser(step)])
    watch = _LoopWatch(step, call.settings)
    first = call.run(step, criteria=[watch])
    # A row that something else had stopped goes on in pads, which are no loop of the model's.
    rewinds = {
        row: each for row, each in sorted(watch.rewinds.items()) if each.length <= len(first.replies[row].tokens)
    }
    if not rewinds:
        return first
    width = step.groups[0].prompt_width
    cut = {row: first.replies[row].taken_back(*rewind) for row, rewind in rewinds.items()}
    replies = [*first.replies]
    for row, reply in _generate_on(call, first.ids, width, cut).items():
        replies[row] = reply
    return Pass(
        _joined(first.ids[:, :width], replies, call.settings), lambda _: replies, first.pushed_rows | rewinds.keys()
    )


def _can_rewind(call: Call) -> bool:
    settings = call.settings
    if not any(rules.rewinds for rules in call.rules) or settings.branches or settings["return_dict_in_generate"]:
        return False
    # Ranks that hold shards of the weights must all make the same number of calls.
    is_sharded = settings["synced_gpus"] or is_deepspeed_zero3_enabled() or is_fsdp_managed_module(call.model)
    return not is_sharded and all(settings.keywords.get(name) is None for name in _IRREVOCABLE)


def _rewind_of(step: Step, row: int, input_ids: torch.Tensor) -> Rewind | None:
    """The step's sequences are one token behind the ids, which matters only at the end of the budget."""
    sequence = step.sequences[row]
    if sequence.has_ended or not sequence.rules.rewinds:
        return None
    is_last = sequence.length + 1 == sequence.task.budget and int(input_ids[row, -1]) not in sequence.task.eos_ids
    if is_last:
        sequence = sequence.fork()
        sequence.accept(int(input_ids[row, -1]))
    kept = sequence.rewind_point(out_of_budget=is_last)
    return None if kept is None else Rewind(kept, sequence.length)


class _LoopWatch(StoppingCriteria):
    """Stops each row whose guard is sure of a loop."""

    def __init__(self, step: Step, settings: GenerationSettings) -> None:
        self._step = step
        self._has_ids = settings.ids_keyword is not None
        self.rewinds: dict[int, Rewind] = {}

    def __call__(self, input_ids: torch.Tensor, scores: Any, **keywords: Any) -> Any:
        rows = range(len(input_ids))
        # A model that hands its steps no prompt may add one to its output, which could then not be pieced together.
        for row in rows if self._step.groups[0].prompt_width or not self._has_ids else ():
            if row not in self.rewinds and (rewind := _rewind_of(self._step, row, input_ids)):
                self.rewinds[row] = rewind
        return flags([row in self.rewinds for row in rows], input_ids)


class _TailEraser(StoppingCriteria):
    """Whisper cannot be made to go on from the middle of a segment. But where the guard would only end the text,
    nothing need be generated: the loop is overwritten with the ending, in the ids that transformers holds.
    """

    def __init__(self, step: Step) -> None:
        self._step = step

    def __call__(self, input_ids: torch.Tensor, scores: Any, **keywords: Any) -> Any:
        return flags([self._erase(row, input_ids) for row in range(len(input_ids))], input_ids)

    def _erase(self, row: int, input_ids: torch.Tensor) -> bool:
        sequence, rewind = self._step.sequences[row], _rewind_of(self._step, row, input_ids)
        if rewind is None or not sequence.would_only_end:
            return False
        end, eos = self._step.groups[0].prompt_width + rewind.kept, min(sequence.task.eos_ids)
        input_ids[row, end:] = eos if sequence.task.pad_id is None else sequence.task.pad_id
        input_ids[row, end] = eos
        self._step.pushed_rows.add(row)
        return True


def _generate_on(call: Call, ids: torch.Tensor, width: int, cut: dict[int, Reply]) -> dict[int, Reply]:
    """The whole reply of each row that was `cut`. `ids` are the first run's, whose prompts are `width` wide."""
    settings = call.settings
    is_sliced = _can_slice(settings)
    rows = list(cut) if is_sliced else list(range(len(ids)))
    changes = _sliced(settings, ids, rows) if len(rows) < len(ids) else {}
    prefilled = min(len(reply.tokens) for reply in cut.values()) if _can_prefill(settings) else 0
    if prefilled:
        changes |= _prefill(settings, ids, rows, width, prefilled)
    if settings["max_time"] is not None:
        changes["max_time"] = max(call.seconds_left or 0, 0)
    # Rows that cannot be left out stand in for one that looped, and are stopped after a token.
    begun = [cut.get(row, next(iter(cut.values()))) for row in rows]
    step = Step([Rows(_starting_at(reply, prefilled), None) for reply in begun])
    idle = [lambda input_ids, scores: flags([row not in cut for row in rows], input_ids)] * (len(rows) > len(cut))
    again = call.run(step, changes, [Dictation([reply.tokens[prefilled:] for reply in begun])], idle)
    return {
        row: cut[row].continued(prefilled, rest) for row, rest in zip(rows, again.replies, strict=True) if row in cut
    }


def _starting_at(reply: Reply, length: int) -> Callable[[list[int]], Any]:
    return lambda _: reply.replayed(length)


def _tensors(settings: GenerationSettings) -> dict[str, torch.Tensor]:
    return {name: value for name, value in settings.keywords.items() if torch.is_tensor(value) and value.ndim > 1}


def _can_slice(settings: GenerationSettings) -> bool:
    """Images and encoded inputs need not have one entry for each row."""
    is_even = len({len(tensor) for tensor in _tensors(settings).values()}) == 1
    return (
        is_even and not settings.has_media and not any(name.endswith("encoder_outputs") for name in settings.keywords)
    )


def _can_prefill(settings: GenerationSettings) -> bool:
    is_plain = all(settings[name] in (None, neutral) for name, neutral in _NEUTRAL_UNLESS_DICTATED.items())
    only_ids = settings.ids_keyword and _tensors(settings).keys() <= {settings.ids_keyword, "attention_mask"}
    return bool(is_plain and only_ids and _can_slice(settings))


def _inputs_of(settings: GenerationSettings, ids: torch.Tensor, rows: list[int]) -> dict[str, Any]:
    """The inputs of some of the returned rows, of which there may have been several for each."""
    changes: dict[str, Any] = {
        name: tensor[[row * len(tensor) // len(ids) for row in rows]] for name, tensor in _tensors(settings).items()
    }
    return changes | ({"num_return_sequences": 1} if (settings["num_return_sequences"] or 1) > 1 else {})


def _sliced(settings: GenerationSettings, ids: torch.Tensor, rows: list[int]) -> dict[str, Any]:
    """The keywords for these rows alone. The caller's own hooks may go by a row's index, so they see the batch."""
    changes = _inputs_of(settings, ids, rows)
    if allowed := settings["prefix_allowed_tokens_fn"]:
        changes["prefix_allowed_tokens_fn"] = lambda row, tokens: allowed(rows[row], tokens)
    for name in ("logits_processor", "stopping_criteria"):
        if hooks := settings[name]:
            is_theirs = [type(hook).__module__ == StoppingCriteria.__module__ for hook in hooks]  # known by type
            changes[name] = [h if keep else _in_batch(h, ids, rows) for h, keep in zip(hooks, is_theirs, strict=True)]
    return changes


def _in_batch(hook: Callable[..., Any], ids: torch.Tensor, rows: list[int]) -> Callable[..., Any]:
    def in_batch(input_ids: torch.Tensor, scores: Any) -> Any:
        all_ids = ids[:, torch.arange(input_ids.shape[1]).clamp(max=ids.shape[1] - 1)]
        all_ids[rows] = input_ids
        if torch.is_tensor(scores):
            scores, own = scores.new_zeros(len(ids), scores.shape[1]), scores
            scores[rows] = own
        answer = hook(all_ids, scores)
        return answer[rows] if torch.is_tensor(answer) and answer.ndim and len(answer) == len(ids) else answer

    return in_batch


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
