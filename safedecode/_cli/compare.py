"""`safedecode compare`: the same prompts and seed under no penalty, transformers' penalty and ours."""

import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Annotated, Any, NamedTuple

import typer

from safedecode._base import SafeDecodeError
from safedecode._base.text_files import name_of, read_text
from safedecode._policy import PENALTIES, Policy, merge, to_data
from safedecode._report.comparison import Column, MethodTotals, check_json, comparison_view, parting, scoreboard_view
from safedecode._report.text import console
from safedecode._vocabulary import Vocabulary
from .batch import RowAnswer, RowJob, Runner, read_job
from .flags import DEFAULT_BATCH_SIZE, BatchSizeFlag, JsonFlag, PolicyLayer, merged, with_model_flags
from .input_rows import Line, plain_text, read_lines
from .messages import FAILED, input_path, json_line, progress_of, read_prompt, result_data, say
from .model import Model
from .settings import Settings
from .table_rows import EXAMPLE_ROW

USUAL_PENALTY = 1.2
_UNTOUCHED = Policy(repetition_penalty=1.0, no_repeat_ngram_size=0, loop_guard=False)
_FILE_HELP = "Rows as for batch, or a .txt file with a prompt on each line. Each --preset is then compared by itself."


class _Method(NamedTuple):
    name: str
    shown: dict[str, Any]  # its options
    policy: Policy
    is_ours: bool = True


@with_model_flags
def compare(
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="What to ask; - reads standard input.")] = None,
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help=_FILE_HELP)] = None,
    batch_size: BatchSizeFlag = DEFAULT_BATCH_SIZE,
    as_json: JsonFlag = False,
    **flags: Any,
) -> int:
    """Set safedecode beside no penalty and transformers' penalty, on one prompt or a file."""
    settings = Settings.read(flags, gives_json=as_json)
    if prompts is not None and prompt is None:
        return _compare_file(prompts, settings, batch_size, as_json)
    if prompt is None or prompts is not None:
        raise SafeDecodeError("give either a prompt or --prompts FILE")
    if os.path.isfile(prompt):
        say(f"warning: {prompt!r} is taken as the prompt itself; for the prompts in that file, give --prompts")
    _compare_one(settings.conversation(read_prompt(prompt)), settings, as_json)
    return 0


def _baselines(policy: Policy) -> Iterator[_Method]:
    yield _Method("no penalty", {}, _UNTOUCHED, is_ours=False)
    theirs: dict[str, Any] = {"repetition_penalty": policy.repetition_penalty or USUAL_PENALTY}
    if policy.no_repeat_ngram_size:
        theirs["no_repeat_ngram_size"] = policy.no_repeat_ngram_size
    # This is transformers' penalty bit for bit, and also runs on a GGUF.
    plain = merge(_UNTOUCHED, Policy(protect=(), count_prompt=True, **theirs))
    yield _Method("transformers", theirs, plain, is_ours=False)


def _compare_one(conversation: Any, settings: Settings, as_json: bool) -> None:
    model = Model(settings, conversation)
    policy = settings.policy
    columns = []
    if not policy.options.keys() & PENALTIES:
        policy = merge(policy, Policy(repetition_penalty=USUAL_PENALTY))
    for method in (*_baselines(policy), _Method("safedecode", to_data(policy), policy)):
        options = {"policy": method.policy, "seed": settings.seed or 0}
        with console(stderr=True).status(f"Answering with {method.name}"):
            (result,) = model.answer([conversation], settings.options | options)
        columns.append(Column(method.name, method.shown, result, Vocabulary.of(model.tokenizer)))
    if not as_json:
        console().print(comparison_view(columns))
        return
    replies = [
        {"name": column.name, "options": column.options, "json_parses": check_json(column.result)[0]}
        | result_data(column.result)
        for column in columns
    ]
    partings = [
        {"between": [one.name, other.name], "token": parting(one, other)}
        for one, other in itertools.combinations(columns, 2)
    ]
    print(json_line({"replies": replies, "partings": partings}))


def _compare_file(source: str, settings: Settings, batch_size: int, as_json: bool) -> int:
    lines = _read_prompts(source)

    *named, flagged = settings.sources
    ours = {one.name: merged([one, flagged]) for one in named} or {"default": settings.policy}
    methods = [*_baselines(merged([flagged])), *(_Method(name, to_data(ours[name]), ours[name]) for name in ours)]
    model = Model(settings)
    table: list[list[RowAnswer]] = []
    with progress_of(len(lines) * len(methods), "replies") as advance:
        for method in methods:
            own = replace(settings, sources=(PolicyLayer(method.name, None, method.policy),))
            runner = Runner(model, functools.partial(_job, own, method), batch_size, settings.seed or 0)
            table.append([])
            for some in runner.run(lines):
                table[-1] += some
                advance(len(some))
    return _tabulate(methods, table, as_json)


def _tabulate(methods: list[_Method], table: list[list[RowAnswer]], as_json: bool) -> int:
    scores = [MethodTotals(method.name, method.shown) for method in methods]
    rows = []
    errors = []
    for answers in zip(*table, strict=True):
        results = [answer.result for answer in answers if answer.result]
        if not answers[0].job or len(results) < len(answers):  # every method is judged on the same prompts
            errors.append(next(answer.origin | {"error": answer.error} for answer in answers if answer.error))
            continue
        for score, result in zip(scores, results, strict=True):
            score.add(plain_text(answers[0].job.prompt), result, results[0])
        texts = {score.name: result.text for score, result in zip(scores, results, strict=True)}
        changes = {score.name: [*map(asdict, result.changes)] for score, result in zip(scores, results, strict=True)}
        rows.append(answers[0].origin | {"replies": texts, "changes": changes})
    if as_json:
        print(json_line({"methods": [*map(asdict, scores)], "prompts": rows, "errors": errors}))
    elif rows:
        console().print(scoreboard_view(scores))
    if errors:
        first = f"line {errors[0]['line']}: {errors[0]['error']}"
        say(f"error: {len(errors):,} prompts were left out; the first is {first}")
    return FAILED if errors else 0


def _read_prompts(source: str) -> list[Line]:
    path = input_path(source)
    if source.lower().endswith(".txt"):
        texts = enumerate(read_text(path).split("\n"), 1)
        lines = [Line(number, json_line({"prompt": text.strip()})) for number, text in texts if text.strip()]
    else:
        lines = list(read_lines(path, EXAMPLE_ROW))
    if not lines:
        raise SafeDecodeError(f"{name_of(path)} holds no prompt")
    return lines


def _job(settings: Settings, method: _Method, row: Mapping[str, Any]) -> RowJob:
    """A schema binds every method, but a row's own penalties are only for ours."""
    job = read_job(row, settings)
    return job if method.is_ours else replace(job, options=job.options | {"policy": method.policy})
