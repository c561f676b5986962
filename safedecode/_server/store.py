"""Recent responses, kept in memory so that a later request may refer to one, or to one of its items."""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

from .json_objects import Json

MOST_RESPONSES = 1_000
MOST_CHARACTERS = 64_000_000  # of their JSON, each with its whole conversation


class StoredResponse(NamedTuple):
    response: Json
    inputs: list[Json]  # the items that it answered, from the conversation's start


class ResponseStore:
    """Past either limit, it drops those that have gone unused for longest. Any thread may call it."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, StoredResponse] = OrderedDict()
        self._sizes: dict[str, int] = {}
        self._items: dict[str, tuple[Json, str]] = {}  # each output item, and the id of its response
        self._lock = threading.RLock()

    def add(self, stored: StoredResponse) -> None:
        response_id = stored.response["id"]
        size = len(json.dumps(stored, ensure_ascii=False))
        if size > MOST_CHARACTERS:  # it would push out all others, and then itself
            return
        with self._lock:
            self._kept[response_id] = stored
            self._sizes[response_id] = size
            self._items |= {item["id"]: (item, response_id) for item in stored.response["output"]}
            while len(self._kept) > MOST_RESPONSES or sum(self._sizes.values()) > MOST_CHARACTERS:
                self.remove(next(iter(self._kept)))

    def get(self, response_id: str) -> StoredResponse | None:
        with self._lock:
            if response_id in self._kept:
                self._kept.move_to_end(response_id)
            return self._kept.get(response_id)

    def remove(self, response_id: str) -> None:
        with self._lock:
            if stored := self._kept.pop(response_id, None):
                del self._sizes[response_id]
                for item in stored.response["output"]:
                    del self._items[item["id"]]

    def output_item(self, item_id: str) -> Json | None:
        with self._lock:
            if item_id not in self._items:
                return None
            item, response_id = self._items[item_id]
            self._kept.move_to_end(response_id)
            return item
