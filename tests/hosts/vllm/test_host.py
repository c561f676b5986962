"""The vLLM host without vLLM: replayed steps of the real engine, and made-up ones. tests_vllm/ has the real thing."""

import copy
import gc
import importlib.metadata
import json
import logging
import sys
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import torch

from safedecode import Policy, PolicyError, SafeDecodeError, SchemaError
from safedecode._adjustment import Penalty
from safedecode._hosts.vllm import limits
from safedecode._hosts.vllm.admission import admit
from safedecode._hosts.vllm.patterns import is_unambiguous
from safedecode._hosts.vllm.server import Server, check_version
from safedecode._sequence import Sequence
from tests.support import STRONG
from tests_vllm.stand_ins import (
    HABITS,
    Constraint,
    Engine,
    Params,
    config,
    habits,
    plain_step,
    read_recording,
    row_histories,
    transformers_scores,
)

PROMPT = "<|im_start|>user\nTell me about Kowalczyk's garden.<|im_end|>\n<|im_start|>assistant\n"
PROSE = "The garden has roses, and the roses like water. A garden needs water, and the"
REVIEW = {
    "type": "object",
    "properties": {
        "review": {"type": "string"},
        "verdict": {"enum": ["a truly good film", "a truly bad film"]},
        "tag": {"type": "string", "pattern": "^[a-z ]+$"},
    },
    "required": ["review", "verdict", "tag"],
}


@pytest.fixture
def prompt(tokenizer):
    return tokenizer.encode(PROMPT)


@pytest.fixture
def scores(tokenizer):
    return torch.randn(1, len(tokenizer), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def served(tokenizer, prompt, scores):
    """The adjusted scores after a reply so far, on an engine of its own."""

    def serve(params, reply=PROSE, prompt=prompt, scores=scores, **settings):
        engine = Engine(tokenizer, **settings)
        engine.add(0, params)
        return engine.apply(scores, (0, prompt, tokenizer.encode(reply)))[0]

    return serve


@pytest.fixture
def expected(tokenizer, prompt, scores):
    return lambda reply=PROSE, **options: transformers_scores(
        tokenizer, options, prompt, tokenizer.encode(reply), scores[0]
    )


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    return caplog


def closing(schema, **more):
    return Params(structured_outputs=Constraint(schema), extra_args={"on_budget": "close"}, **more)


def token(tokenizer, text):
    (only,) = tokenizer.encode(text)
    return only


# The engine's habits


def test_recorded_steps_of_the_real_engine_give_the_transformers_hosts_scores(tokenizer):
    cases, *steps = read_recording()
    assert habits(steps) == HABITS
    engine, occupants, adjusted = Engine(tokenizer, max_length=96), {}, set()
    for step in steps:
        for slot, case in step["added"]:
            occupants[slot] = case
            assert engine.add(slot, Params(**cases[case]["params"])) == (case != "stock")
        before = torch.randn(len(step["rows"]), len(tokenizer))
        after = engine.host.apply(before.clone(), engine.context(step))
        for row, history in enumerate(row_histories(step)):
            wanted = before[row]
            if history and (options := cases[occupants[history[0]]]["options"]) is not None:
                wanted = transformers_scores(tokenizer, options, *history[1:], before[row])
            assert torch.equal(after[row], wanted)
            adjusted |= set() if torch.equal(after[row], before[row]) else {occupants[history[0]]}
    assert adjusted == set(cases) - {"stock"}


@pytest.mark.parametrize(
    "reply",
    [
        PROSE,
        'Here:\n```json\n{"garden": "roses", "list": ["roses", "',
        "It is so. " + "We like the garden. " * 12,
        '{"a": "' + "ha " * 60,
    ],
    ids=["prose", "fence", "loop", "loop in a string"],
)
def test_steps_that_skip_ahead_with_drafts_and_loose_bounds_equal_the_transformers_host(any_tokenizer, reply):
    prompt, reply = (any_tokenizer.encode(text, add_special_tokens=False) for text in ("Describe it.\n", reply))
    engine, scores = Engine(any_tokenizer), torch.randn(4, len(any_tokenizer) + 7)
    engine.add(2, Params(**STRONG))
    for length in (0, 1, 4, len(reply) // 2, len(reply) - 2):
        step = plain_step([(2, prompt, reply[:length])])
        step["requests"][0][3] += 9
        position = step["rows"][0][2]
        step["rows"] += [
            [2, 1 + at, position + 1 + at, fed] for at, fed in enumerate([*reply[length : length + 2], -1])
        ]
        after = engine.host.apply(scores.clone(), engine.context(step))
        for row in range(3):
            assert torch.equal(
                after[row], transformers_scores(any_tokenizer, STRONG, prompt, reply[: length + row], scores[row])
            )
        assert torch.equal(after[3], scores[3])


def test_replies_that_share_a_prompt_share_nothing_else(tokenizer, prompt, scores, expected):
    engine, replies = Engine(tokenizer), [PROSE, "Apples and apples and", PROSE]
    for slot, options in enumerate([STRONG, STRONG, {"presence_penalty": 2}]):
        engine.add(slot, Params(**options))
    after = engine.apply(
        scores.expand(3, -1), *((slot, prompt, tokenizer.encode(text)) for slot, text in enumerate(replies))
    )
    assert torch.equal(
        after, torch.stack([expected(**STRONG), expected(replies[1], **STRONG), expected(presence_penalty=2)])
    )


def test_a_step_reads_the_device_once_however_long_the_replies(tokenizer, prompt, scores, monkeypatch, log):
    engine, reply, reads = Engine(tokenizer), tokenizer.encode(PROSE * 20), []
    for slot in range(4):
        engine.add(slot, Params())
    engine.apply(scores.expand(4, -1), *((slot, prompt, reply[:-1]) for slot in range(4)))
    for name in ("tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__index__"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(
            torch.Tensor, name, lambda tensor, read=read: (reads.append(tensor.numel()), read(tensor))[1]
        )
    # Scores on this device have no values, so any read of them would fail, and be logged.
    engine.apply(scores.expand(4, -1).to("meta"), *((slot, prompt, reply) for slot in range(4)))
    assert reads == [4 * 5]
    assert not log.text


def test_memory_does_not_grow_with_the_requests_served(tokenizer, prompt, scores):
    engine, reply = Engine(tokenizer), tokenizer.encode('{"a": "b')

    def objects_after(numbers):
        for number in numbers:
            schema = {"properties": {f"key{number}": {"enum": [number]}}}
            options = {"exempt": [f"word{number}"], "presence_penalty": number / 1000}
            engine.add(number % 4, Params(structured_outputs=Constraint(schema), extra_args=options))
            engine.apply(scores, (number % 4, prompt, reply))
        gc.collect()
        return len(gc.get_objects())

    full = objects_after(range(150))
    assert objects_after(range(150, 300)) - full < 150


# Options


def test_a_request_with_no_options_gets_the_default_policy(served, expected, scores):
    assert torch.equal(served(Params()), expected())
    assert not torch.equal(expected(), scores[0])


def test_penalties_are_taken_over_once_and_given_back(tokenizer):
    theirs = {"other_plugin": 1}
    params = Params(**STRONG, extra_args=theirs)
    admit(params, tokenizer)
    assert (params.repetition_penalty, params.frequency_penalty, params.presence_penalty) == (1, 0, 0)
    assert theirs == {"other_plugin": 1}
    once = copy.deepcopy(params)
    admit(params, tokenizer)
    assert params == once
    params.extra_args["safedecode"], params.presence_penalty = 0, 0.1
    admit(params, tokenizer)
    assert params == Params(**STRONG | {"presence_penalty": 0.1}, extra_args={"other_plugin": 1, "safedecode": 0})


def test_penalties_that_vllm_still_applies_are_not_applied_again(tokenizer, prompt, scores):
    engine = Engine(tokenizer)
    engine.host.add_request(0, Params(**STRONG))
    assert torch.equal(engine.apply(scores, (0, prompt, tokenizer.encode(PROSE))), scores)


def test_the_checkpoint_then_the_operator_then_the_request_decide(served, expected, tmp_path):
    (tmp_path / "policy.toml").write_text("repetition_penalty = 1.2\nfrequency_penalty = 0.7\n")
    server = {
        "settings": {"safedecode_policy": str(tmp_path / "policy.toml")},
        "checkpoint": {"repetition_penalty": 1.05},
    }
    operators = expected(repetition_penalty=1.2, frequency_penalty=0.7)
    assert torch.equal(served(Params(), **server), operators)
    assert torch.equal(served(Params(repetition_penalty=1.05), **server), operators)
    assert torch.equal(
        served(Params(frequency_penalty=0.1), **server), expected(repetition_penalty=1.2, frequency_penalty=0.1)
    )
    both = Params(frequency_penalty=0.1, extra_args={"frequency_penalty": 0})
    assert torch.equal(served(both, **server), expected(repetition_penalty=1.2))
    filled = served(Params(repetition_penalty=1.05), checkpoint=server["checkpoint"])
    assert torch.equal(filled, expected(repetition_penalty=1.05))
    assert torch.equal(served(Params(), settings={"safedecode_policy": "code"}), expected(policy="code"))


@pytest.mark.parametrize(
    ("xargs", "options"),
    [
        ({"count_prompt": 1, "loop_guard": 0, "safedecode": 1}, {"count_prompt": True, "loop_guard": False}),
        ({"policy": "creative", "window": 6}, {"policy": "creative", "window": 6}),
        ({"exempt": ["roses", "water"]}, {"exempt": ["roses", "water"]}),
        ({"exempt": '{"roses": 0.5}'}, {"exempt": {"roses": 0.5}}),
        ({"modes": '{"prose": {"presence_penalty": 3}}'}, {"modes": {"prose": {"presence_penalty": 3}}}),
        ({"logit_bias": {" tulips": 2}}, {"logit_bias": {" tulips": 2}}),
    ],
)
def test_options_arrive_as_vllm_xargs_carries_them(served, expected, xargs, options):
    adjusted = served(Params(extra_args=xargs | {"kv_transfer_params": {"other": object()}}))
    assert torch.equal(adjusted, expected(**options))
    assert not torch.equal(adjusted, expected())


def test_a_source_to_be_faithful_to_turns_the_default_penalty_off(served, scores, prompt):
    pictured = {"hf_config": SimpleNamespace(image_token_id=7)}
    assert torch.equal(served(Params(), prompt=[7, *prompt], **pictured), scores[0])
    assert not torch.equal(served(Params(), **pictured), scores[0])
    assert torch.equal(served(Params(), is_encoder_decoder=True), scores[0])


def test_only_the_end_of_a_long_prompt_is_counted(served, tokenizer, scores, monkeypatch):
    monkeypatch.setattr(limits, "COUNTED_PROMPT_TOKENS", 4)
    prompt = tokenizer.encode("A cat sat on a mat, and a dog on a")
    lowered = served(Params(extra_args={"count_prompt": 1}), reply="", prompt=prompt) < scores[0]
    assert lowered.nonzero().flatten().tolist() == [token(tokenizer, " dog")]


# Structured outputs


@pytest.mark.parametrize(
    ("constraint", "reply"),
    [
        (Constraint(REVIEW), '{"review": "It is truly a long good film, all in all", "verdict": "a truly'),
        (
            Constraint(json.dumps(REVIEW)),
            '{"review": "It is a good film, all in all", "verdict": "a truly bad film", "tag": "so',
        ),
        (Constraint(regex="(very )+good"), "very good very good film"),
        (Constraint(choice=["very good, very good", "bad"]), "very good, very"),
        (Constraint(grammar='root ::= "very good, very good" | "\\"bad\\""'), "very good, very"),
    ],
)
def test_what_the_grammar_fixes_is_spared_and_nothing_is_masked(served, scores, constraint, reply):
    assert not torch.equal(served(Params(**STRONG), reply), scores[0])
    assert torch.equal(served(Params(**STRONG, structured_outputs=constraint, max_tokens=32), reply), scores[0])


def test_free_text_under_a_schema_pays_as_in_the_transformers_host(served, expected, scores):
    reply = '{"review": "' + PROSE
    ours, theirs = (
        served(Params(**STRONG, structured_outputs=Constraint(REVIEW)), reply),
        expected(reply, **STRONG, schema=REVIEW),
    )
    legal = theirs.isfinite()
    assert torch.equal(ours[legal], theirs[legal])
    assert not torch.equal(ours[legal], scores[0, legal])


@pytest.mark.parametrize("budget", [24, 31, 48])
def test_closing_ends_a_document_and_the_reply_within_max_tokens(tokenizer, prompt, budget):
    import llguidance.hf

    grammar = llguidance.LLMatcher(
        llguidance.hf.from_tokenizer(tokenizer), json.dumps({"grammars": [{"json_schema": REVIEW}]})
    )
    engine, reply, params = Engine(tokenizer), [], closing(REVIEW, max_tokens=budget)
    params.structured_outputs._backend = "guidance"
    engine.add(0, params)
    torch.manual_seed(budget)
    while tokenizer.eos_token_id not in reply:
        legal = np.unpackbits(
            np.frombuffer(grammar.compute_bitmask(), np.uint8), count=len(tokenizer), bitorder="little"
        )
        masked = torch.randn(1, len(tokenizer)).masked_fill(torch.from_numpy(legal == 0), -torch.inf)
        reply.append(int(engine.apply(masked, (0, prompt, reply)).argmax()))
        assert grammar.consume_token(reply[-1])
        assert len(reply) <= budget
    jsonschema.validate(json.loads(tokenizer.decode(reply[:-1])), REVIEW)


@pytest.mark.parametrize(
    ("params", "reply"),
    [
        (closing({"type": "string"}, max_tokens=5), '"one two three'),
        (Params(extra_args={"logit_bias": '{" ha": -Infinity}'}), "So"),
        (Params(extra_args={"no_repeat_ngram_size": 1}), "So ha so"),
        (Params(), '{"a": [' + "1, 1, " * 90 + "1"),
    ],
    ids=["closing", "bias", "n-gram", "guard"],
)
def test_the_grammars_last_token_is_left_and_no_other_comes_back(served, tokenizer, scores, params, reply):
    only = token(tokenizer, " ha")
    assert served(copy.deepcopy(params), reply, max_length=1024)[only] == -torch.inf
    masked = torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor([only]), 1)
    assert served(params, reply, scores=masked, max_length=1024).isfinite().nonzero().flatten().tolist() == [only]


def test_the_schema_waits_for_reasoning_to_end(tokenizer, prompt):
    thinker = copy.deepcopy(tokenizer)
    thinker.add_tokens(["<think>", "</think>"])
    engine, scores = Engine(thinker), torch.zeros(1, len(thinker))

    def allowed(params, reply):
        engine.add(0, params)
        return engine.apply(scores, (0, prompt, thinker.encode(reply)))[0].isfinite()

    assert allowed(closing({"type": "string"}, max_tokens=64), "<think>So").all()
    late = '<think>So</think>"' + "one two three four five six seven eight nine ten " * 2 + "end"
    closers = allowed(closing({"type": "string"}, max_tokens=len(thinker.encode(late)) + 2), late)
    assert closers[token(thinker, '"')]
    assert not closers[token(thinker, " of")]
    hurried = allowed(Params(max_tokens=12, extra_args={"answer_tokens": 10}), "<think>So")
    assert hurried.sum() == 1


def test_a_schema_that_only_vllm_can_read_costs_only_the_role(served, expected, log):
    params = Params(**STRONG, structured_outputs=Constraint({"$schema": "http://json-schema.org/draft-03/schema#"}))
    assert torch.equal(served(params), expected(**STRONG))
    assert "without the schema role" in log.text


def test_a_clients_pattern_is_never_run_unless_closing_needs_it(served, scores):
    ruinous, bait = "^(a+)+$", "a" * 64 + "!"
    schema = {"properties": {bait: {"enum": [bait], "pattern": ruinous}}, "patternProperties": {ruinous: {}}}
    assert served(Params(structured_outputs=Constraint(schema)), "{").isfinite().all()


@pytest.mark.parametrize(
    "pattern", [r"^[a-z]+(-[a-z]+)*$", r"^\d{4}-\d{2}$", r"^(?:cat|dog)s?$", r"^\w+\s\w+$", "^[^,]*$"]
)
def test_unambiguous_patterns_are_accepted(pattern):
    assert is_unambiguous(pattern, whole=False)


@pytest.mark.parametrize(
    "pattern",
    [
        "^(a+)+$",
        "^(a|a)*$",
        "^(a*)*b$",
        "^a*a*b$",
        "a+b$",
        "^x|a+b$",
        "^(a?){30}a{30}$",
        "^[ab]*a[ab]{20}$",
        r"^(\w+é)*$",
        r"^(a)\1$",
        "(?m)^a*$",
        "^(?=a)a$",
        "^(",
    ],
)
def test_other_patterns_are_not(pattern):
    assert not is_unambiguous(pattern, whole=False)


# One request never harms another


@pytest.mark.parametrize(
    ("xargs", "cause"),
    [
        ({"frequency_penalti": 1}, "did you mean 'frequency_penalty'"),
        ({"safedecode_window": 1}, "unknown option 'safedecode_window'"),
        ({"safedecode": '{"window": 3}'}, "safedecode must be true or false"),
        ({"safedecode_penalties": [1]}, "not for a request to set"),
        ({"loop_guard": 2}, "loop_guard must be"),
        ({"modes": "{oops"}, "modes is not valid JSON"),
        ({"modes": "[" * 5000}, "modes is not valid JSON"),
        ({"policy": "policy.toml"}, "unknown preset"),
        ({"preset": "chat"}, "names a preset with 'policy'"),
        ({"policy": Policy()}, "plain data"),
        ({"schema": "schemas/order.json"}, "schema is no option in vLLM"),
        ({"on_budget": "raise"}, "on_budget must be one of 'cut', 'close'"),
        ({"on_budget": "close"}, "needs JSON or a regex"),
        ({"exempt": '[{"id": 49152}]'}, "must be from 0 to 49151"),
        ({"exempt": ["\x04"]}, "can match no token"),
        ({"exempt": '[{"pattern": "(a+)+$"}]'}, "a request cannot give a pattern"),
        ({"modes": '{"json": {"penalize": [{"pattern": "a"}]}}'}, "a request cannot give a pattern"),
        ({"exempt": [f"a{n}" for n in range(200)], "stopwords": [f"b{n}" for n in range(57)]}, "256 entries in all"),
        ({"exempt": ["a" * 101]}, "at most 100 characters"),
        ({"exempt": ["a" * 100] * 200}, "at most 16,000 characters"),
        (dict.fromkeys(map(str, range(101)), 1), "at most 100 keys"),
    ],
)
def test_bad_options_are_refused_and_the_request_is_left_as_it_was(tokenizer, xargs, cause):
    params = Params(**STRONG, extra_args=xargs)
    with pytest.raises(ValueError, match=cause):
        admit(params, tokenizer)
    assert params == Params(**STRONG, extra_args=xargs)


def test_a_request_cannot_name_a_file(tokenizer, tmp_path):
    (path := tmp_path / "words.txt").write_text("garden\n")
    for value in (str(path), json.dumps({"file": str(path)}), json.dumps([{"file": str(path)}])):
        with pytest.raises(PolicyError):
            admit(Params(extra_args={"stopwords": value}), tokenizer)


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        (Params(structured_outputs=Constraint({"description": "a" * 64_000})), "at most 64,000 characters"),
        (closing(REVIEW, max_tokens=4), "too small for this schema"),
        (closing({"type": "string", "pattern": "^(a+)+$"}), "cannot use the pattern"),
        (closing({"$ref": "#/x", "x": {"patternProperties": {"(a+)+$": {}}}}), "cannot use the pattern"),
        (closing({"type": "string", "minLength": 5000}), "at most 2,000 bytes"),
        (closing({"$ref": "other.json"}), "never fetched"),
    ],
)
def test_schemas_past_the_limits_are_refused(tokenizer, params, cause):
    with pytest.raises(SchemaError, match=cause):
        admit(params, tokenizer)


def test_preparing_a_request_is_interrupted_when_its_time_is_up(tokenizer, monkeypatch):
    params, tracer = Params(structured_outputs=Constraint({"enum": ["only here"]})), sys.gettrace()
    with monkeypatch.context() as patch:
        patch.setattr(limits, "PREPARATION_SECONDS", -1)
        with pytest.raises(PolicyError, match="s to prepare"):
            admit(params, tokenizer)
    assert sys.gettrace() is tracer
    assert gc.isenabled()
    admit(params, tokenizer)


def break_accept(sequence):
    sequence.accept = None


def break_adjustment(sequence):
    adjustment = sequence.adjustment()
    adjustment.penalty = Penalty(np.array([1, 2]), np.ones(3, np.float32), 1.0, False, None)
    sequence.adjustment = lambda: adjustment


@pytest.mark.parametrize("damage", [break_accept, break_adjustment])
def test_a_failing_row_is_logged_and_left_unadjusted(tokenizer, prompt, scores, expected, log, damage):
    engine, reply = Engine(tokenizer), tokenizer.encode(PROSE)
    for slot in range(2):
        engine.add(slot, Params(**STRONG))
    engine.apply(scores.expand(2, -1), (0, prompt, reply[:-2]), (1, prompt, reply[:-2]))
    damage(engine.host._occupants[0].sequence)
    for length in (-1, None):
        after = engine.apply(scores.expand(2, -1), (0, prompt, reply[:length]), (1, prompt, reply[:length]))
        assert torch.equal(after[0], scores[0])
    assert torch.equal(after[1], expected(**STRONG))
    assert log.text.count("the request in slot 0 goes on") == 1


def test_a_reply_that_is_slow_at_every_token_is_given_up_even_in_mid_replay(
    tokenizer, prompt, scores, log, monkeypatch
):
    def tokens_read(seconds_each):
        engine, read = Engine(tokenizer), []
        engine.add(0, Params())
        monkeypatch.setattr(Sequence, "accept", lambda _, token: read.append(token))
        monkeypatch.setattr(limits, "time", SimpleNamespace(thread_time=lambda: seconds_each * len(read)))
        engine.apply(scores, (0, prompt, [token(tokenizer, " ha")] * 400))
        return len(read)

    assert tokens_read(0.001) == 400
    assert not log.text
    assert tokens_read(0.3) == 7
    assert "used up its share of the engine's time" in log.text


def test_what_the_front_end_could_not_know_does_not_end_the_engine(tokenizer, prompt, scores, log):
    engine, params = Engine(tokenizer), Params(extra_args={"exempt": [{"id": 10**6}]})
    admit(params, None)
    engine.host.add_request(0, params)
    assert torch.equal(engine.apply(scores, (0, prompt, tokenizer.encode(PROSE))), scores)
    assert "a token id in exempt" in log.text


# Start-up


def test_no_table_is_left_for_the_first_loop_or_schema_to_build(tokenizer, prompt, scores):
    fresh = copy.deepcopy(tokenizer)
    engine = Engine(fresh)
    tables = engine.host._server.vocabulary._tables
    costly = {name for name in tables if isinstance(name, type)}
    engine.host.add_request(0, closing(REVIEW, max_tokens=72))
    assert engine.apply(scores, (0, prompt, tokenizer.encode('{"review": "' + "ha " * 52))).isinf().any()
    assert {name for name in tables if isinstance(name, type)} == costly


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"safedecode_policy": "missing.toml"}, "missing.toml"),
        ({"safedecode_policy": 3}, "path of a policy file"),
        ({"safedecode": "policy.toml"}, "safedecode_policy"),
    ],
)
def test_a_bad_server_policy_stops_the_start(tokenizer, settings, cause):
    with pytest.raises(PolicyError, match=cause):
        Server(config(settings=settings), tokenizer)


def test_what_is_not_supported_stops_the_start(tokenizer, monkeypatch):
    for version in ("0.35.0", "0.35.2rc1+cpu"):
        check_version(version)
    for version in ("0.33.1", "0.36.0", "0.350.0", "1.0.35", "dev"):
        with pytest.raises(SafeDecodeError, match=f"needs vLLM 0.35.x, but {version} is installed"):
            check_version(version)
    with pytest.raises(SafeDecodeError, match="needs a transformers tokenizer"):
        Server(config(), None)
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", "1")
    with pytest.raises(SafeDecodeError, match="Rust front end"):
        Server(config(), tokenizer)


def test_importing_the_plug_in_names_a_missing_or_unsupported_vllm(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(ModuleNotFoundError, match="install the vllm extra"):
        importlib.import_module("safedecode.vllm")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__="0.20.1"))
    with pytest.raises(SafeDecodeError, match=r"0\.20\.1 is installed"):
        importlib.import_module("safedecode.vllm")


def test_installing_safedecode_registers_nothing_with_vllm():
    assert not any(
        point.group.startswith("vllm") for point in importlib.metadata.distribution("safedecode").entry_points
    )
