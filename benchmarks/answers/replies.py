"""Generates the replies that the cache lacks, so that a stopped run can go on.

A greedy reply under a penalty is the unpenalised one, up to the first token where the choice differs. All methods
read the same stored logits up to there, so a near tie cannot part them, and only what follows is generated.
"""

import functools
from pathlib import Path

from tqdm import tqdm

from benchmarks.quality.decoding import LogitStore, Processor, Request, decode
from benchmarks.quality.methods import NO_PENALTY, Setting
from benchmarks.quality.model import Tokens
from benchmarks.quality.ours import Rewinding
from benchmarks.quality.replies import Cache, Reply, reply_key
from benchmarks.quality.tasks import Case, Task
from safedecode._api.prompts import encode
from safedecode._hosts.llama_cpp.tokenizer import GgufTokenizer, Weights
from .llama import LlamaModel, penalties
from .methods import LLAMA_CPP

_ROWS = 8  # no new prompt is begun while this many sequences run
_SLOTS = 64  # enough for each of those to part into one for every method
_CONTEXT = 32_768


class Replier:
    def __init__(self, path: Path, folder: Path) -> None:
        folder /= path.stem
        folder.mkdir(parents=True, exist_ok=True)
        self._cache = Cache(folder / "replies.jsonl")
        self._store = LogitStore(folder / "logits.sqlite")
        self._weights = Weights(path)
        self._tokenizer = GgufTokenizer(self._weights)
        self._model = functools.cache(lambda: LlamaModel(self._weights, _SLOTS, _CONTEXT))

    def replies(self, task: Task, settings: list[Setting]) -> dict[Setting, list[Reply]]:
        """Returns each setting's reply to each of the task's cases."""
        self._generate(task, settings)
        kept = self._cache.replies
        return {setting: [kept[reply_key(task, case, setting)] for case in task.cases] for setting in settings}

    def _generate(self, task: Task, settings: list[Setting]) -> None:
        keys = {}
        for case in task.cases:
            for setting in settings:
                key = reply_key(task, case, setting)
                if key not in self._cache.replies:
                    keys[self._request(task, case, setting)] = key

        finished = decode(keys, self._model, self._store, max_rows=_ROWS)
        for done in tqdm(finished, desc=task.name, total=len(keys), unit="reply", mininterval=5):
            text = self._tokenizer.decode([token for token in done.tokens if token not in self._tokenizer.eos_ids])
            self._cache.add(keys[done], Reply(text, done.stopped, len(done.tokens)))

    def _request(self, task: Task, case: Case, setting: Setting) -> Request:
        def stops(tokens: list[int]) -> bool:
            if tokens[-1] in self._tokenizer.eos_ids:
                return True
            return task.stop_text is not None and task.stop_text in self._tokenizer.decode(tokens[-3:])

        prompt = tuple(encode(self._tokenizer, case.messages).tokens)
        return Request(prompt, self._processor(setting, prompt, task.budget), task.budget, stops)

    def _processor(self, setting: Setting, prompt: Tokens, budget: int) -> Processor:
        if setting == NO_PENALTY:
            return lambda _, scores: scores
        if setting.method == LLAMA_CPP:
            return penalties(self._weights, **setting.options)
        return Rewinding(self._tokenizer, setting.policy, prompt, budget, self._tokenizer.eos_ids)
