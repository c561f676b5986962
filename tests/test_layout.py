"""Imports point one way, and only the hosts know a framework."""

import ast
import graphlib
from collections import Counter

import pytest

import safedecode
from tests.support import ROOT

# Each layer may import those below it.
LAYERS = [
    {"__main__"},
    {"_cli"},
    {"_report", "_server", "_tables", "vllm"},
    {"_api"},
    {"_hosts"},
    {"_core"},
    {"_tools"},
    {"_loops", "_penalties", "_schema"},
    {"_chat", "_policy", "_values"},
    {"_reading", "_vocabulary"},
    {"_base", "_languages"},
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
PACKAGE = ROOT / "safedecode"
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


def imports_of(module):
    for node in ast.walk(ast.parse((PACKAGE / module).read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = ["safedecode", *module.parts[: -node.level]] if node.level else []
            yield from ([*package, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def test_imports_point_one_way():
    faults = []
    for module in MODULES:
        own = module.parts[0].removesuffix(".py")
        for package, *inner in imports_of(module):
            if package == "safedecode" and inner and inner[0] != own:
                is_allowed = DEPTH.get(inner[0], DEPTH["_report"]) > DEPTH[own]
            else:
                is_allowed = package not in ("torch", "transformers", "vllm") or DEPTH[own] <= DEPTH["_hosts"]
            faults += [] if is_allowed else [f"{module} imports {'.'.join([package, *inner])}"]
    assert faults == []


def test_no_modules_import_each_other():
    names = {module.with_suffix("").parts[: -1 if module.stem == "__init__" else None]: module for module in MODULES}

    def imported(module):
        for package, *inner in imports_of(module):
            if package == "safedecode":
                yield next(filter(names.__contains__, (tuple(inner), tuple(inner[:-1]))), ())

    graph = {name: set(imported(module)) for name, module in names.items()}
    assert ("_schema", "compile", "shapes") in graph["_schema", "compile", "rewrite"]
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError names the circle


def test_imports_inside_the_schema_package_point_one_way():
    order = ["specs", "compile", "check", "schema", "changes", "ahead", "follow", "__init__"]
    for module in (module for module in MODULES if module.parts[0] == "_schema"):
        imported = {names[2] for names in imports_of(module) if names[:2] == ["safedecode", "_schema"]}
        assert imported <= set(order[: order.index(module.parts[1].removesuffix(".py")) + 1]), module


def test_tests_and_benchmarks_do_not_import_each_other():
    def imports(folder, other):
        paths = (path for path in (ROOT / folder).rglob("*.py") if other not in path.relative_to(ROOT).parts)
        return [path.name for path in paths if any(names[0] == other for names in imports_of(path))]

    assert imports("tests", "benchmarks") + imports("benchmarks", "tests") == []
    assert imports("harness", "tests") + imports("harness", "benchmarks") == []


def name_of(node):
    return getattr(node.targets[0], "id", "") if isinstance(node, ast.Assign) else getattr(node, "name", "")


def test_no_name_of_a_type_stands_for_two_things():
    trees = (ast.parse((PACKAGE / module).read_text(encoding="utf-8")) for module in MODULES)
    defined = ({name_of(node).lstrip("_") for node in tree.body} for tree in trees)
    names = Counter(name for own in defined for name in own if name[:1].isupper() and not name.isupper())
    # vLLM's is the same thing for another host.
    assert [name for name, count in names.items() if count > 1] == ["SafeLogitsProcessor"]


def test_the_public_names_are_these_and_no_more():
    errors = {"SafeDecodeError", "PolicyError", "SchemaError", "SchemaWarning", "BudgetWarning", "LoopWarning"}
    others = {"wrap", "generate", "classify", "explain", "SafeLogitsProcessor", "Policy", "Result", "Span"}
    others |= {"agenerate", "stream", "astream", "Event", "ToolCall", "find_loops", "Change", "load"}
    assert set(safedecode.__all__) == errors | others
    assert all(getattr(safedecode, name).__doc__ for name in safedecode.__all__)
    assert {module.parts[0] for module in MODULES if not module.parts[0].startswith("_")} == {"vllm.py"}
    with pytest.raises(AttributeError):
        safedecode.missing  # noqa: B018
