"""Generate the replies that the cache lacks, so that a stopped run can go on."""

import functools
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from .decoding import LogitStore, Request, decode
from .methods import Processors, Setting
from .model import Model
from .tasks import Case, Task

CACHE = Path(__file__).parent.parent / ".cache" / "quality"


class Reply(NamedTuple):
    text: str
    stopped: bool
    tokens: int


Replies = dict[str, dict[Setting, list[Reply]]]  # by task


class Cache:
    """An append-only file of replies by key. A line cut short by a kill is skipped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.replies: dict[str, Reply] = {}
        for line in path.read_text().splitlines() if path.exists() else ():
            try:
                key, *reply = json.loads(line)
            except ValueError:
                continue
            self.replies[key] = Reply(*reply)

    def add(self, key: str, reply: Reply) -> None:
        self.replies[key] = reply
        with self._path.open("a") as file:
            file.write(f"\n{json.dumps([key, *reply])}")


def prompt_ids(case: Case, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(case.turns)]
    chat = messages and tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return tuple(tokenizer.encode((chat or "") + case.prefill, add_special_tokens=False))


def replies(model: str, plan: list[tuple[Task, list[Setting]]], folder: Path = CACHE) -> Replies:
    """For each task and each of its settings, the model's reply to each case."""
    folder /= model.replace("/", "--")
    folder.mkdir(parents=True, exist_ok=True)
    cache = Cache(folder / "replies.jsonl")
    # The longest start first, so that they do not run on alone.
    longest_first = sorted(plan, key=lambda entry: -entry[0].budget)
    wanted = [(task, case, s) for task, settings in longest_first for case in task.cases for s in settings]
    if missing := {reply_key(*job): job for job in wanted if reply_key(*job) not in cache.replies}:
        _generate(model, missing, cache, LogitStore(folder / "logits.sqlite"))
    return {
        task.name: {s: [cache.replies[reply_key(task, case, s)] for case in task.cases] for s in settings}
        for task, settings in plan
    }


def reply_key(task: Task, case: Case, setting: Setting) -> str:
    parts = [task.budget, task.stop_text, task.temperature, case.turns, case.prefill, setting.fingerprint()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def _generate(model: str, missing: dict[str, tuple[Task, Case, Setting]], cache: Cache, store: LogitStore) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    processors = Processors(tokenizer)

    def request(task: Task, case: Case, setting: Setting) -> Request:
        def stops(tokens: list[int]) -> bool:
            if tokens[-1] == tokenizer.eos_token_id:
                return True
            return task.stop_text is not None and task.stop_text in tokenizer.decode(tokens[-3:])

        prompt = prompt_ids(case, tokenizer)
        return Request(prompt, processors.make(setting, prompt, task.budget), task.budget, stops, task.temperature)

    keys = {request(*job): key for key, job in missing.items()}
    finished = decode(keys, functools.cache(lambda: Model.load(model)), store)
    for done in tqdm(finished, desc=model, total=len(keys), unit="reply", mininterval=5):
        text = tokenizer.decode(done.tokens, skip_special_tokens=True)
        cache.add(keys[done], Reply(text, done.stopped, len(done.tokens)))
