"""A request's JSON, parsed and then read member by member, with errors that give the path."""

import json
from typing import Any, NoReturn, TypeVar

from safedecode._base import PolicyError
from safedecode._policy import checks

Json = dict[str, Any]
Member = TypeVar("Member")
_WORDS: dict[type, str] = {
    str: "a text",
    bool: "true or false",
    int: "a whole number",
    list: "a list",
    dict: "an object",
}
_CONVERSATION = ("messages", "input", "system", "instructions")


def parse_body(body: bytes) -> Json:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no number")

    try:
        value = json.loads(body, parse_constant=refuse)
        if not isinstance(value, dict):
            raise ValueError("it is another kind of value")
        # Half a surrogate pair is no text. In a conversation it is mended, since a client cannot leave its history out.
        json.dumps(value | dict.fromkeys(_CONVERSATION), ensure_ascii=False).encode()
    except ValueError as error:
        raise PolicyError(f"the body is not a JSON object: {error}") from None
    return value


class JsonObject:
    """An object at `path` in a request. A member that is null counts as left out."""

    def __init__(self, value: object, path: str) -> None:
        if not isinstance(value, dict):
            checks.refuse(path, "an object", value)
        self.members: Json = value
        self.path = path

    def required(self, key: str, kind: type[Member]) -> Member:
        value = self.members.get(key)
        if type(value) is not kind:
            self.refuse(key, _WORDS[kind])
        return value

    def optional(self, key: str, kind: type[Member]) -> Member | None:
        return None if self.members.get(key) is None else self.required(key, kind)

    def one_of(self, key: str, *words: str, default: str | None = None) -> str:
        word = self.optional(key, str) or default
        if word is None or word not in words:
            self.refuse(key, f"one of {', '.join(words)}")
        return word

    def child(self, key: str) -> "JsonObject":
        """Returns a member that is an object, or an empty one if it was left out."""
        return JsonObject(self.optional(key, dict) or {}, checks.path_to(self.path, key))

    def children(self, key: str) -> list["JsonObject"]:
        """Returns the objects in a member that is a list, or none if it was left out."""
        items = enumerate(self.optional(key, list) or ())
        return [JsonObject(item, checks.path_to(self.path, key, at)) for at, item in items]

    def parts(self, key: str, text_type: str) -> list["JsonObject"]:
        """As `children`, but a text counts as one part of the given type."""
        if isinstance(text := self.members.get(key), str):
            return [JsonObject({"type": text_type, "text": text}, checks.path_to(self.path, key))]
        return self.children(key)

    def refuse(self, key: str, words: str) -> NoReturn:
        checks.refuse(checks.path_to(self.path, key), words, self.members.get(key))
