"""Data and code that the guard cut are a change, which every caller is told of, each time. Prose is none."""

import contextlib
import warnings

import pytest
import torch

import safedecode
from harness.vllm_engine import Engine, Params, StructuredOutputs
from safedecode import Change, LoopWarning, SchemaWarning
from safedecode._core import Reply
from safedecode._vocabulary import Vocabulary
from tests.loops.support import SENTENCE, start
from tests.server.conftest import saying

ROW = "| widget | 0 | in stock |\n"
DATA = {
    "table": ("| item | sold | state |\n|---|---|---|\n", ROW),
    "table of sentences": ("| step | note |\n|---|---|\n", "| Check the seal. | It was fine, and needed no work. |\n"),
    "csv": ("item,sold,state\n", "widget,0,in stock\n"),
    "list": ("The labels:\n", "- positive\n"),
    "labels": ("The labels: ", "positive, "),
    "numbers": ("The readings are", " 17.5"),
    "json lines": ("", '{"item": "widget", "sold": 0}\n'),
    "code": ("```python\ndef f(x):\n", "    x = step(x)  # Go one step further.\n"),
    "blocks of code": ("", "Run this again, and see what it says.\n\n```sh\nmake test\n```\n\n"),
    "call": ('<tool_call>\n{"name": "write", "arguments": {"text": "Dawn came.', SENTENCE),
}
PROSE = {
    "sentences": ("Dawn came.", SENTENCE),
    "short lines": ("", "Well, I am sorry.\n"),
    "shortest sentences": ("Hi.", " No."),
    "word": ("It was", " very"),
    "clause": ("It was dark", ", and the boats rocked on the water"),
    "list of sentences": ("Facts:\n", "- Boats rock on the grey water of the bay all night.\n"),
    "chinese": ("北京很大。", "这里有很多古老的建筑。"),
    "blank lines": ("Done.", "\n"),
    "table in reasoning": ("<think>\n", ROW),
}
every_loop = pytest.mark.parametrize("kind", [*DATA, *PROSE])


def looping(vocabulary, kind):
    head, unit = (DATA | PROSE)[kind]
    return vocabulary.spell(head + unit * (3000 // len(unit)))


@every_loop
def test_a_rewind_is_a_change_unless_it_took_prose(tokenizer, kind):
    vocabulary = Vocabulary.of(tokenizer)
    reply = Reply(start(vocabulary, rewinds=True), looping(vocabulary, kind), "limit", {})
    sequence = next(each for each in reply.replay() if each.rewind_point(out_of_budget=False) is not None)
    rewound = reply.rewound(sequence.rewind_point(out_of_budget=False), sequence.length)
    changes = rewound._replace(ending="eos").outcome().changes
    expected = [("loop", rewound.start.discarded.decode())] if kind in DATA else []
    assert [(change.cause, change.wanted) for change in changes] == expected


@every_loop
def test_so_is_a_push_in_place(tokenizer, kind):
    vocabulary = Vocabulary.of(tokenizer)
    reply = Reply(start(vocabulary), looping(vocabulary, kind), "limit", {})
    sequence = next(each for each in reply.replay() if each.is_pushed)
    assert bool(sequence.guard_changes) == (kind in DATA)


def test_a_table_that_was_cut_is_closed_unless_the_budget_cut_the_reply():
    host = saying("| item | sold | state |\n|---|---|---|\n" + ROW * 40)
    result = safedecode.generate(host._model, host.tokenizer, "The stock?", max_new_tokens=400)
    assert result.text.count(ROW) == 1
    assert (result.finish_reason, result.changes) == ("closed", (Change("", "loop", result.discarded),))

    vocabulary = Vocabulary.of(host.tokenizer)
    reply = Reply(start(vocabulary, rewinds=True), vocabulary.spell(ROW * 20), "limit", {})
    assert reply.rewound(len(vocabulary.spell(ROW)), len(reply.tokens)).outcome().is_cut


def pushes_in_vllm(tokenizer, tokens, **request):
    engine = Engine(tokenizer, max_length=4096)
    engine.add(0, Params(**request))
    prompt = tokenizer.encode("<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n")
    engine.apply(torch.zeros(1, len(tokenizer)), (0, prompt, []))
    sequence = engine.host._occupants[0].sequence
    for token in tokens:
        sequence.accept(token)
        if sequence.is_pushed:
            return True
    return False


@every_loop
def test_vllm_which_cannot_report_a_change_makes_one_only_on_request(tokenizer, kind):
    tokens = looping(Vocabulary.of(tokenizer), kind)
    assert pushes_in_vllm(tokenizer, tokens) == (kind in PROSE)
    assert pushes_in_vllm(tokenizer, tokens, extra_args={"on_loop": "close"})


def test_under_vllms_grammar_all_of_the_answer_is_a_value(tokenizer):
    tokens = looping(Vocabulary.of(tokenizer), "sentences")
    assert not pushes_in_vllm(tokenizer, tokens, structured_outputs=StructuredOutputs(grammar="root ::= .*"))


@contextlib.contextmanager
def shown(action):
    """The warnings that would be shown under this filter. pytest's own lets every repeat through."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        for category in (SchemaWarning, LoopWarning):
            warnings.simplefilter(action, category)
        yield caught


@pytest.mark.parametrize("way", ["wrap", "processor"])
@pytest.mark.parametrize(("action", "count"), [("default", 3), ("once", 1), ("ignore", 0)])
def test_the_same_change_is_warned_of_in_every_reply(way, action, count):
    host = saying('{"currency": "JPY"}')
    schema = {"type": "object", "properties": {"currency": {"enum": ["EUR"]}}, "required": ["currency"]}
    ids = torch.tensor([host.tokenizer.encode("<|im_start|>assistant\n")])
    model = host._model
    options = {}
    if way == "wrap":
        model = safedecode.wrap(model, host.tokenizer, schema=schema)
    else:
        options["logits_processor"] = [safedecode.SafeLogitsProcessor(host.tokenizer, schema=schema)]
    with shown(action) as caught:
        for _ in range(3):
            model.generate(ids, max_new_tokens=20, **options)
    assert [each.message.pointers for each in caught] == [["/currency"]] * count
