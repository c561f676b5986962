"""`Order`: all that a caller asks for beside the prompts, checked. Every way in translates its options into one."""

from dataclasses import dataclass, field
from typing import Self

from safedecode._base import PolicyError
from safedecode._core import KEYWORDS, DecodeOptions, Host, Keywords, Request


@dataclass(frozen=True)
class Order:
    request: Request
    """What a reply must be: its policy, and its schema or tools. Each row of a batch may change this."""
    decoding: DecodeOptions
    """How its tokens are chosen, and when it ends. All rows of a batch share this."""
    template_variables: Keywords = field(default_factory=dict)
    """What the chat template is given beside the messages and the tools."""

    @classmethod
    def of(cls, host: Host, keywords: Keywords) -> Self:
        """Checks the keywords of `generate`, and lays them over the host's defaults."""
        of_request = {name: value for name, value in keywords.items() if name in KEYWORDS}
        others = {name: value for name, value in keywords.items() if name not in KEYWORDS}
        template_variables = others.pop("chat_template_kwargs", None) or {}
        decoding = DecodeOptions.of(others)
        return cls(host.request(decoding).updated(of_request), decoding, template_variables)

    def refuse_idle(self, keywords: Keywords) -> None:
        """Refuses any of the keywords that needs a schema or tools which this order lacks."""
        has_schema = any(self.request.schemas)
        has_tools = "tools" in self.request.options
        needs = {
            "schema_in_prompt": ("a schema", has_schema),
            **dict.fromkeys(("key_order", "locale", "today", "source"), ("a schema or tools", has_schema or has_tools)),
            **dict.fromkeys(("tool_choice", "parallel_tool_calls"), ("tools", has_tools)),
        }
        for name, (needed, is_given) in needs.items():
            if keywords.get(name) and not is_given:
                raise PolicyError(f"{name} would have no effect without {needed}")
