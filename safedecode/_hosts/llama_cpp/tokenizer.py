"""Opens a GGUF file, and reads its vocabulary and chat template."""

import ctypes
import functools
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import llama_cpp as llama

from safedecode._base import SafeDecodeError
from safedecode._chat.template import Message, render_prompt
from safedecode._vocabulary import Vocabulary, is_marker
from safedecode._vocabulary.long_runs import cut_long_runs

_TEMPLATES = {"default": None, "tool_use": b"tool_use"}
_ERROR = 4  # GGML_LOG_LEVEL_ERROR, which the bindings do not name
_errors: deque[str] = deque(maxlen=8)


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _log(level: int, text: bytes, data: Any) -> None:
    if level == _ERROR:
        _errors.append(text.decode(errors="replace").strip())


def forget_errors() -> None:
    _errors.clear()


def first_error() -> str:
    """Returns the first that llama.cpp has logged since `forget_errors`, if any."""
    return next(iter(_errors), "")


class Weights:
    """llama.cpp's model. It is freed once nothing refers to this."""

    def __init__(
        self,
        path: Path,
        gpu_layers: int | None = None,
        tensor_places: ctypes.Array[Any] | None = None,
        *,
        vocabulary_only: bool = False,
    ) -> None:
        self._path = path
        llama.llama_log_set(_log, None)
        llama.llama_backend_init()
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise SafeDecodeError(f"{path} is no GGUF file")
        parameters = llama.llama_model_default_params()
        parameters.vocab_only = vocabulary_only
        if gpu_layers is not None:
            parameters.n_gpu_layers = gpu_layers
        self._tensor_places = tensor_places  # llama.cpp keeps the pointer
        if tensor_places is not None:
            parameters.tensor_buft_overrides = ctypes.addressof(tensor_places)
        forget_errors()
        self.model = llama.llama_model_load_from_file(bytes(path), parameters)
        if not self.model:
            raise SafeDecodeError(f"cannot load {path}: {first_error() or 'it is damaged, or of an unknown kind'}")
        weakref.finalize(self, llama.llama_model_free, self.model).atexit = False  # a stream may still be running
        self.vocab = llama.llama_model_get_vocab(self.model)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process needs it only to tokenise."""
        return functools.partial(Weights, vocabulary_only=True), (self._path,)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        is_split_by_regex = llama.llama_vocab_type(self.vocab) == llama.LLAMA_VOCAB_TYPE_BPE
        stretches = cut_long_runs(text) if is_split_by_regex else [text]
        if len(stretches) == 1:
            return self._tokenise(text, add_special_tokens)
        around = self._tokenise("", add_special_tokens)  # the BOS and the EOS, if they are added
        before = int(llama.llama_vocab_get_add_bos(self.vocab))
        tokens = [token for stretch in stretches for token in self._tokenise(stretch, False)]
        return [*around[:before], *tokens, *around[before:]]

    def _tokenise(self, text: str, add_special_tokens: bool) -> list[int]:
        data = text.encode(errors="replace")
        tokens = (llama.llama_token * (3 * len(data) + 8))()  # a space may become the three bytes of "▁"
        count = llama.llama_tokenize(self.vocab, data, len(data), tokens, len(tokens), add_special_tokens, True)
        return list(tokens[:count])

    def pieces(self) -> list[bytes]:
        buffer = ctypes.create_string_buffer(1024)
        pieces: list[Any] = []  # a slice of the buffer is bytes, though it is typed as a list
        for token in range(llama.llama_vocab_n_tokens(self.vocab)):
            while (size := llama.llama_token_to_piece(self.vocab, token, buffer, len(buffer), 0, True)) < 0:
                buffer = ctypes.create_string_buffer(-size)
            pieces.append(buffer[:size])
        return pieces


class GgufTokenizer:
    """The tokenizer and the chat template of a GGUF file. A `template` replaces the file's own."""

    def __init__(self, weights: Weights, template: str | None = None) -> None:
        vocab = weights.vocab
        pieces = weights.pieces()
        sources = {name: llama.llama_model_chat_template(weights.model, key) for name, key in _TEMPLATES.items()}
        templates = {name: source.decode(errors="replace") for name, source in sources.items() if source}
        if template is not None:
            templates = {"default": template}
        ids = {name: getattr(llama, f"llama_vocab_{name}")(vocab) for name in ("bos", "eos", "pad")}
        names = {f"{name}_token": pieces[token].decode(errors="replace") for name, token in ids.items() if token >= 0}
        self.eos_ids = frozenset(filter(functools.partial(llama.llama_vocab_is_eog, vocab), range(len(pieces))))
        self.chat_template = templates.get("default")
        self._prefix = names.get("bos_token", "") if llama.llama_vocab_get_add_bos(vocab) else ""

        def is_control(token: int) -> bool:
            kind = llama.llama_vocab_get_attr(vocab, token)
            if kind & llama.LLAMA_TOKEN_ATTR_USER_DEFINED:
                return is_marker(pieces[token].decode(errors="replace"), templates.values())
            return bool(kind & (llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN))

        special = self.eos_ids.union(filter(is_control, range(len(pieces))))
        eos = ids["eos"] if ids["eos"] >= 0 else None
        self.safedecode_vocabulary = Vocabulary(pieces, special, weights.encode, eos, None, templates, names)

    def __len__(self) -> int:
        return len(self.safedecode_vocabulary)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.safedecode_vocabulary.encode(text, add_special_tokens)

    def decode(self, tokens: Iterable[int]) -> str:
        return self.safedecode_vocabulary.join(tokens).decode(errors="replace")

    def apply_chat_template(self, messages: Sequence[Message], *, tokenize: bool = True, **options: Any) -> Any:
        """As transformers' does. Many a GGUF's template leaves the first token to the tokenizer."""
        vocabulary = self.safedecode_vocabulary
        own = vocabulary.templates.get("tool_use") if options.get("tools") else None
        source = options.pop("chat_template", None) or own or self.chat_template or ""
        text = render_prompt(source, messages, **{**vocabulary.template_variables, **options})
        text = self._prefix + text.removeprefix(self._prefix)
        return vocabulary.encode(text) if tokenize else text
