"""What the penalties take from a prompt: its languages, and what a reply may copy from it."""

from safedecode._chat import Prompt
from safedecode._penalties.languages import LanguageTracker, likeliest_language
from safedecode._penalties.source import PromptIndex
from safedecode._reading import classify
from safedecode._reading.atoms import WORD
from safedecode._vocabulary import Vocabulary

_LANGUAGE_SAMPLE = 300  # characters from the end of each of the last turns


def languages_of(prompt: Prompt, languages: tuple[str, ...]) -> LanguageTracker:
    tracker = LanguageTracker(languages)
    for _, text in prompt.turns[-8:]:
        tracker.loosen()
        for word in WORD.findall(text[-_LANGUAGE_SAMPLE:].lower()):
            tracker.hear(word)
    return tracker


def index_of(prompt: Prompt, vocabulary: Vocabulary) -> PromptIndex:
    """The model's own code and JSON may be copied; of its own prose only the names, or a catchphrase could be."""
    copyable, own_prose = [prompt.given], []
    for text in (text for own, text in prompt.turns[:-1] if own):
        own_prose.append(text)
        if any(sign in text for sign in "`{[=~"):
            copyable += [text[span.start : span.end] for span in classify(text) if span.mode != "prose"]
    words = WORD.findall(prompt.request[-10 * _LANGUAGE_SAMPLE :].lower())
    is_german = likeliest_language(words) == "de"
    return PromptIndex(vocabulary, "\n".join(copyable), "\n".join(own_prose), capitalises_nouns=is_german)
