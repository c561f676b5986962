"""`batch` takes a table and gives one."""

import csv
import json
from pathlib import Path

import pytest

from safedecode._tables.reading import read_table
from safedecode._tables.template import PromptTemplate
from safedecode._tables.writing import doubts

SCHEMA = json.dumps({"properties": {"unit": {"const": "USD"}, "id": {"const": -7}}, "required": ["unit", "id"]})
TABLE = 'id,text\n007,"Müller, 7 USD\nsecond line"\n=1+1,Minus -7 in yen\n'
CELLS = [{"id": "007", "text": "Müller, 7 USD\nsecond line"}, {"id": "=1+1", "text": "Minus -7 in yen"}]


@pytest.fixture
def batch(run, tiny):
    Path("in.csv").write_text(TABLE, encoding="utf-8")

    def batch(*flags, source="in.csv", target="out.csv", prompt=r"Read.\n{text}"):
        schema = json.dumps(json.loads(SCHEMA) | {"type": "object", "additionalProperties": False})
        return run("batch", source, "-o", target, "-m", tiny, "--prompt", prompt, "--schema", schema, *flags)

    return batch


def written(name="out.csv", **dialect):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


def test_a_table_in_and_a_table_out(batch):
    done = batch("--source", "Text")
    first, second = written()
    assert list(first) == ["id", "text", "unit", "id (reply)", "check"]
    assert list(first.values())[:4] == ["007", CELLS[0]["text"], "USD", "-7"]
    assert second["id"] == "'=1+1"
    assert ("unit: ungrounded" in first["check"], "unit: ungrounded" in second["check"]) == (False, True)
    assert "unit: changed, the model wrote" in second["check"]
    ungrounded = sum(row["check"].count(": ungrounded") for row in (first, second))
    assert done.status == 0
    assert done.err.endswith(f" changed, {ungrounded} ungrounded\n")


def test_json_lines_have_keys_for_columns(batch):
    Path("in.jsonl").write_text("".join(json.dumps(cells) + "\n" for cells in CELLS))
    batch(source="in.jsonl", target="out.jsonl")
    batch(source="in.jsonl", target="out.tsv")
    assert [json.loads(line)["columns"] for line in Path("out.jsonl").read_text().splitlines()] == CELLS
    assert [row["text"] for row in written("out.tsv", delimiter="\t")] == [cells["text"] for cells in CELLS]


def test_a_killed_run_resumes_and_a_corrected_table_stays(batch):
    batch()
    whole = Path("out.csv").read_bytes()
    Path("out.csv").unlink()
    results = Path("out.csv.jsonl")
    results.write_bytes(results.read_bytes()[:-40])
    assert "resuming after 1 of 2 rows" in batch().err
    assert [row["id"] for row in written()] == ["007", "'=1+1"]
    Path("out.csv").write_bytes(whole + b"corrected")
    assert batch().status == 0
    assert Path("out.csv").read_bytes().endswith(b"corrected")
    assert "different input" in batch(prompt="Other {text}").err


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("flags", "way", "cause"),
    [
        ((), {"prompt": "Read {txet}"}, "column 'txet', but the first row of in.csv has only 'id', 'text'"),
        (("--source", "body"), {}, "--source names the column 'body'"),
        ((), {"prompt": "Read it."}, "--prompt names no column"),
        ((), {"target": "mine.csv"}, "mine.csv is there already"),
        ((), {"target": "out.xlsx"}, "names a workbook"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(batch, flags, way, cause):
    Path("mine.csv").write_text("precious")
    done = batch(*flags, **way)
    assert (done.status, cause in done.err) == (2, True)
    assert sorted(each.name for each in Path().iterdir()) == ["in.csv", "mine.csv"]


def test_a_python_file_as_the_schema_needs_its_class(run, tiny):
    Path("invoices.py").write_text("import datetime\n")
    assert "as in invoices.py:Invoice" in run("generate", "Hi", "-m", tiny, "--schema", "invoices.py").err


@pytest.mark.parametrize(
    ("wanted", "reason"),
    [
        ("JPY", '"JPY"'),
        ('{\n  "cash": 5\n}', 'a whole object in its place: { "cash": 5 }'),
        ("a" * 81, f'"{"a" * 80}…"'),
    ],
)
def test_what_the_model_wrote_is_quoted_on_one_line(wanted, reason):
    (doubt,) = doubts({"changes": [{"pointer": "/total", "cause": "schema", "wanted": wanted}]})
    assert doubt.text == f"total: changed, the model wrote {reason}"


def test_an_empty_document_fails_its_row(batch):
    Path("in.csv").write_text("id,text\n1,\n2,Words\n")
    assert batch().status == 1
    assert [row["check"].startswith("failed") for row in written()] == [True, False]


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace("\n", "\r").encode("utf-16"),
        'sep=;\nid;text\n007;"Müller, 7 USD\nsecond line"\n=1+1;Minus -7 in yen'.encode(),
        'id ;"text";;\n007;"Müller, 7 USD\nsecond line";;\n;;;\n=1+1;Minus -7 in yen\n;;;\n'.encode(),
    ],
    ids=["Excel", "UTF-16", "a named delimiter", "semicolons and empty cells"],
)
def test_a_table_as_it_is_really_saved(tmp_path, saved):
    (tmp_path / "in.csv").write_bytes(saved)
    assert [record.cells for record in read_table(tmp_path / "in.csv").records] == CELLS


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (TABLE.encode("cp1252"), "line 2: byte 0xFC is not UTF-8"),
        (b"id,text\n1,one, two\n", "line 2: the row has 3 cells"),
        (b'id,text\n1,"one\n2,two\n', "line 2: a cell's quotes do not match"),
        (b"text,text\n1,2\n", "two columns that are named 'text'"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, saved, cause):
    (tmp_path / "in.csv").write_bytes(saved)
    with pytest.raises(Exception, match=cause):
        read_table(tmp_path / "in.csv")


def test_a_cell_stays_text_in_the_prompt():
    template = PromptTemplate(r"As {{json}}:\n{my text}")
    assert template.fill({"my text": r"{id} \n {{"}) == "As {json}:\n" + r"{id} \n {{"


def test_audit_takes_a_row_with_both_a_prompt_and_messages(run, tiny):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
    Path("log.jsonl").write_text(json.dumps({"prompt": "Hi", "messages": messages}))
    done = run("audit", "log.jsonl", "-m", tiny)
    assert (done.status, "not both" in done.out + done.err) == (0, False)
