"""A loop is rewound, in every kind of call that can, and the caller is told."""

import copy
import json
import re
import warnings

import outlines
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForSeq2SeqLM, TextIteratorStreamer

import safedecode
from safedecode import LoopWarning
from safedecode._vocabulary import Vocabulary
from tests.hosts.transformers.test_architectures import ENCODER_DECODERS, TWO_STACKS, special_ids
from tests.support import scripted_model

OPENING, TURN, EXIT = "It was late.", " She had a seizure.", " Then help came."
CLEAN = OPENING + TURN + EXIT
BUDGET = 300
WAY = {"max_new_tokens": BUDGET, "repetition_penalty": 1.0}


class Looper:
    """Writes `opening`, then `turn` for ever; its second choice is `exit`. A prompt with "calm" in it does not loop."""

    stateless = True

    def __init__(self, tokenizer, opening=OPENING, turn=TURN, exit=EXIT):
        self.vocabulary, self.eos = Vocabulary.of(tokenizer), tokenizer.eos_token_id
        self.opening, self.turn, self.exit = map(self.vocabulary.spell, (opening, turn, exit))
        self.width = None

    def __call__(self, ids, scores):
        self.width = ids.shape[1] if self.width is None else self.width
        scores = torch.full_like(scores, -40)
        for row, tokens in enumerate(ids.tolist()):
            is_calm = b"calm" in self.vocabulary.join(tokens[: self.width])
            for token, score in self.choices(tokens[self.width :], is_calm):
                scores[row, token] = score
        return scores

    def choices(self, reply, is_calm):
        if len(reply) < len(self.opening):
            return [(self.opening[len(reply)], 0)]
        rest, turns = reply[len(self.opening) :], 0
        while rest[: len(self.turn)] == self.turn:
            rest, turns = rest[len(self.turn) :], turns + 1
        if not rest:
            return [(self.turn[0], -9 * (is_calm and turns)), (self.exit[0], -8)]
        script = self.turn if rest[0] == self.turn[0] else self.exit
        return [([*script, self.eos][min(len(rest), len(script))], 0)]


def inputs(tokenizer, *prompts):
    return tokenizer(list(prompts), return_tensors="pt", padding=True)


def texts(tokenizer, ids, start=0):
    return tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)


def test_the_reply_goes_on_from_before_the_first_needless_copy(model, tokenizer, forwards):
    result = safedecode.generate(model, tokenizer, "Go on.", logits_processor=[Looper(tokenizer)], **WAY)
    assert (result.text, result.finish_reason) == (CLEAN, "stop")
    assert result.discarded.startswith(TURN * 2)
    assert (TURN * BUDGET).startswith(result.discarded)
    assert result.loops[0].start == len(OPENING + TURN)
    assert tokenizer.decode(result.token_ids) == CLEAN
    assert len(forwards) <= 2 * BUDGET


def test_without_rewinding_the_copies_stay(model, tokenizer):
    result = safedecode.generate(
        model, tokenizer, "Go on.", logits_processor=[Looper(tokenizer)], loop_rewind=False, **WAY
    )
    assert result.text.startswith(OPENING + TURN * 3)
    assert result.text.endswith(EXIT)
    assert result.discarded == ""
    assert result.loops


def test_the_budget_comes_back_and_a_loop_at_its_end_is_sure_enough(model, tokenizer):
    exit = " Then " + " ".join(
        f"{word} came," for word in "help rain night snow dawn peace sleep news fog hail noon war".split()
    )
    looper = Looper(tokenizer, exit=exit)
    result = safedecode.generate(model, tokenizer, "Go on.", logits_processor=[looper], **WAY | {"max_new_tokens": 44})
    assert (len(result.token_ids), result.finish_reason) == (44, "length")
    assert (OPENING + TURN + exit).startswith(result.text)


def test_a_row_that_did_not_loop_is_not_run_again(tokenizer):
    looper, forwards = Looper(tokenizer), []
    model = scripted_model(tokenizer, lambda ids, scores: (forwards.append(len(ids)), looper(ids, scores))[1])
    batch = inputs(tokenizer, "Be calm.", "A much longer prompt, so that the others are padded.", "Go on.")
    safe, width = safedecode.wrap(model, tokenizer), batch.input_ids.shape[1]
    with pytest.warns(LoopWarning) as caught:
        output = safe.generate(**batch, **WAY)
    assert [warning.message.row for warning in caught] == [1, 2]
    assert caught[0].message.discarded.startswith(TURN)
    assert caught[0].filename == __file__
    assert texts(tokenizer, output, width) == [CLEAN] * 3
    assert torch.equal(output[:, :width], batch.input_ids)
    assert output[:, -1].tolist() == [tokenizer.eos_token_id] * 3
    assert (forwards[0], forwards[-1]) == (3, 2)

    forwards.clear()
    looper.width = None
    with warnings.catch_warnings(action="error"):
        calm = safe.generate(**inputs(tokenizer, "Be calm."), **WAY)
    assert len(forwards) == calm.shape[1] - inputs(tokenizer, "Be calm.").input_ids.shape[1]


def test_the_callers_hooks_keep_their_rows(model, tokenizer):
    looper = Looper(tokenizer)

    def by_index(ids, scores):
        ended = torch.where(torch.arange(scores.shape[1]) == tokenizer.eos_token_id, 0.0, -40.0)
        return torch.stack([ended, looper(ids, scores)[1]])

    by_index.stateless = True
    results = safedecode.generate(model, tokenizer, ["Go on."] * 2, logits_processor=[by_index], **WAY)
    assert [result.text for result in results] == ["", CLEAN]


@pytest.mark.parametrize(
    "way",
    [
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"max_new_tokens": None, "max_length": BUDGET},
        {"min_new_tokens": 5},
        {"guidance_scale": 1.5},
        {"max_time": 600},
        {"cache_implementation": "static"},
    ],
    ids=lambda way: "+".join(way),
)
def test_with_other_settings(model, tokenizer, way):
    batch = inputs(tokenizer, "Be calm.", "Go on, go.")
    output = safedecode.wrap(model, tokenizer).generate(**batch, logits_processor=[Looper(tokenizer)], **WAY | way)
    assert set(texts(tokenizer, output, batch.input_ids.shape[1])) == {CLEAN}


def test_with_embeddings_or_a_passed_config(model, tokenizer):
    safe, ids = safedecode.wrap(model, tokenizer), inputs(tokenizer, "Go on.").input_ids
    embedded = safe.generate(
        inputs_embeds=model.get_input_embeddings()(ids), logits_processor=[Looper(tokenizer)], **WAY
    )
    config = transformers.GenerationConfig(max_new_tokens=BUDGET)
    configured = safe.generate(ids, config, [Looper(tokenizer)], presence_penalty=0)
    assert texts(tokenizer, embedded) == texts(tokenizer, configured, ids.shape[1]) == [CLEAN]
    assert config.max_new_tokens == BUDGET


@pytest.mark.parametrize("name", ["streamer", "return_dict_in_generate", "num_beams", "prompt_lookup_num_tokens"])
def test_where_tokens_cannot_be_rewound_the_guard_pushes_in_place_and_warns(model, tokenizer, name):
    value = {"streamer": TextIteratorStreamer(tokenizer), "return_dict_in_generate": True}.get(name, 2)
    looper, batch = Looper(tokenizer), inputs(tokenizer, "Go on.")
    looper.width = batch.input_ids.shape[1]
    with pytest.warns(LoopWarning) as caught:
        output = safedecode.wrap(model, tokenizer).generate(**batch, logits_processor=[looper], **WAY, **{name: value})
    assert [warning.message.discarded for warning in caught] == [""]
    assert TURN * 3 in texts(tokenizer, getattr(output, "sequences", output))[0]


def test_a_bare_processor_warns_once_for_the_row(model, tokenizer):
    processors = [Looper(tokenizer), safedecode.SafeLogitsProcessor(tokenizer, presence_penalty=0)]
    with pytest.warns(LoopWarning) as caught:
        model.generate(**inputs(tokenizer, "Be calm.", "Go on."), logits_processor=processors, max_new_tokens=BUDGET)
    assert [warning.message.row for warning in caught] == [1]


@pytest.mark.parametrize("schema", [None, {"type": "object", "properties": {"note": {"type": "string"}}}])
def test_a_value_that_the_guard_cut_is_not_the_models_own(model, tokenizer, schema):
    looper = Looper(tokenizer, opening='{"note": "It was late.', exit='"}')
    result = safedecode.generate(model, tokenizer, "Go on.", logits_processor=[looper], schema=schema, **WAY)
    assert json.loads(result.text) == {"note": OPENING + TURN}
    assert (result.forced, result.finish_reason) == (["/note"], "closed")
    assert result.valid is (True if schema else None)


@pytest.mark.parametrize("loop_rewind", [True, False])
@pytest.mark.parametrize(("schema", "quote"), [({"type": "string"}, '"'), (re.compile("[A-Za-z. ]+"), "")])
def test_a_lone_value_that_the_guard_cut_is_not_the_models_own(model, tokenizer, schema, quote, loop_rewind):
    looper = Looper(tokenizer, opening=quote + OPENING, exit=EXIT + quote)
    way = {"logits_processor": [looper], "schema": schema, "loop_rewind": loop_rewind, **WAY}
    result, calm = safedecode.generate(model, tokenizer, ["Go on.", "Be calm."], **way)
    assert (result.valid, result.finish_reason) == (True, "closed")
    assert [(change.pointer, change.cause) for change in result.changes] == [("", "loop")]
    assert (calm.changes, calm.finish_reason) == ((), "stop")


def test_a_seed_gives_the_same_reply_and_logprobs_fit_the_kept_tokens(model, tokenizer):
    way = WAY | {"do_sample": True, "seed": 3, "logprobs": True}
    one, other = (
        safedecode.generate(model, tokenizer, "Go on.", logits_processor=[Looper(tokenizer)], **way) for _ in range(2)
    )
    straight = safedecode.generate(
        model, tokenizer, "Go on.", logits_processor=[Looper(tokenizer, opening=CLEAN)], **way | {"loop_guard": False}
    )
    assert one == other
    assert one.discarded
    assert one.logprobs == pytest.approx(straight.logprobs[: len(one.token_ids)], abs=1e-3)


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_an_encoder_decoder_loses_its_repeated_tail(tokenizer, name):
    config = AutoConfig.for_model(name, **ENCODER_DECODERS[name], **special_ids(tokenizer), decoder_start_token_id=1)
    model = AutoModelForSeq2SeqLM.from_config(config).eval()

    def answer(**options):
        results = safedecode.generate(
            model, tokenizer, ["Hi", "Go on."], logits_processor=[Looper(tokenizer)], **options
        )
        return {result.text for result in results}

    assert answer(max_new_tokens=BUDGET) == {OPENING + TURN}
    assert answer(max_new_tokens=BUDGET, loop_exit="free") == {CLEAN}


def test_a_transcript_loses_its_repeated_tail(tokenizer):
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(**TWO_STACKS, **special_ids(tokenizer), **sizes)
    safe = safedecode.wrap(transformers.WhisperForConditionalGeneration(config).eval(), tokenizer)
    with pytest.warns(LoopWarning) as caught:
        output = safe.generate(torch.randn(2, 8, 20), logits_processor=[Looper(tokenizer)], max_new_tokens=BUDGET)
    assert texts(tokenizer, output) == [OPENING + TURN] * 2
    assert [warning.message.row for warning in caught] == [0, 1]


@pytest.mark.parametrize("loops_again", [False, True])
def test_whisper_tries_its_next_temperature_before_the_guard_acts(tokenizer, writes, loops_again):
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(**TWO_STACKS, **special_ids(tokenizer), **sizes)
    safe = safedecode.wrap(transformers.WhisperForConditionalGeneration(config).eval(), tokenizer)
    attempts, looper, (speech,) = [], Looper(tokenizer), writes("All of the speech.")

    def speaks(ids, scores):
        attempts.extend([ids] * (ids.shape[1] == (attempts or [ids])[0].shape[1]))
        return (looper if len(attempts) == 1 or loops_again else speech)(ids, scores)

    speaks.stateless = True
    fallback = {"temperature": (0.0, 0.01), "compression_ratio_threshold": 2.4}
    output = safe.generate(torch.randn(1, 8, 20), logits_processor=[speaks], max_new_tokens=BUDGET, **fallback)
    assert (len(attempts), texts(tokenizer, output)) == (2, [OPENING + TURN if loops_again else "All of the speech."])


def test_an_explanation_is_of_the_reply_that_was_kept(model, tokenizer):
    explanation = safedecode.explain(model, tokenizer, "Go on.", logits_processor=[Looper(tokenizer)], **WAY)
    assert "".join(token.text for token in explanation.tokens) == explanation.result.text == CLEAN
    assert next(token.text for token in explanation.tokens if "loop" in token.marks) == " Then"
    assert "rewound" in str(explanation)


def test_a_processor_that_may_have_state_is_never_shown_a_shorter_row(tokenizer):
    model, widths = scripted_model(tokenizer, Looper(tokenizer)), []

    def counting(ids, scores):
        widths.append(ids.shape[1])
        return scores

    with pytest.warns(UserWarning, match="stateless = True"):
        result = safedecode.generate(model, tokenizer, "Go on.", logits_processor=[counting], loop_rewind=True, **WAY)
    assert (widths == sorted(set(widths)), result.discarded, result.text.endswith(EXIT)) == (True, "", True)
    theirs = [transformers.TemperatureLogitsWarper(0.9)]
    assert safedecode.generate(model, tokenizer, "Go on.", logits_processor=theirs, **WAY).text == CLEAN


def test_outlines_gets_whole_json_from_a_model_that_loops(tokenizer):
    model = scripted_model(tokenizer, Looper(tokenizer, opening='{"note":"It was late.', exit='"}'))
    generator = outlines.from_transformers(safedecode.wrap(model, tokenizer), copy.deepcopy(tokenizer))
    schema = outlines.json_schema({"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]})
    with torch.compiler.set_stance("force_eager"):
        assert json.loads(generator("Go on.", schema, backend="llguidance", **WAY))["note"].startswith(OPENING + TURN)


def test_time_that_runs_out_during_a_rewind_loses_nothing(tokenizer, monkeypatch):
    short, long = (
        Looper(tokenizer),
        Looper(tokenizer, opening=OPENING + " The ward was dark, and nobody had come for hours."),
    )
    model = scripted_model(tokenizer, lambda ids, scores: torch.cat([short(ids, scores)[:1], long(ids, scores)[1:]]))
    monkeypatch.setattr("safedecode._hosts.transformers.call.Call.seconds_left", 1e-9)
    _, result = safedecode.generate(model, tokenizer, ["Go on."] * 2, max_time=600, **WAY)
    assert (result.text, result.finish_reason) == (tokenizer.decode(long.opening) + TURN, "length")
    assert result.discarded.startswith(TURN)


def test_a_stop_text_across_the_cut_is_found(tokenizer):
    result = safedecode.generate(
        scripted_model(tokenizer, Looper(tokenizer)), tokenizer, "Go on.", stop="ure. Then", **WAY
    )
    assert (result.text, result.finish_reason) == (OPENING + TURN.removesuffix("ure."), "stop")
    assert result.discarded
    assert [(loop.start, loop.end) for loop in result.loops] == [(len(result.text), len(result.text))]


def test_allowed_tokens_are_asked_for_the_same_rows_after_a_rewind(tokenizer):
    model, asked = scripted_model(tokenizer, Looper(tokenizer)), {}
    likely = sorted({*tokenizer.encode(CLEAN), tokenizer.eos_token_id})

    def allowed(row, ids):
        asked.setdefault(row, set()).add("calm" in tokenizer.decode(ids))
        return likely

    way = WAY | {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "prefix_allowed_tokens_fn": allowed}
    batch = inputs(tokenizer, "Be calm.", "Go on.")
    model.generate(**batch, **way | {"max_new_tokens": 1})
    expected, asked = asked, {}
    output = safedecode.wrap(model, tokenizer).generate(**batch, **way)
    assert (asked, texts(tokenizer, output, batch.input_ids.shape[1])) == (expected, [CLEAN] * 4)


def test_a_stream_holds_a_repeat_back_and_rewinds(tokenizer):
    looper, steps = Looper(tokenizer), []
    model = scripted_model(tokenizer, lambda ids, scores: (steps.append(ids.shape[1]), looper(ids, scores))[1])
    events = [(event, len(steps)) for event in safedecode.stream(model, tokenizer, "Go on.", **WAY)]
    result = events[-1][0].result
    assert "".join(event.text for event, _ in events) == result.text
    assert result.text in (CLEAN, OPENING + TURN * 2 + EXIT)
    assert result.discarded.startswith(TURN)
    first = len(looper.opening + looper.turn)
    assert all(step <= at + 2 for at, (_, step) in enumerate(events[:first]))


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize(
    ("opening", "exit", "options", "forced"),
    [
        ('<think>\nMaybe {"a": [1', ']}\n</think>\n{"a": [1]}', {}, []),
        ('Take {"a": [1', "]}", {"schema": re.compile(".+")}, [""]),
    ],
    ids=["draft", "pattern"],
)
def test_json_that_is_not_the_answer_gives_no_pointer(model, tokenizer, opening, exit, options, forced, rewinds):
    looper = Looper(tokenizer, opening, ", 1234567890123", exit)
    options = {**options, "loop_rewind": rewinds, "loop_patience": 0.5, "max_new_tokens": 600}
    result = safedecode.generate(model, tokenizer, "Go on.", logits_processor=[looper], **options)
    assert (bool(result.loops), result.forced) == (True, forced)
