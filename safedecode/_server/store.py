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
        self._lock = threading.Lock()

    def add(self, stored: StoredResponse) -> None:
        size = len(json.dumps(stored, ensure_ascii=False))
        with self._lock:
            self._kept[stored.response["id"]] = stored
            self._sizes[stored.response["id"]] = size
            while len(self._kept) > MOST_RESPONSES or sum(self._sizes.values()) > MOST_CHARACTERS:
                oldest, _ = self._kept.popitem(last=False)
                del self._sizes[oldest]

    def get(self, response_id: str) -> StoredResponse | None:
        with self._lock:
            if response_id in self._kept:
                self._kept.move_to_end(response_id)
            return self._kept.get(response_id)

    def remove(self, response_id: str) -> None:
        with self._lock:
            self._kept.pop(response_id, None)
            self._sizes.pop(response_id, None)

    def output_item(self, item_id: str) -> Json | None:
        with self._lock:
            for stored in reversed(self._kept.values()):
                for item in stored.response["output"]:
                    if item["id"] == item_id:
                        self._kept.move_to_end(stored.response["id"])
                        return dict(item)
        return None
