"""Generate the replies that the cache lacks, a batch at a time, so that a stopped run can go on."""

import functools
import hashlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from .decoding import Request, decode
from .methods import Processors, Setting
from .model import load_model, precision
from .tasks import Case, Task

CACHE = Path(__file__).parent.parent / ".cache" / "quality"
MAX_REQUESTS = 160
MAX_PROMPTS = 40


class Reply(NamedTuple):
    text: str
    stopped: bool


class Cache:
    """An append-only file of JSON values by key. A line cut short by a kill is skipped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.values: dict[str, Any] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        for line in path.read_text().splitlines() if path.exists() else ():
            try:
                self.values.update(json.loads(line))
            except ValueError:
                continue

    def update(self, values: dict[str, Any]) -> None:
        self.values.update(values)
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps(values)}")


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps([precision(), *parts]).encode()).hexdigest()[:20]


cached_model = functools.lru_cache(maxsize=1)(load_model)
cached_tokenizer = functools.cache(AutoTokenizer.from_pretrained)


def prompt_ids(case: Case, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(case.turns)]
    chat = messages and tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tuple(tokenizer.encode((chat or "") + case.prefill, add_special_tokens=False))


def replies(task: Task, settings: list[Setting], folder: Path = CACHE) -> dict[Setting, list[Reply]]:
    """For each setting, its reply to each of the task's cases."""
    cache = Cache(folder / f"{task.name}.jsonl")
    missing = {
        index: wanted
        for index, case in enumerate(task.cases)
        if (wanted := [setting for setting in settings if _key(task, case, setting) not in cache.values])
    }
    if missing:
        _generate(task, missing, cache)
    return {s: [Reply(*cache.values[_key(task, case, s)]) for case in task.cases] for s in settings}


def _key(task: Task, case: Case, setting: Setting) -> str:
    decoding = [task.model, task.budget, task.stop_text, task.schema, task.temperature]
    return digest(decoding, case.turns, case.prefill, setting.fingerprint())


def _generate(task: Task, missing: dict[int, list[Setting]], cache: Cache) -> None:
    model, tokenizer = cached_model(task.model), cached_tokenizer(task.model)
    processors = Processors(task, model, tokenizer)
    prompts = {index: prompt_ids(task.cases[index], tokenizer) for index in missing}

    def stops(tokens: list[int]) -> bool:
        if tokens[-1] == tokenizer.eos_token_id:
            return True
        return task.stop_text is not None and task.stop_text in tokenizer.decode(tokens[-3:])

    def request(index: int, setting: Setting) -> Request:
        prompt = prompts[index]
        return Request(prompt, processors.make(setting, len(prompt)), zlib.crc32(repr(prompt).encode()))

    def reply(done: Request) -> Reply:
        return Reply(tokenizer.decode(done.tokens, skip_special_tokens=True), done.stopped)

    with tqdm(desc=task.name, total=sum(map(len, missing.values())), unit="reply") as progress:
        for batch in _batches(sorted(missing, key=lambda index: len(prompts[index])), missing):
            requests = {_key(task, task.cases[i], s): request(i, s) for i in batch for s in missing[i]}
            decode(model, list(requests.values()), task.budget, stops, task.temperature)
            cache.update({key: reply(done) for key, done in requests.items()})
            progress.update(len(requests))


def _batches(order: list[int], missing: dict[int, list[Setting]]) -> Iterator[list[int]]:
    size = min(MAX_PROMPTS, max(1, MAX_REQUESTS // max(map(len, missing.values()))))
    return (order[start : start + size] for start in range(0, len(order), size))
