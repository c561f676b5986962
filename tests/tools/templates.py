"""Small chat templates, one for each kind of call format."""

import functools

from harness.calling import with_template
from safedecode._vocabulary import Vocabulary
from tests.support import load_tokenizer


def _template(calls, *, shows_tools=True, check=""):
    """`calls` renders `m.tool_calls`."""
    return (
        ("{% if tools %}<|go|>system\n{{ tools | tojson }}<|stop|>{% endif %}" if shows_tools else "")
        + "{% for m in messages %}<|go|>{{ m.role + '\\n' }}"
        + "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
        + f"{{% if m.tool_calls %}}{check}{calls}{{% endif %}}"
        + "<|stop|>{% endfor %}{% if add_generation_prompt %}<|go|>{{ 'assistant\\n' }}{% endif %}"
    )


def _each(call, separator=""):
    joint = f"{{% if not loop.last %}}{{{{ {separator!r} }}}}{{% endif %}}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + joint + "{% endfor %}"


_JSON = "{{ f.arguments | tojson }}"
_PAIRS = "{% for k, v in f.arguments.items() %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_PYTHON_VALUE = "{{ v | tojson if v is mapping or v is sequence and v is not string else v }}"
_GUARDED_VALUE = "{{ '<![CDATA[' + v + ']]>' if v is string and '<' in v else v }}"
_PYTHON_CALL = (
    "{{ f.name }}(" + _PAIRS + "{{ k }}={{ ([v] | string)[1:-1] }}{{ '' if loop.last else ', ' }}{% endfor %})"
)
_BRACES = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ '' if loop.last else ',' }}{% endfor %}}{% elif v is sequence %}["
    "{% for item in v %}{{ show(item) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_NESTED = (
    "{% macro show(v) %}{% if v is string %}{{ v }}{% elif v is mapping %}"
    "{% for k in v %}]<]ns[>[<{{ k }}>{{ show(v[k]) }}]<]ns[>[</{{ k }}>{% endfor %}{% elif v is sequence %}"
    "{% for item in v %}]<]ns[>[<item>{{ show(item) }}]<]ns[>[</item>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_COMMA = "{{ '' if loop.last else ', ' }}"
_ONE_CALL = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}"
_NINE = "{% if c.id | length != 9 or not c.id.isalnum() %}{{ raise_exception('bad id') }}{% endif %}"

BOUND = {
    "hermes": _template(_each('<tool_call>\n{"name": "{{ f.name }}", "arguments": ' + _JSON + "}\n</tool_call>", "\n")),
    "bare": _template(_each('{"name": "{{ f.name }}", "parameters": ' + _JSON + "}"), check=_ONE_CALL),
    "array": _template(
        "[TOOL_CALLS]["
        + _each(_NINE + '{"name": "{{ f.name }}", "arguments": ' + _JSON + ', "id": "{{ c.id }}"}', ", ")
        + "]"
    ),
    "named": _template(_each(_NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON)),
    "section": _template(
        "<|calls|>" + _each("<|call|>{{ f.name }}\n```json\n{{ f.arguments + '' }}\n```<|done|>", "\n") + "<|all_done|>"
    ),
    "numbered": _template("<|calls|>" + _each("<|call|>{{ c.id }}<|with|>" + _JSON + "<|done|>") + "<|all_done|>"),
    "xml": _template(
        _each(
            "<tool_call>\n<function={{ f.name }}>\n"
            + (_PAIRS + "<parameter={{ k }}>\n" + _PYTHON_VALUE + "\n</parameter>\n{% endfor %}")
            + "</function>\n</tool_call>",
            "\n",
        )
    ),
    "pairs": _template(
        _each(
            "<tool_call>{{ f.name }}"
            + (_PAIRS + "<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE + "</arg_value>{% endfor %}")
            + "</tool_call>"
        )
    ),
    "typed": _template(
        "<tool_calls>\n"
        + _each(
            '<invoke name="{{ f.name }}">\n'
            + (_PAIRS + '<p name="{{ k }}" string="{{ (v is string) | tojson }}">' + _VALUE + "</p>\n{% endfor %}")
            + "</invoke>\n"
        )
        + "</tool_calls>"
    ),
    "cdata": _template(
        _each(
            '<function name="{{ f.name }}">'
            + (_PAIRS + '<param name="{{ k }}">' + _GUARDED_VALUE + "</param>{% endfor %}")
            + "</function>",
            "\n",
        )
    ),
    "python": _template("<|call|>[" + _each(_PYTHON_CALL, ", ") + "]<|done|>"),
    "bare python": _template("[" + _each(_PYTHON_CALL, ", ") + "]"),
    "braces": _BRACES + _template(_each("<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>")),
    "nested": _NESTED
    + _template(
        "]<]ns[>[<tool_call>\n"
        + _each(']<]ns[>[<invoke name="{{ f.name }}">{{ show(f.arguments) }}]<]ns[>[</invoke>\n')
        + "]<]ns[>[</tool_call>"
    ),
    "channels": (
        "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
        "{% if m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
        "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('not both') }}{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
        "<|channel|>commentary json<|message|>" + _JSON + "<|call|>"
        "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
    ),
}
TEMPLATES = {
    **BOUND,
    "bare, several": _template(_each('{"name": "{{ f.name }}", "parameters": ' + _JSON + "}", "; ")),
    "no tools": _template("", shows_tools=False),
    "unexplained": _template(""),
    "hidden tools": _template(_each("<|call|>{{ f.name }}<|with|>" + _JSON + "<|done|>"), shows_tools=False),
    "instructed": _template("").replace(
        "tojson }}", 'tojson }} Reply <tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>', 1
    ),
    "unquoted": _template(_each("<|call|>{{ f.name }}" + _PAIRS + " {{ k }}={{ v }};{% endfor %}")),
    "trailer": _BRACES + _template(_each("<|call|>{{ f.name }}{{ show(f.arguments) }}<|done|>") + "<|your_turn|>"),
    "quoted": _template(
        "[" + _each("{{ f.name }}(" + _PAIRS + '{{ k }}="{{ v }}"' + _COMMA + "{% endfor %})", ", ") + "]"
    ),
    "listed": _template("").replace("{{ tools", "List of tools: {{ tools", 1),
    "thinking": BOUND["xml"].replace("{{ 'assistant\\n' }}", "{{ 'assistant\\n<think>' }}"),
}


def _longest_first(ids, text, add_special_tokens=False):
    rest, tokens = text.encode(), []
    while rest:
        piece = next(rest[:size] for size in range(12, 0, -1) if rest[:size] in ids)
        rest, tokens = rest[len(piece) :], [*tokens, ids[piece]]
    return tokens


@functools.cache
def _small():
    """Every byte, SmolLM2's commonest tokens and its punctuation: tables for a whole vocabulary take a second each."""
    pieces = Vocabulary.of(load_tokenizer("smollm2")).pieces
    crossing = [piece for piece in pieces if not piece.strip(b' \n"{}[]<>/:,=') and len(piece) < 5]
    pieces = sorted({*(bytes([byte]) for byte in range(256)), *pieces[17:1500], *crossing})
    return Vocabulary(pieces, frozenset(), functools.partial(_longest_first, {p: at for at, p in enumerate(pieces)}))


def vocabulary(name, controls=True, tokenizer=None):
    return _vocabulary(name, controls, tokenizer)


@functools.cache
def _vocabulary(name, controls, tokenizer):
    base = Vocabulary.of(load_tokenizer(tokenizer)) if tokenizer else _small()
    return with_template(base, TEMPLATES[name], controls=controls)
