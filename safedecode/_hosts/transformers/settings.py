"""What one call of transformers' `generate` asks for, read as transformers will read it."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from transformers import MaxLengthCriteria

from safedecode._chat import unpadded
from safedecode._core import token_ids

_DEFAULT_BUDGET = 20  # transformers' own
_MEDIA_INPUTS = ("pixel_values", "input_features", "input_values", "flattened_patches", "audio_values")
DRAFTING = ("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp")


class GenerationSettings:
    def __init__(self, model: Any, keywords: Mapping[str, Any], tokenizer_pad_id: int | None) -> None:
        self._model = model
        self.keywords = keywords
        self.is_encoder_decoder: bool = model.config.is_encoder_decoder
        self.eos_ids = token_ids("eos_token_id", self["eos_token_id"])
        pads = token_ids("pad_token_id", self["pad_token_id"]) if self["pad_token_id"] != -1 else ()
        self.pad_id = min(pads, default=tokenizer_pad_id)

    @property
    def filler_id(self) -> int:
        """What transformers writes in a row that has ended."""
        filler = self["pad_token_id"]
        if filler is None:
            filler = self["eos_token_id"]
        if filler is None:
            return 0
        return int(torch.as_tensor(filler).flatten()[0])

    def __getitem__(self, name: str) -> Any:
        """The setting in force. A keyword wins, even if it is None; then the passed config, and then the model's."""
        return self.keywords[name] if name in self.keywords else self._configured(name)

    def _configured(self, name: str) -> Any:
        configs = (self.keywords.get("generation_config"), self._model.generation_config)
        return next((value for config in configs if (value := getattr(config, name, None)) is not None), None)

    @property
    def has_beams(self) -> bool:
        return bool((self["num_beams"] or 1) > 1)

    @property
    def branches(self) -> bool:
        """Whether the steps are other than the reply's tokens, one by one."""
        return self.has_beams or any(self[name] not in (None, False) for name in DRAFTING)

    @property
    def has_media(self) -> bool:
        return any(name.startswith(_MEDIA_INPUTS) and value is not None for name, value in self.keywords.items())

    @property
    def is_segmented(self) -> bool:
        """Whether the model decodes as Whisper does: in segments, each a generation of its own, returned joined."""
        return hasattr(self._model, "generate_with_fallback")

    @functools.cached_property
    def ids_keyword(self) -> str | None:
        """The keyword that holds the prompts' tokens; None where the input is embeddings or media."""
        given = ((name, self.keywords.get(name)) for name in ("inputs", "input_ids"))
        return next((name for name, ids in given if torch.is_tensor(ids) and not ids.is_floating_point()), None)

    def prompts(self) -> list[list[int]]:
        """The tokens of each input row, less its pads."""
        if self.ids_keyword is None:
            inputs = (value for value in self.keywords.values() if torch.is_tensor(value) and value.ndim > 1)
            return [[]] * len(next(inputs, [None]))
        ids = self.keywords[self.ids_keyword]
        mask = self.keywords.get("attention_mask")
        if mask is None or mask.ndim != 2:
            return [unpadded(row, self.pad_id) for row in ids.tolist()]
        # With a cache, the mask also covers the tokens that are no longer passed.
        kept = mask[:, mask.shape[1] - ids.shape[1] :].tolist()
        return [list(itertools.compress(*pair)) for pair in zip(ids.tolist(), kept, strict=True)]

    def budget(self, width: int) -> int:
        """The most tokens that a reply may have, given how many ids the first step sees."""
        for criterion in self["stopping_criteria"] or ():
            if type(criterion) is MaxLengthCriteria:  # it takes the place of transformers' own
                return int(criterion.max_length - width)
        if self["max_new_tokens"] is not None:
            return int(self["max_new_tokens"])
        most = self["max_length"] or self._configured("max_length")
        if self.is_segmented:
            return int(min(most or _DEFAULT_BUDGET, self._model.config.max_target_positions - width))
        if most is not None:
            return int(most - self._prompt_length(width))
        positions = getattr(self._model.config, "max_position_embeddings", None)
        return _DEFAULT_BUDGET if positions is None else int(min(_DEFAULT_BUDGET, positions - width))

    def min_tokens(self, width: int) -> int:
        if self["min_new_tokens"] is not None:
            return int(self["min_new_tokens"])
        return int(max((self["min_length"] or 0) - self._prompt_length(width), 0))

    def _prompt_length(self, width: int) -> int:
        embeddings = self.keywords.get("inputs_embeds")
        return width if embeddings is None or self.is_encoder_decoder else int(embeddings.shape[1])
