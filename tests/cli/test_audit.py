import json
import shutil
from pathlib import Path

import pytest

from tests.support import SMOLLM2

pytestmark = pytest.mark.usefixtures("no_weights")

LOG = Path("log.jsonl")
OPENING, SENTENCE = "The nurse came in. ", "She had a seizure. "
LOOP = {"id": "loop", "prompt": "Tell a story.", "reply": OPENING + SENTENCE * 80}
GARDEN = {"prompt": "Describe it.", "reply": "The garden is a quiet garden, and a bird sings in that garden all day."}
RECORDS = {"prompt": "List them.", "reply": json.dumps([{"name": "Ann", "age": 30}, {"name": "Bob", "age": 30}])}


@pytest.fixture
def audit(run):
    def audit(*rows, flags=()):
        LOG.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
        done = run("audit", LOG, "-m", SMOLLM2, "--json", *flags)
        assert done.status == 0, done.err
        return json.loads(done.out)

    return audit


def test_loops_are_counted_with_what_they_wasted(audit, tokenizer):
    report = audit(GARDEN, LOOP, RECORDS)
    sizes = [len(tokenizer(row["reply"]).input_ids) for row in (GARDEN, LOOP, RECORDS)]
    assert (report["replies"], report["tokens"], report["looping_replies"]) == (3, sum(sizes), 1)
    (loop,) = report["looping"]
    needed = len(tokenizer(OPENING + SENTENCE).input_ids)
    assert (loop["line"], loop["id"]) == (2, "loop")
    assert report["wasted_tokens"] == pytest.approx(sizes[1] - needed, abs=6)
    assert needed < loop["guard_token"] < sizes[1]
    assert report["guard"] == {"replies": 1, "tokens_after": sizes[1] - loop["guard_token"]}
    assert (report["rewound_replies"], audit(GARDEN | {"discarded": SENTENCE})["rewound_replies"]) == (0, 1)
    unguarded = audit(LOOP, flags=["--no-loop-guard"])
    assert (unguarded["guard"], unguarded["looping_replies"]) == (None, 1)


@pytest.mark.parametrize("said", [{"finish_reason": "length"}, {"stop_reason": "max_tokens"}, {"truncated": True}])
def test_a_reply_that_was_cut_is_judged_strictly_at_its_end(audit, said):
    row = {"prompt": "Help.", "reply": "".join(f"{n}. Click the button.\n" for n in range(1, 60))}
    report = audit(row, row | {"finish_reason": "stop"}, row | said, GARDEN | said)
    (loop,) = report["looping"]
    assert (loop["line"], loop["guard_token"]) == (3, loop["tokens"])
    assert row["reply"][: loop["loops"][0]["start"]] == "1. Click the button.\n"


def test_the_policy_taxes_words_and_transformers_taxes_structure_too(audit):
    report = audit(GARDEN, LOOP, RECORDS, flags=["--frequency-penalty", 1])
    assert report["words"][0] == {"word": "garden", "times": 2, "replies": 1, "loss": 1 + 2}
    assert report["kinds"]["json"]["policy"] == 0 < report["kinds"]["json"]["transformers"]
    assert audit(GARDEN, flags=["--frequency-penalty", 1, "--exempt", "garden"])["words"] == []
    assert audit(GARDEN, flags=["--frequency-penalty", 1, "--penalize", "a"])["kinds"]["stopword"]["policy"] == 1
    assert audit(GARDEN, flags=["--repetition-penalty", 2])["words"][0]["loss"] == 2 * 10


def test_a_word_is_named_whole_though_its_first_token_is_part_of_a_character(audit):
    flags = ["--frequency-penalty", 1, "--languages", "en"]
    report = audit({"prompt": "Go on.", "reply": "그 정원 옆 정원 앞 정원"}, flags=flags)
    assert "정원" in [word["word"] for word in report["words"]]
    assert all(word["word"].strip() for word in report["words"])


def test_with_no_chat_template_a_reply_is_still_its_own_text(audit):
    row = GARDEN | {"prompt": "Explain:\n```python\nx = 1"}
    report = audit(row, flags=["-m", "openai-community/gpt2", "--frequency-penalty", 1])
    assert (report["words"][0]["word"], "code" in report["kinds"]) == ("garden", False)


def test_a_reply_may_be_the_last_message(audit):
    asked = {"role": "user", "content": [{"type": "text", "text": LOOP["prompt"]}]}
    answered = {"role": "assistant", "content": LOOP["reply"]}
    expected = audit({"prompt": LOOP["prompt"], "reply": LOOP["reply"]})
    assert audit({"messages": [asked, answered]}) == audit({"messages": [asked], "reply": LOOP["reply"]}) == expected


def test_a_bad_line_costs_only_that_line(audit):
    report = audit('{"prompt": "cut', GARDEN, {"prompt": "Hi"}, {"reply": "Hi"}, "[" * 9000, LOOP | {"reply": ""}, LOOP)
    assert (report["replies"], report["looping_replies"], report["bad_lines"]) == (3, 1, 4)
    assert [error["line"] for error in report["errors"]] == [1, 3, 4, 5]


def test_workers_find_what_one_process_does(audit, monkeypatch):
    monkeypatch.setattr("safedecode._report.audit_replay._BEFORE_WORKERS", 1)
    monkeypatch.setattr("safedecode._report.audit_replay._WAITING_PER_WORKER", 1)
    rows = [GARDEN, LOOP, "bad", RECORDS] * 2
    assert audit(*rows, flags=["--workers", 2]) == audit(*rows, flags=["--workers", 1])


def test_the_output_of_batch_is_read_with_its_input(run, tiny):
    shutil.copytree(Path(__file__).parent / "released", ".", dirs_exist_ok=True)
    command = ("audit", "plain.out.jsonl", "-m", tiny, "--json")
    report = json.loads(run(*command, "--input", "in.jsonl").out)
    assert (report["replies"], report["bad_lines"]) == (2, 2)
    assert "give --input" in run(*command).err
    Path("in.jsonl").write_text('{"prompt": "Another"}')
    assert "is not what batch wrote for in.jsonl" in run(*command, "--input", "in.jsonl").err


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("prompt,reply\na,b\n", [], '{"prompt": "...", "reply": "..."}'),
        ("\n", [], "is empty"),
        ('{"prompt": "a", "answer": "b"}', [], "no reply could be read from log.jsonl; line 1: a row needs"),
        ('{"prompt": "a", "reply": "b"}', ["--html", LOG], "is the input"),
    ],
)
def test_a_log_that_cannot_be_used_gets_one_message(run, tiny, text, flags, message):
    LOG.write_text(text)
    done = run("audit", LOG, "-m", tiny, *flags)
    assert (done.status, done.out, done.err.count("\n"), LOG.read_text()) == (2, "", 1, text)
    assert message in done.err


def test_a_log_stays_text_on_the_terminal_and_the_page(run, tiny):
    markup = "<script>alert(1)</script>\x1b[2J[bold]"
    row = {"id": markup, "prompt": markup, "reply": f"{markup} {SENTENCE * 40}"}
    done = run("audit", "-", "-m", tiny, "--html", "page.html", stdin=f"{json.dumps(row)}\n{markup}".encode())
    page = Path("page.html").read_text(encoding="utf-8")
    assert "Replies that loop: 1 of 1" in done.out
    assert "\x1b" not in done.out + page
    assert "<script" not in page
    assert page.count("&lt;script&gt;") >= 3
    assert SENTENCE * 2 in page.partition("<article>")[2].partition("<mark>")[2]


ASKED = [{"role": "user", "content": "Tell a story."}]
LOOPING = {"role": "assistant", "content": LOOP["reply"]}
RESPONSE = {"choices": [{"message": LOOPING, "finish_reason": "length"}]}
CUT_CALL = {"type": "function", "function": {"name": "note", "arguments": '{"text": "' + LOOP["reply"]}}
SHAPES = {
    "a pair": {"request": {"messages": ASKED}, "response": RESPONSE},
    "a pair, as text": {"request": json.dumps({"messages": ASKED}), "response": json.dumps(RESPONSE)},
    "a completion": {"request": {"prompt": "Once"}, "response": {"choices": [{"text": LOOP["reply"]}]}},
    "OpenAI's batch": {"custom_id": "a", "response": {"status_code": 200, "body": RESPONSE}, "error": None},
    "ShareGPT": {"conversations": [{"from": "human", "value": "Go."}, {"from": "gpt", "value": LOOP["reply"]}]},
    "completion": {"prompt": "Go.", "completion": LOOP["reply"]},
    "response": {"prompt": "Go.", "response": LOOP["reply"]},
    "an earlier turn": {"messages": [*ASKED, LOOPING, *ASKED, {"role": "assistant", "content": "Sorry."}]},
    "reasoning": {"messages": [*ASKED, {"role": "assistant", "content": "Done.", "reasoning_content": LOOP["reply"]}]},
    "a call": {"messages": [*ASKED, {"role": "assistant", "content": None, "tool_calls": [CUT_CALL]}]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_logs_as_servers_write_them(audit, shape):
    report = audit(SHAPES[shape])
    assert (report["looping_replies"], report["bad_lines"]) == (1, 0)


def test_a_turn_that_a_later_request_repeats_counts_once(audit):
    later = {"request": {"messages": [*ASKED, LOOPING, *ASKED]}, "response": {"choices": [{"text": "Sorry."}]}}
    report = audit(SHAPES["a pair"], later, {"prompt": "Go.", "output": "Hm."})
    assert (report["replies"], report["looping_replies"]) == (2, 1)
    assert "'completion', 'response'" in report["errors"][0]["error"]


def test_openais_batch_finds_its_prompts_by_id(audit):
    asked = [{"role": "user", "content": f"Copy this: {LOOP['reply']}"}]
    Path("in.jsonl").write_text(json.dumps({"custom_id": "a", "body": {"messages": asked}}))
    report = audit(SHAPES["OpenAI's batch"], flags=["--input", "in.jsonl"])
    assert (report["replies"], report["looping_replies"]) == (1, 0)
