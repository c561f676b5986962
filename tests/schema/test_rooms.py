"""Imports inside `_schema` point one way."""

import re

from tests.support import ROOT

ROOMS = ["specs", "compile", "check", "schema", "changes", "follow", "__init__"]


def test_each_room_imports_only_those_before_it():
    folder = ROOT / "safedecode" / "_schema"
    for path in folder.rglob("*.py"):
        own = path.relative_to(folder).parts[0].removesuffix(".py")
        imported = set(re.findall(r"from safedecode\._schema\.(\w+)", path.read_text(encoding="utf-8")))
        assert imported <= set(ROOMS[: ROOMS.index(own) + 1]), path
