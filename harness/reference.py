"""Builds docs/reference.md from the public names' docstrings: `python -m harness.reference > docs/reference.md`."""

import ast
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import safedecode

INTRODUCTION = """# Reference

This page describes every public name of `safedecode`, and `safedecode.__version__` is the installed version. The page
is built from the docstrings by `python -m harness.reference > docs/reference.md`, so make your edits there."""

SECTIONS = {
    "Generating": ["load", "generate", "agenerate", "stream", "astream"],
    "Results": ["Result", "Change", "ToolCall", "Event", "Span"],
    "Options": ["Policy"],
    "Inside transformers": ["wrap", "SafeLogitsProcessor"],
    "Examining a reply": ["explain", "classify", "find_loops"],
    "Errors": ["SafeDecodeError", "PolicyError", "SchemaError"],
    "Warnings": ["SchemaWarning", "BudgetWarning", "LoopWarning"],
}

# `Policy` lists each option as a name on a line of its own, above an indented meaning.
_DEFINITION = re.compile(r"^(\w+)\n    ", re.MULTILINE)


def reference() -> str:
    """Returns the page as Markdown."""
    blocks = [INTRODUCTION, _contents()]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks.extend(_entry(name))
    return "\n\n".join(blocks) + "\n"


def _contents() -> str:
    lines = []
    for title, names in SECTIONS.items():
        links = ", ".join(f"[`{name}`](#{name.lower()})" for name in names)
        lines.append(f"- {title}: {links}")
    return "\n".join(lines)


def _entry(name: str) -> Iterator[str]:
    """Yields the blocks of Markdown that describe one public name."""
    public = getattr(safedecode, name)
    (definition,) = ast.parse(inspect.getsource(public)).body
    yield f"### `{name}`"
    if isinstance(definition, ast.ClassDef):
        yield from _class_entry(public, definition)
    else:
        yield _fenced(name + _parameters(public))
        yield from _paragraphs(public)


def _class_entry(kind: type, definition: ast.ClassDef) -> Iterator[str]:
    methods = [node.name for node in definition.body if isinstance(node, ast.FunctionDef)]
    if issubclass(kind, Exception):
        bases = ", ".join(_public_base(base).__name__ for base in kind.__bases__)
        yield _fenced(f"class {kind.__name__}({bases})")
    elif "__init__" in methods:
        yield _fenced(kind.__name__ + _parameters(kind))
    yield from _paragraphs(kind)

    members = list(_fields(definition))
    members += [_method(kind, name) for name in methods if not name.startswith("_") and _is_own(kind, name)]
    if members:
        yield "| attribute | meaning |\n|---|---|\n" + "\n".join(members)


def _public_base(kind: type) -> type:
    return next(base for base in kind.__mro__ if not base.__name__.startswith("_"))


def _is_own(kind: type, method: str) -> bool:
    """Whether a method is the class's own, and not a hook that its base class calls."""
    return not any(hasattr(base, method) for base in kind.__bases__)


def _fields(definition: ast.ClassDef) -> Iterator[str]:
    """Yields a row for each field that has a docstring. Python drops those, so they are read from the source."""
    for statement, following in itertools.pairwise(definition.body):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(name), annotation=annotation), ast.Expr(ast.Constant(str(meaning))):
                yield _row(f"{name}: {ast.unparse(annotation)}", meaning)


def _method(kind: type, name: str) -> str:
    member = getattr(kind, name)
    if callable(member):
        name += _parameters(member)
    return _row(name, member.__doc__)


def _row(code: str, meaning: str) -> str:
    cells = [f"`{code}`", " ".join(meaning.split())]
    escaped = [cell.replace("|", r"\|") for cell in cells]
    return f"| {' | '.join(escaped)} |"


def _parameters(function: Any) -> str:
    """Returns a signature with no annotations, since those name private types."""
    parameters = inspect.signature(function).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(plain)).replace("=Ellipsis", "=...")


def _paragraphs(public: Any) -> Iterator[str]:
    """Yields a docstring's paragraphs as Markdown. One that is indented is an example."""
    for paragraph in inspect.cleandoc(public.__doc__).split("\n\n"):
        if paragraph.startswith("    "):
            yield _fenced(textwrap.dedent(paragraph))
        else:
            yield _DEFINITION.sub(r"- `\1`: ", paragraph)


def _fenced(code: str) -> str:
    # The tests run the blocks that are marked `python`, and these are only fragments.
    return f"```py\n{code}\n```"


if __name__ == "__main__":
    print(reference(), end="")
