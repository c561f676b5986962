"""The code in the README, the docs and the examples runs, and the docs match the product."""

import re
import runpy
import shutil

import pytest
from transformers import AutoModelForCausalLM

from safedecode._policy import OPTIONS
from safedecode._policy.checks import ROLES
from safedecode._policy.policy import DEFAULT_PENALTY, PRESETS
from tests.support import ROOT, SMOLLM2, python_blocks, tiny_llama

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# test_recipes.py runs the recipes, and looks at what they give.
PAGES_WITH_CODE = [page for page in PAGES if python_blocks(page) and page.name != "with-your-tools.md"]


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    for folder in ("schemas", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tiny_for_smollm2(monkeypatch, tokenizer):
    """What safedecode promises holds for any model, but only a real one calls a tool. test_install.py runs SmolLM2."""
    load = AutoModelForCausalLM.from_pretrained

    def from_pretrained(name, **options):
        return tiny_llama(tokenizer) if name == SMOLLM2 else load(name, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", from_pretrained)


def real_if(path, name):
    return pytest.param(path, id=path.name, marks=[pytest.mark.real_model] * (path.name == name))


@pytest.mark.usefixtures("workspace", "tiny_for_smollm2")
@pytest.mark.parametrize("page", [real_if(page, "README.md") for page in PAGES_WITH_CODE])
def test_a_pages_code_runs_and_prints_what_it_says(page, tokenizer, capsys):
    names = {} if page.name == "README.md" else {"model": tiny_llama(tokenizer), "tokenizer": tokenizer}
    names["__name__"] = "__main__"
    for block in python_blocks(page):
        exec(compile(block, page.name, "exec"), names)
        # A comment on the line after a `print` promises its output.
        printed = capsys.readouterr().out.splitlines()
        assert set(re.findall(r"^(?:print\(.*\n)+# (.*)", block, re.MULTILINE)) <= set(printed)


@pytest.mark.usefixtures("workspace", "tiny_for_smollm2")
@pytest.mark.parametrize("example", [real_if(path, "agent.py") for path in sorted((ROOT / "examples").glob("*.py"))])
def test_an_example_runs(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out.strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_option_role_and_preset_is_documented():
    options, roles = (
        (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("options.md", "modes-and-roles.md")
    )
    assert [name for name in OPTIONS if f"`{name}`" not in options] == []
    assert [name for name in ROLES if f"| `{name}` |" not in roles] == []
    for name, preset in {"default": DEFAULT_PENALTY, **PRESETS}.items():
        row = next(line for line in options.splitlines() if re.match(rf"\| `?{name}`? \|", line))
        assert ", ".join(f"{option}={value!r}" for option, value in preset.items()).replace("'", '"') in row
