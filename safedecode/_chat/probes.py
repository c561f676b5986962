"""Short conversations whose every text is a known word, so that all else in their rendering is the template's."""

from typing import Any

from safedecode._chat.template import Message, Template

SYSTEM, ASKED, ANSWERED, ASKED_AGAIN = "ProbeSystem", "ProbeAsked", "ProbeAnswered", "ProbeAgain"
THOUGHT, VALUE, RESULT = "ProbeThought", "ProbeValue", "ProbeResult"
TOOL, CALL_ID = "probe_tool", "probecall"  # Mistral insists on an id of nine letters

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "Probes.", "parameters": _PARAMETERS}}]
USER = {"role": "user", "content": ASKED}
_ANSWER = {"role": "assistant", "content": ANSWERED}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": CALL_ID, "type": "function", "function": {"name": TOOL, "arguments": {"key": VALUE}}}],
}
_RESULT = {"role": "tool", "content": RESULT, "name": TOOL, "tool_call_id": CALL_ID}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_THINKING_FIELDS = dict.fromkeys(REASONING_KEYS, THOUGHT)
_THINKING_PARTS = {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWERED}]}
_THINKING_ON, _THINKING_OFF = ({"enable_thinking": on, "thinking": on} for on in (True, False))


class Gaps:
    """What a template writes between the probes' words. A gap is None where either word is not rendered."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self.source = template.source
        # A template for tool use may not render without tools.
        self._tools = None if template.render([USER]) else TOOLS
        plain = self._render([USER, _ANSWER, {"role": "user", "content": ASKED_AGAIN}], generation_prompt=True)
        self.start_to_user = gap(plain.removeprefix(template.bos_token), "", ASKED)
        self.user_to_answer = gap(plain, ASKED, ANSWERED)
        self.answer_to_user = gap(plain, ANSWERED, ASKED_AGAIN)
        answered = self._render([USER, _ANSWER])
        self.user_to_last_answer = gap(answered, ASKED, ANSWERED)
        self.after_answer = gap(answered, ANSWERED)
        self.after_user = gap(self._render([USER]), ASKED)
        prompts = (self._render([USER], generation_prompt=True, **way) for way in ({}, _THINKING_ON, _THINKING_OFF))
        self.generation_prompts = [text for text in (gap(prompt, ASKED) for prompt in prompts) if text]

        instructed = self._render([{"role": "system", "content": SYSTEM}, USER])
        self.start_to_system = gap(instructed.removeprefix(template.bos_token), "", SYSTEM)
        self.system_to_user = gap(instructed, SYSTEM, ASKED)

        ways = (self._render([USER, _ANSWER | way], **_THINKING_ON) for way in (_THINKING_FIELDS, _THINKING_PARTS))
        # A template that knows no parts prints their list.
        reasoned = next((text for text in ways if THOUGHT in text and "type" not in (gap(text, ASKED) or "type")), "")
        reasoned_call = self._render([USER, CALL | _THINKING_FIELDS], tools=TOOLS, **_THINKING_ON)
        self.user_to_thought = gap(reasoned or reasoned_call, ASKED, THOUGHT)
        self.thought_to_answer = gap(reasoned, THOUGHT, ANSWERED)
        self.thought_to_call = gap(reasoned_call, THOUGHT, TOOL)

        ran = self._render([USER, CALL, _RESULT], tools=TOOLS, generation_prompt=True)
        self.called = self._render([USER, CALL], tools=TOOLS)
        self.called = self.called if VALUE in self.called else ran.partition(RESULT)[0]
        self.user_to_call = gap(self.called, ASKED, TOOL) if VALUE in self.called else None
        self.after_call = gap(self.called, VALUE)
        # Some templates render results and leave the calls to the assistant's content.
        self.call_to_result = gap(ran, VALUE if VALUE in ran else ASKED, RESULT)
        self.after_result = gap(ran, RESULT)
        self.rendered = plain + instructed + reasoned + reasoned_call + ran + "".join(self.generation_prompts)

    def _render(self, messages: list[Message], **options: Any) -> str:
        return self._template.render(messages, **{"tools": self._tools, **options}) or ""


def gap(text: str, first: str, second: str | None = None) -> str | None:
    """What lies between two words of a text, or after one."""
    if first not in text:
        return None
    rest = text[text.index(first) + len(first) :]
    return rest if second is None else rest[: rest.index(second)] if second in rest else None
