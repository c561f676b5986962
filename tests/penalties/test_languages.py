import pytest

from safedecode._languages import LANGUAGES, load_language
from safedecode._penalties import roles, traits
from safedecode._reading.words import WORD, is_unspaced
from tests.penalties.support import penalised
from tests.support import load_tokenizer, loss, read_rows, shared_path

# Model-written: a sentence, one of its function words and one of its content words. The last is missing where
# the tokenizer begins every word with a letter, or half of one, that begins a function word too and is so protected.
SENTENCES = {
    "en": ("The house and the tree and the house", " and", " house"),
    "de": ("Das Haus und die Stadt und die Straße, mit einem Haus und", " die", " Haus"),
    "fr": ("La maison est dans la ville et la ville est dans", " la", " ville"),
    "es": ("La casa está en la ciudad y los niños con los padres y", " los", " casa"),
    "pt": ("A casa não é uma loja e não é uma escola, mas", " uma", " casa"),
    "it": ("La casa che vedo non è della città che", " non", " casa"),
    "nl": ("Het water en het land zijn niet van", " het", " water"),
    "ru": ("Этот город и река, и это город", " и", " город"),
    "zh": ("猫的尾巴和狗的尾巴", "的", "尾巴"),
    "ja": ("これは学校の本と先生の本", "の", "本"),
    "pl": ("To nie jest dom, bo nie ma się tu gdzie schować i", " nie", " dom"),
    "cs": ("To je hrad, který není velký, protože jsme", " není", " hrad"),
    "uk": ("Це проект, який є великим, але це ще не", " але", " проект"),
    "tr": ("Bu film ve bahçe için çok güzel bir", " için", " film"),
    "ar": ("هذا البيت في المدينة التي كانت", " في", " المدينة"),
    "fa": ("این خانه را از شهر که بود", " از", " شهر"),
    "he": ("זה בית של הילד אבל לא", " של", ""),
    "hi": ("यह शहर में है और वह", " में", " शहर"),
    "bn": ("এই শহর এবং নদী থেকে", " এবং", ""),
    "ko": ("이 도시 그리고 그 학교 그리고", " 그리고", " 학교"),
    "vi": ("Nhà của tôi và vườn của bạn là", " của", " vườn"),
    "id": ("Ini rumah yang besar dan itu adalah", " yang", " rumah"),
    "th": ("บ้านของฉันและโรงเรียนของ", "และ", "บ้าน"),
    "sv": ("Det är ett hus och det är inte", " och", " hus"),
    "da": ("Det er et hus og det er ikke", " ikke", " hus"),
    "no": ("Det er et hus og jeg vil ikke", " og", " hus"),
    "fi": ("Se on auto ja hän ei ole", " ei", " auto"),
    "hu": ("Ez egy film és az nem egy", " nem", " film"),
    "ro": ("Acesta este un film și nu este în", " este", " film"),
    "el": ("Αυτό είναι το ζώο και δεν είναι", " και", " ζώο"),
}


@pytest.mark.parametrize("code", LANGUAGES)
def test_function_words_of_each_language_need_no_option(code):
    multilingual, (reply, function_word, content_word) = load_tokenizer("multilingual"), SENTENCES[code]
    assert loss(multilingual, reply, function_word) == 0
    assert loss(multilingual, reply, function_word, stopwords=["xyz"]) > 0
    assert not content_word or loss(multilingual, reply, content_word) > 0


@pytest.mark.parametrize("code", LANGUAGES)
def test_each_listed_word_is_one_that_the_reader_can_give(code):
    words = load_language(code).words | load_language(code).numbers
    assert [word for word in words if not is_unspaced(word) and WORD.findall(word.lower()) != [word]] == []


@pytest.mark.parametrize("word", [" die", " war", " come", " son", " door", " hat", " pour", " dog"])
def test_a_function_word_elsewhere_is_content_in_english(any_tokenizer, word):
    assert loss(any_tokenizer, f"They said{word},{word} is de facto the{word} of", word) == 3


def test_other_languages_shelter_no_english(tokenizer):
    rows = [row for row in read_rows(shared_path("data/answers.jsonl")) if row["answer"].isascii()][::4]
    alone, among_all = (
        sum(
            len(penalised(tokenizer, row["answer"], row["prompt"], frequency_penalty=1.0, languages=codes))
            for row in rows
        )
        for codes in (["en"], LANGUAGES)
    )
    assert among_all == alone > 0


def test_the_language_may_change_within_a_reply(tokenizer):
    english = "They die in the end, and it is sad that they die. "
    assert loss(tokenizer, english + "Auf Deutsch: Und sie sind nicht", " die") == 0
    assert loss(tokenizer, english + "Und sie sind nicht da. That is all of it, so they", " die") == 2


def test_languages_and_stopwords_replace_the_defaults(tokenizer):
    assert loss(tokenizer, "To die or the", " die", languages=["de"]) == 0
    assert loss(tokenizer, "To die or the", " the", languages=["de"]) == 1
    assert loss(tokenizer, "In the garden", " garden", stopwords=["Garden"]) == 0
    assert loss(tokenizer, "In the garden", " the", stopwords=["Garden"]) == 1


@pytest.mark.parametrize("count", [32, 40, 100])
def test_the_word_lists_of_any_number_of_languages_fit(tokenizer, monkeypatch, request, count):
    monkeypatch.setattr(traits, "NUMBER_WORD_SHIFT", count)
    monkeypatch.setattr(traits, "LISTED_STOPWORD", 1 << 2 * count)
    roles._protection.cache_clear()
    request.addfinalizer(roles._protection.cache_clear)
    # Stopwords of its own give each case a lexicon of its own. "dos" is a number only once the text is Spanish.
    options = {"presence_penalty": 1, "stopwords": [f"unused{count}"]}
    assert penalised(tokenizer, "It is the dos and my dos", **options) == [("dos", 1)]
    assert penalised(tokenizer, "It is the dos. Pero ella tiene los dos", **options) == []
