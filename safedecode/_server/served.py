"""A model, and how it is served."""

from dataclasses import dataclass, field

from safedecode._core import Host, Keywords
from safedecode._vocabulary import Vocabulary
from .store import ResponseStore
from .turns import Turns


@dataclass
class Served:
    host: Host
    name: str
    defaults: Keywords  # those of `generate`, under each request's own
    is_strict: bool = False
    turns: Turns = field(default_factory=Turns)
    responses: ResponseStore = field(default_factory=ResponseStore)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.host.tokenizer)
