"""How the replies of one call are decoded, on any engine. The rules of sampling are here, and nowhere else."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Self

from safedecode._policy import checks
from safedecode._policy.checks import number, whole_number
from .keywords import Seed, StopList, TokenCount

_Probability = Annotated[float, number(0, 1)]
_COLDEST = 1e-5  # a lower temperature is as good as greedy, and scores divided by it may overflow
# Each setting of the sampler, with the values that ask for nothing but greedy decoding, or that clients send unasked.
_HARMLESS_WHEN_GREEDY = {
    "temperature": (0, 1),
    "top_k": (0, 1),
    "typical_p": (1,),
    "top_p": (1,),
    "min_p": (0,),
    "xtc_probability": (0,),
}
SAMPLING_KEYWORDS = ("temperature", "top_k", "typical_p", "top_p", "min_p")  # those that transformers has too
ONLY_IN_LOOP = ("xtc_probability", "xtc_threshold", "temperature_last")


@dataclass(frozen=True, kw_only=True)
class DecodeOptions:
    """A field that is None is left to the checkpoint. Those that transformers has keep its meaning."""

    max_new_tokens: TokenCount | None = None
    min_new_tokens: Annotated[int, whole_number(0)] | None = None
    max_time: Annotated[float, number(0, 1e9)] | None = None
    """In seconds."""
    stop: StopList | None = None
    """Texts before which the answer ends."""
    do_sample: bool | None = None
    temperature: Annotated[float, number(0, 1e9)] | None = None
    """0 is greedy, whatever else is set."""
    top_k: Annotated[int, whole_number(0, 2**31 - 1)] | None = None
    typical_p: _Probability | None = None
    top_p: _Probability | None = None
    min_p: _Probability | None = None
    xtc_probability: _Probability | None = None
    """How often all but the least likely of the tokens that reach `xtc_threshold` are removed."""
    xtc_threshold: _Probability | None = None
    temperature_last: bool | None = None
    """Applies the temperature after the filters, as llama.cpp always does."""
    seed: Seed | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, whole_number(0)] | None = None
    drafts: bool | None = None
    """Whether a pass may verify several likely tokens."""
    engine_keywords: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """All other keywords, which the engine checks. One that was given as None is here, to switch a setting off."""

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Checks the keywords of `generate` that are not part of a `Request`."""
        own = {name: value for name, value in keywords.items() if name in DECODE_KEYWORDS}
        if isinstance(own.get("stop"), str):
            own["stop"] = [own["stop"]]
        checked = checks.check_keywords(cls, own)
        if "stop" in checked:
            checked["stop"] = tuple(checked["stop"])
        return cls(**checked, engine_keywords={name: keywords[name] for name in keywords if name not in checked})

    @property
    def keywords(self) -> dict[str, Any]:
        """The same options, as `generate` takes them."""
        return {**self.engine_keywords, **self._given}

    @property
    def sampler_settings(self) -> list[str]:
        """The names of those that were given, of the settings that shape the distribution."""
        return [name for name in _HARMLESS_WHEN_GREEDY if getattr(self, name) is not None]

    def with_implied_sampling(self) -> Self:
        """Sets `do_sample` as flags and clients mean it, for whom a setting of the sampler asks for samples."""
        if self._is_cold:
            return replace(self, do_sample=False)
        if self.sampler_settings and self.do_sample is None:
            return replace(self, do_sample=True)
        return self

    def updated(self, later: "DecodeOptions") -> Self:
        """Lays later options over these. If they ask for samples, a temperature of 0 no longer forbids that."""
        earlier = self
        if later.do_sample and self._is_cold:
            earlier = replace(self, temperature=None)
        return replace(earlier, **later._given, engine_keywords={**self.engine_keywords, **later.engine_keywords})

    def settled(self, *, model_samples: bool) -> Self:
        """Returns these options, less the sampler's settings where decoding is greedy.

        Warns of one that would have mattered, unless the caller asked for greedy decoding and so knows that it rests.
        """
        unset: dict[str, Any] = dict.fromkeys((*SAMPLING_KEYWORDS, *ONLY_IN_LOOP))
        if self._is_cold or self.do_sample is False:
            return replace(self, do_sample=False, **unset)
        if self.do_sample or model_samples:
            return self
        for name in self.sampler_settings:
            if getattr(self, name) not in _HARMLESS_WHEN_GREEDY[name]:
                warnings.warn(f"{name} has no effect without do_sample=True", stacklevel=2)
        return replace(self, **unset)

    @property
    def samples(self) -> bool:
        return bool(self.do_sample) and not self._is_cold

    @property
    def _is_cold(self) -> bool:
        return self.temperature is not None and self.temperature < _COLDEST

    @property
    def _given(self) -> dict[str, Any]:
        return {name: value for name in DECODE_KEYWORDS if (value := getattr(self, name)) is not None}


DECODE_KEYWORDS = tuple(each.name for each in fields(DecodeOptions) if each.name != "engine_keywords")
