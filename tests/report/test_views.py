import dataclasses
import html
import io
import re
import shutil

import pytest

import safedecode
from safedecode._core.sequence import Rules
from safedecode._report.audit import Audit, audit_page
from safedecode._report.audit_replay import LogEntry, replay
from safedecode._vocabulary import Vocabulary
from tests.support import encode

HOSTILE = "</script><script>window.ran = 1</script><img src=x> [bold red]a[/] :smile: {{ 1 }} \x1b[2J\u202e"
SHOWN = HOSTILE.replace("\x1b", "\\u001b").replace("\u202e", "\\u202e")
REPLY = f' red fox red fox {HOSTILE}\n\n```python\nx = 1\n```\n{{"a": 1}}'


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def explanation(scripted, tokenizer):
    return safedecode.explain(scripted(" red fox red"), tokenizer, HOSTILE, REPLY, presence_penalty=1)


def printed(explanation, file, **options):
    explanation.show(file, **options)
    return file.getvalue()


def test_colour_is_for_terminals_that_want_it(explanation, monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[" in printed(explanation, Terminal())
    assert "\x1b" not in re.sub("\x1b\\[[0-9;]*m", "", printed(explanation, Terminal()))
    assert printed(explanation, io.StringIO()) == f"{explanation}\n"
    monkeypatch.setenv("NO_COLOR", "1")
    assert printed(explanation, Terminal()) == f"{explanation}\n"


def test_plain_text_tells_the_whole_story(explanation):
    assert SHOWN in str(explanation).replace("◆", "")
    assert re.search(r'(?m)^2 +" red" +prose +content +1 .* → .*◆ lost 1.00', str(explanation))
    every = printed(explanation, io.StringIO(), every_token=True)
    assert len(re.findall(r'(?m)^\d+ +"', every)) == len(explanation.tokens)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens HTML from a file, and afterwards checks that it asked for nothing else and raised no error."""
    page, complaints = browser.new_page(), []
    page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(error))

    def open_page(text):
        (tmp_path / "page.html").write_text(text, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert not complaints


def field(page, name):
    return page.text_content(f"[data-field={name}]")


def test_the_page_shows_text_as_text(open_page, explanation):
    page = open_page(explanation.to_html())
    assert page.text_content("#prompt") == SHOWN
    assert page.text_content("#reply") == REPLY.replace(HOSTILE, SHOWN)
    assert (page.evaluate("window.ran"), page.locator("img").count()) == (None, 0)
    assert "".join(page.locator("#reply .json").all_text_contents()).strip() == '{"a": 1}'
    assert f"{len(explanation.tokens)} tokens" in page.text_content("#summary")


def with_source(explanation, source, evidence, ungrounded=()):
    result = dataclasses.replace(explanation.result, evidence=evidence, ungrounded=list(ungrounded))
    return dataclasses.replace(explanation, result=result, source=source)


def test_the_page_marks_each_place_in_the_source_and_lists_the_rest(explanation):
    evidence = {"/date": (3, 13), "/year": (9, 13), f'/"{HOSTILE}': (15, 15 + len(HOSTILE))}
    page = with_source(explanation, f"On 12/25/2024, {HOSTILE}. {HOSTILE}", evidence, [f"/x{HOSTILE}"]).to_html()
    marks = re.findall(r'<mark title="([^"]*)"[^<>]*>([^<>]*)</mark>', page)
    expected = [("/date", "12/25/"), ("/date /year", "2024"), (f'/"{SHOWN}', SHOWN)]
    assert [tuple(map(html.unescape, mark)) for mark in marks] == expected
    assert html.unescape(re.search("Not in the source: <code>([^<>]*)</code>", page)[1]) == f'"/x{SHOWN}"'
    assert "<img" not in page


def test_a_long_source_is_shown_around_its_places(explanation):
    page = with_source(explanation, "a" * 100_000 + "<Oslo>" + "b" * 100, {"/city": (100_000, 100_006)}).to_html()
    assert '<mark title="/city" data-pointers="/city">&lt;Oslo&gt;</mark>' in page
    assert "<i>98,800 characters</i>" in page
    assert 'id="source"' not in explanation.to_html()


def test_plain_text_names_the_ungrounded_values(explanation):
    assert 'not in the source: "/city"' in str(with_source(explanation, "Rome", {}, ["/city"]))


def test_details_follow_the_pointer_and_the_keyboard(open_page, explanation):
    page = open_page(explanation.to_html())
    page.hover("#reply span:nth-child(4)")
    assert (field(page, "piece"), field(page, "reason")) == ('" fox"', explanation.tokens[3].reason)
    assert '" maybe"' in page.text_content("#alternatives")
    page.mouse.move(0, 0)
    for key, step in [("Tab", 0), ("ArrowRight", 1), ("n", 2), ("End", len(explanation.tokens) - 1), ("Home", 0)]:
        page.keyboard.press(key)
        assert field(page, "step") == str(step)
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.tagName") == "BUTTON"
    page.click("button[value=number]")
    assert set(page.locator(".picked").all_text_contents()) == {
        t.text for t in explanation.tokens if t.role == "number"
    }


def luminance(colour):
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


COLOURS = """() => [...document.querySelectorAll("main span, main p, main dt, main li, header li")].map((element) => {
  let under = element;
  while (getComputedStyle(under).backgroundColor === "rgba(0, 0, 0, 0)") under = under.parentElement;
  return [getComputedStyle(element).color, getComputedStyle(under).backgroundColor];
})"""
LOOKS = """(selector) => [...document.querySelectorAll(selector)].map((element) => {
  const style = getComputedStyle(element);
  return [style.font, style.textDecorationLine, style.borderTopStyle].join();
})"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_is_legible_and_needs_no_colour(open_page, explanation, scheme):
    page = open_page(explanation.to_html())
    page.emulate_media(color_scheme=scheme)
    for ink, paper in page.evaluate(COLOURS):
        assert (luminance(ink) > luminance(paper)) == (scheme == "dark")
        darker, lighter = sorted([luminance(ink), luminance(paper)])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5  # WCAG AA
    assert len(set(page.evaluate(LOOKS, "#legend p:nth-of-type(1) > span"))) == 3
    assert len(set(page.evaluate(LOOKS, "#legend p:nth-of-type(2) > span"))) == 4


def test_a_long_reply_costs_one_element_a_token(open_page, explanation):
    page = open_page(dataclasses.replace(explanation, tokens=(explanation.tokens * 200)[:8000]).to_html())
    assert page.evaluate("document.querySelectorAll('*').length") < 8000 + 300
    page.keyboard.press("Tab")
    page.keyboard.press("End")
    assert field(page, "step") == "7999"


def test_a_notebook_shows_the_page_in_a_frame_of_its_own(open_page, explanation):
    page = open_page(f"<meta charset=utf-8><link rel=icon href=data:,>{explanation._repr_html_() * 2}")
    first, second = page.frames[1:]
    second.hover("#reply span:nth-child(2)")
    assert (field(first, "step"), field(second, "step"), page.locator("#reply").count()) == ("2", "1", 0)


def test_an_audit_shows_a_marked_loop_and_the_logs_markup_as_text(open_page, tokenizer):
    reply = "<b>Ward 3</b>. " + "She had a seizure. " * 40
    entry = LogEntry({"line": 1}, "Go on.", encode(tokenizer, "Go on."), reply, was_rewound=False)
    audit = Audit("a model", {}, has_guard=True)
    audit.add(entry, replay(Rules.of(safedecode.Policy(), Vocabulary.of(tokenizer)), entry))
    page = open_page(audit_page(audit))
    assert page.title() == page.inner_text("h1") == "Repetition in a log of replies"
    assert page.inner_text("article .reply").startswith("<b>Ward 3</b>. She had a seizure.")
    colour = page.eval_on_selector("article mark", "mark => getComputedStyle(mark).backgroundColor")
    assert colour == "rgb(255, 234, 184)"
