import codecs
import json
import re
import tomllib

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.policy_schema import policy_schema
from safedecode import Policy, PolicyError, SafeDecodeError
from safedecode._policy import OPTIONS, from_data, merge, to_data
from tests.support import ROOT

EXPECTED = merge(
    "chat",
    Policy(
        frequency_penalty=0.5,
        exempt=["Café", 13, re.compile("^[A-Z]+$")],
        modes={"json": {"frequency_penalty": 0.001, "loop_guard": False}},
    ),
)
TEXTS = {
    "toml": """version = 1
preset = "chat"
frequency_penalty = 0.5
exempt = ["Café", {id = 13}, {pattern = "^[A-Z]+$"}]
[modes.json]
frequency_penalty = 1e-3
loop_guard = false
""",
    "json": """{"version": 1, "preset": "chat", "frequency_penalty": 0.5,
"exempt": ["Café", {"id": 13.0}, {"pattern": "^[A-Z]+$"}],
"modes": {"json": {"frequency_penalty": 1e-3, "loop_guard": false}}}
""",
    "yaml": """preset: chat
frequency_penalty: 0.5
exempt:
  - Café
  - id: 013
  - pattern: ^[A-Z]+$
modes:
  json: {frequency_penalty: 1e-3, loop_guard: off}
""",
}
WAYS_TO_SAVE = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines and trailing spaces": lambda text: ("\n" + text.replace("\n", "  \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
EVERY_OPTION = merge(
    ROOT / "tests/policy/released/every_option.toml",
    Policy(
        half_life=100,
        max_penalty=3,
        light_after_number=4,
        vary={"/*/city": ["Paris", "no", "404"], "/*/age": [30, 1.5], "": []},
        loop_rewind=False,
        max_repeated_calls=2,
    ),
)


def load(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Policy.load(folder / name)


@pytest.mark.parametrize("extension", TEXTS)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, extension, way):
    assert load(tmp_path, f"POLICY.{extension.upper()}", WAYS_TO_SAVE[way](TEXTS[extension])) == EXPECTED


@pytest.mark.parametrize("extension", ["toml", "json", "yaml", "yml"])
def test_every_option_survives_saving(tmp_path, extension):
    EVERY_OPTION.save(tmp_path / f"p.{extension}")
    assert Policy.load(str(tmp_path / f"p.{extension}")) == EVERY_OPTION
    assert EVERY_OPTION.options.keys() == OPTIONS.keys()


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text(st.characters(exclude_categories=["Cs"]), min_size=1)), st.sampled_from(list(TEXTS)))
def test_any_word_survives_saving(tmp_path_factory, words, extension):
    path = tmp_path_factory.getbasetemp() / f"words.{extension}"
    Policy(exempt=words).save(path)
    assert Policy.load(path).exempt == tuple(words)


def test_unset_stays_unset(tmp_path):
    Policy(window=5).save(tmp_path / "p.toml")
    assert tomllib.loads((tmp_path / "p.toml").read_text()) == {"version": 1, "window": 5}


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_up(path, data):
        path.touch()
        raise OSError(28, "No space left on device")

    Policy(window=5).save(tmp_path / "p.toml")
    monkeypatch.setattr("pathlib.Path.write_bytes", fill_up)
    with pytest.raises(SafeDecodeError, match="no space left"):
        Policy(window=6).save(tmp_path / "p.toml")
    assert [Policy.load(path).window for path in tmp_path.iterdir()] == [5]


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_word_lists_are_found_beside_the_policy(tmp_path, way):
    (tmp_path / "words.txt").write_bytes(WAYS_TO_SAVE[way]("# brands\nCafe\u0301\nNew\u00a0York\n#hashtag\n404\n"))
    policy = load(
        tmp_path, "p.toml", 'stopwords = {file = "words.txt"}\nexempt = ["a", {file = "words.txt", share = 0.5}]'
    )
    assert policy.stopwords == ("Café", "New York", "#hashtag", "404")
    assert policy.exempt == {"a": 1} | dict.fromkeys(policy.stopwords, 0.5)


def test_yaml_words_stay_words(tmp_path):
    policy = load(tmp_path, "p.yaml", "stopwords: [no, on, null, 1.5, 1:30, 2024-01-01]\nexempt: {yes: 0.5, file: 1}")
    assert policy.stopwords == ("no", "on", "null", "1.5", "1:30", "2024-01-01")
    assert policy.exempt == {"yes": 0.5, "file": 1}


def test_yaml_numbers_and_switches_are_read_by_their_place(tmp_path):
    text = "loop_rewind: Off\nexempt: [{text: true}, {text: 'on'}, 1e3]\nvary: {/a: [1.5, '2', 007, no]}"
    policy = load(tmp_path, "p.yaml", text)
    assert policy == Policy(loop_rewind=False, exempt=["true", "on", "1e3"], vary={"/a": [1.5, "2", "007", "no"]})


@pytest.mark.parametrize(("numeral", "bias"), [("00.5", 0.5), ("013", 13), ("0x1f", 31), ("1_000", 1000)])
def test_a_yaml_key_that_is_also_a_tag_takes_any_numeral_as_its_weight(tmp_path, numeral, bias):
    assert load(tmp_path, "p.yaml", f"logit_bias: {{text: {numeral}}}").logit_bias == {"text": bias}


def test_yaml_sections_may_share_an_anchor(tmp_path):
    policy = load(tmp_path, "p.yaml", "modes:\n  json: &a {dry_base: 2, loop_guard: no}\n  code: {<<: *a, dry_base: 3}")
    assert policy.modes["code"] == Policy(dry_base=3, loop_guard=False)


def test_data_with_no_folder_opens_no_file(tmp_path):
    (tmp_path / "words.txt").write_text("secret")
    for data in (
        {"stopwords": {"file": str(tmp_path / "words.txt")}},
        {"modes": {"json": {"exempt": [{"file": "x"}]}}},
    ):
        with pytest.raises(PolicyError, match="cannot be read from a file here"):
            from_data(data, folder=None)
    assert from_data(to_data(EVERY_OPTION), folder=None) == EVERY_OPTION


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.toml", "# windw\nwindw = 3", "unknown key 'windw'; did you mean 'window'?"),
        ("p.toml", "[modes.code]\ndry_base = 2\n[modes.json]\ndry_base = 0", ": modes.json.dry_base must be a number"),
        ("p.json", '{"modes": {"json": {"dry_base": 2}},\n"dry_base": 0}', ": dry_base must be a number from 1"),
        ("p.yaml", "modes:\n  jsn: {}", "modes: unknown mode 'jsn'; did you mean 'json'?"),
        ("p.toml", "[json]\nwindow = 3", "unknown key 'json'; a section for one mode is called 'modes.json'"),
        ("p.yaml", "exempt:\n  - a\n  - 404", "exempt[1]: 404 is ambiguous; write {id = 404}"),
        ("p.json", '{"logit_bias": {\n"13": -2}}', "logit_bias: 13 is ambiguous"),
        ("p.toml", 'exempt = ["a", {patern = "b"}]', "exempt[1]: unknown key 'patern'; did you mean 'pattern'?"),
        ("p.toml", "modes.code.exempt = [{id = 1, share = 2}]", "modes.code.exempt[0].share must be a number from 0"),
        ("p.toml", 'logit_bias = ["a"]', "logit_bias[0] must be given a bias"),
        ("p.toml", 'exempt = [\n{pattern = "a("}]', "exempt[0]: 'a(' is not a regular expression"),
        ("p.toml", 'exempt = ["a", {text = "a", share = 0}]', "exempt gives 'a' two values of share"),
        ("p.toml", 'exempt = "words.txt"', 'exempt must be a list, or {file = "words.txt"}'),
        ("p.toml", '\nexempt = {file = "none.txt"}', "exempt: cannot read"),
        ("p.toml", "new_option = 1\nversion = 2", "version must be 1"),
        ("p.toml", 'preset = "chatt"', "unknown preset 'chatt'; did you mean 'chat'?"),
        ("p.toml", "\n" + "a." * 20_000 + "a = 1", "not valid TOML: it is nested too deeply"),
        ("p.toml", "a = {" + "'a' . " * 9000 + "a = 1}", "it is nested too deeply"),
        ("p.toml", "window = 1\nwindow = 2\n", "line 2: not valid TOML"),
        ("p.json", '{"window": 1,\n"window": 2}', "not valid JSON: the key 'window' is given twice"),
        ("p.yaml", "window: 1\nwindow: 2", 'line 2: not valid YAML: found duplicate key "window"'),
        ("p.yaml", "modes: {json: &a {}, code: {<<: *a, dry_base: 2, dry_base: 3}}", "'dry_base' is given twice"),
        ("p.toml", "window =\u00a03", r"line 1: not valid TOML: Invalid value, in 'window =\xa03'"),
        ("p.yaml", "window: 1\n---\nwindow: 2", "it holds 2 documents"),
        ("p.yaml", "window: !!python/object/apply:os.getpid []", "line 1: not valid YAML"),
        ("p.toml", '\nexempt = ["Café"]'.encode("cp1252"), "line 2: byte 0xE9 is not UTF-8"),
        ("p.toml", "window = 1\n".encode("utf-16")[:-1], "is not valid UTF-16"),
        ("p.json", "[]", "a policy must be a table of options"),
        ("p.toml", " \n", "is empty"),
        ("p.ini", "window = 1", "must end in one of .toml, .json, .yaml, .yml"),
    ],
)
def test_a_fault_is_named_with_its_file_and_place(tmp_path, name, content, message):
    with pytest.raises(PolicyError) as caught:
        load(tmp_path, name, content)
    assert str(caught.value).startswith(str(tmp_path / name))
    assert message in str(caught.value)


def test_a_fault_in_a_word_list_names_its_line(tmp_path):
    (tmp_path / "words.txt").write_text("a\n\x1b[32mb\n")
    with pytest.raises(PolicyError, match=r"words\.txt, line 2: .* control character"):
        load(tmp_path, "p.toml", 'exempt = {file = "words.txt"}')


def test_a_missing_or_huge_file_is_refused(tmp_path):
    with pytest.raises(PolicyError, match="no such file"):
        Policy.load(tmp_path / "none.toml")
    with pytest.raises(PolicyError, match="limit of 4,000,000 characters"):
        load(tmp_path, "p.yaml", b"exempt:\n" + b"- word\n" * 2_000_000)
    with pytest.raises(PolicyError, match="400,000 lines and commas"):
        load(tmp_path, "p.yaml", b"exempt:\n" + b"- a\n" * 500_000)


def test_no_file_is_saved_that_could_not_be_loaded(tmp_path):
    with pytest.raises(PolicyError, match="characters that can be loaded"):
        Policy(exempt=["a" * 1000] * 9000).save(tmp_path / "p.json")
    assert not list(tmp_path.iterdir())


LAUGHS = "\n".join(f"k{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}" for n in range(30))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", "[" * 100_000),
        ("p.toml", "exempt = " + "[" * 100_000),
        ("p.yaml", "exempt: " + "[" * 600),
        ("p.yaml", "k0: &a0 {x: 1}\n" + LAUGHS),
        ("p.yaml", "exempt: &a [*a]"),
        ("p.yaml", "exempt: [0x" + "f" * 5000 + "]"),
        ("p.yaml", "exempt: *" + "a" * 5000),
        ("p.toml", "dry_base = 0x" + "f" * 5000),
        ("p.yaml", "window: !!bool maybe"),
        ("p.json", '{"window": ' + "9" * 5000 + "}"),
        ("p.json", '{"exempt": ["\\ud800"]}'),
        ("p.json", '{"exempt": {"file": "a\\u0000"}}'),
    ],
    ids=lambda value: value[:24],
)
def test_a_malformed_file_gets_a_short_refusal(tmp_path, name, content):
    with pytest.raises(PolicyError, match=name) as caught:
        load(tmp_path, name, content)
    assert len(str(caught.value)) < 600


SCHEMA = json.loads((ROOT / "schemas/policy.schema.json").read_text())


def test_the_shipped_schema_is_current():
    assert policy_schema() == SCHEMA, "run: python -m harness.policy_schema > schemas/policy.schema.json"
    jsonschema.Draft202012Validator.check_schema(SCHEMA)


def test_the_schema_and_the_reader_agree():
    values = [True, -1, 0, 0.5, 2, 300, 1e7, "auto", "close", "logit", "assistant", "chat", [], ["en"], ["key"], [13]]
    values += [["/a"], {"/a": ["b"]}, [{"text": "a", "id": 1}], [{"text": "a", "flags": "i"}], [{}], [""]]
    values += [[{"id": 1}], [{"id": -1}], [{"text": "a", "share": 2}], [{"pattern": "a", "flags": "i", "bias": "-inf"}]]
    values += [{"a": 0.5}, {"13": 0.5}, {"id": 1}, {"text": "a"}, {"json": {"dry_base": 2}}, {"json": {"window": 2}}]
    validator = jsonschema.Draft202012Validator(SCHEMA)
    for data in ({key: value} for key in ["version", "preset", "unknown", *OPTIONS] for value in values):
        try:
            is_read = from_data(data, folder=None) is not None
        except PolicyError:
            is_read = False
        # As in Python, a table stands for the list of its keys, and "id" is Indonesian. No editor should offer that.
        assert validator.is_valid(data) == is_read or data == {"languages": {"id": 1}}, data
    validator.validate(to_data(EVERY_OPTION))


def test_the_example_policy_loads_and_fits_the_schema():
    path = ROOT / "examples/policy.toml"
    jsonschema.validate(tomllib.loads(path.read_text()), SCHEMA)
    assert Policy.load(path).exempt["Rocket Skates"] == 1
