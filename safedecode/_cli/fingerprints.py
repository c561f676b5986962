"""The `run` field of a batch result: a digest of the input and one of the settings, joined by a dash."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import replace

from safedecode._cli.input_rows import Line
from safedecode._cli.settings import Settings
from safedecode._policy import Policy, to_data

# A fingerprint holds a preset's values, not its name. These are version 0.1.0's, with which its results go on.
_EARLIER_PRESETS = {
    "chat": Policy(repetition_penalty=1.1, frequency_penalty=0.2, count_prompt="assistant", window=1024),
    "creative": Policy(
        repetition_penalty=1.05, frequency_penalty=0.3, presence_penalty=0.3, count_prompt="assistant", window=1024
    ),
    "technical": Policy(repetition_penalty=1.15, window=256),
    "summary": Policy(repetition_penalty=1.1, frequency_penalty=0.2),
    "code": Policy(repetition_penalty=1.05),
    "json": Policy(frequency_penalty=0.1, presence_penalty=0.1),
    "faithful": Policy(repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0, loop_exit="close"),
}


def fingerprints(lines: Iterable[Line], settings: Settings) -> dict[str, Settings]:
    """Each one that this command may go on from, with the settings for that. The first is for a new output.

    How the input was saved, the device, and how the model's folder is spelt play no part.
    """
    earlier = tuple(
        source._replace(preset=_EARLIER_PRESETS.get(source.preset, source.preset))
        if isinstance(source.preset, str)
        else source
        for source in settings.sources
    )
    source = input_digest(lines)
    found: dict[str, Settings] = {}
    for version in (settings, replace(settings, sources=earlier)):
        rest = [version.system, to_data(version.policy), version.decoding, version.guide]
        for model in _spellings(settings.model):
            found.setdefault(f"{source}-{_digest([json.dumps([model, *rest], sort_keys=True)])}", version)
    return found


def input_digest(lines: Iterable[Line]) -> str:
    return _digest(line.text for line in lines)


def _spellings(model: str) -> list[str]:
    if not os.path.exists(model):
        return [model]
    paths = [os.path.normpath(model), os.path.abspath(model), os.path.realpath(model)]
    if os.path.splitdrive(paths[1])[0] == os.path.splitdrive(os.getcwd())[0]:
        paths += [os.path.relpath(model), os.path.join(os.curdir, os.path.relpath(model))]
    return [*paths, *(path + end for path in paths for end in (os.sep, "/")), model]


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for text in texts:
        digest.update(text.encode(errors="surrogatepass") + b"\n")
    return digest.hexdigest()
