"""An engine with no weights: its model has one reply in mind, and its passes cost what a test says."""

import numpy as np

from safedecode._core import request_of
from safedecode._hosts.decoding.costs import PassCosts
from safedecode._hosts.decoding.scheduler import Experience, Scheduler
from safedecode._hosts.decoding.settings import ModelDefaults, read_settings
from safedecode._vocabulary import Vocabulary

HEADER = b"<|im_start|>assistant\n"


def saying(vocabulary, *replies):
    """Goes on with the first of the replies that begins as the text does. Put off them all, it ends what is open."""
    ways_out = [vocabulary.eos_id, *(vocabulary.spell(text)[0] for text in ('"', "}", "]", ",", "1"))]

    def scores_after(row):
        written = vocabulary.join(row).rpartition(HEADER)[2]
        scores = -np.linspace(20, 21, len(vocabulary), dtype=np.float32)
        scores[ways_out] = -np.linspace(8, 12, len(ways_out))
        for reply in (reply.encode() for reply in replies):
            if reply.startswith(written):
                rest = reply[len(written) :][:60].decode(errors="ignore")
                scores[vocabulary.spell(rest)[0] if rest else vocabulary.eos_id] = 0
                break
        return scores

    return scores_after


class SetCosts(PassCosts):
    def __init__(self, cost_of):
        super().__init__()
        self._cost_of = cost_of

    def note_pass(self, size, seconds):
        super().note_pass(size, self._cost_of(size))


class ScriptedModel:
    """A host and its engine. `passes` has the chunks of each pass."""

    memory = "full"
    pass_size = 512
    context_length = None
    sampler = None

    def __init__(self, tokenizer, *replies, cost_of=lambda size: 1.0, slots=4, capacity=10_000):
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary.of(tokenizer)
        self.width = len(self.vocabulary)
        self.slots = slots
        self.capacity = self.idle_capacity = capacity
        self.passes = []
        self.cost_of = cost_of
        self.scores_after = saying(self.vocabulary, *replies)
        self._rows = {slot: [] for slot in range(slots)}
        self._scheduler = Scheduler(self, Experience(SetCosts(cost_of)))

    @property
    def cost(self):
        return sum(self.cost_of(sum(len(chunk.tokens) for chunk in chunks)) for chunks in self.passes)

    def safedecode_host(self, tokenizer):
        return self

    def request(self, keywords):
        return request_of({})

    def eos_ids(self, keywords):
        return frozenset([self.vocabulary.eos_id])

    def decode(self, jobs, options, after_token):
        defaults = ModelDefaults(self.context_length, {"eos_token_id": self.vocabulary.eos_id})
        return self._scheduler.decode(jobs, self.vocabulary, read_settings(options.keywords, defaults), after_token)

    def evaluate(self, chunks):
        self.passes.append(chunks)
        logits = []
        for chunk in chunks:
            row = self._rows[chunk.slot]
            assert len(row) == chunk.start
            row += chunk.tokens
            ends = range(len(row) - chunk.outputs + 1, len(row) + 1)
            logits.append([self.scores_after(row[:end]) for end in ends])
        assert sum(map(len, self._rows.values())) <= self.capacity
        return logits

    def keep(self, slot, count):
        del self._rows[slot][count:]
        return True

    def copy(self, source, slot, count):
        self._rows[slot] = self._rows[source][:count]
