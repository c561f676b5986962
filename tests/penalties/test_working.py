"""Working is protected under any penalty, and stories and essays are not. The cases are model-written."""

import pytest

from safedecode._policy.checks import ROLES
from tests.penalties.support import penalised, started
from tests.support import encode, load_tokenizer, loss, read_rows, shared_path

OTHER_ROLES = [role for role in ROLES if role != "working"]
PENALTIES = [
    {"repetition_penalty": 1.1, "presence_penalty": 1.5},
    {"frequency_penalty": 2},
    {"dry_multiplier": 1},
    {},
]

PROBLEM = "A farm has 12 hens, and sells 5. How many are left?"
STEPS = (
    "First, carefully count the birds before the sale. Then, carefully count the birds after the sale.\n"
    "12 - 5 = 7, so the count after the sale is 7."
)
SUMS = "Morning total: 3 + 4 = 7 boxes.\nEvening total: 7 + 2 = 9 boxes.\nNight total: 9 + 1 = 10 boxes."
STORY = (
    "In 1921 the old miller had 3 daughters and a quiet mill beside the river. Each winter the river froze, and the "
    "daughters carried 40 sacks across the ice. At 6:30 the old miller would light his lamp and watch the river."
)
RAMBLE = (
    " Farming shaped villages, markets, festivals, songs, roads, laws, calendars, kitchens, schools, churches, bridges,"
    " harbours, fences, wells, barns, mills, ovens, looms, carts, boots, knives, ropes, candles, baskets, barrels,"
    " ladders, gardens, rivers, forests, hills and valleys."
)


def hit(tokenizer, reply, prompt="Go on.", **options):
    options = options or {"presence_penalty": 1.5}
    return [text for text, _ in penalised(tokenizer, reply, prompt, loop_guard=False, **options)]


def hit_without_role(tokenizer, reply, prompt="Go on."):
    return hit(tokenizer, reply, prompt, presence_penalty=1.5, protect=OTHER_ROLES)


@pytest.mark.parametrize("options", PENALTIES, ids=str)
def test_the_reply_to_a_problem_is_working_from_its_first_word(any_tokenizer, options):
    assert penalised(any_tokenizer, STEPS, PROBLEM, **options) == []
    assert penalised(any_tokenizer, STEPS, PROBLEM, protect=OTHER_ROLES, **options)
    assert penalised(any_tokenizer, STEPS, "Go on.", **options)


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("Anna hat zwölf Äpfel und isst fünf. Wie viele bleiben?", "Erst die ganze Menge, dann die neue Menge."),
        ("Calcula el precio de 4 libros.", "Primero buscamos el coste, y luego buscamos el coste total."),
        ("У Маши 7 книг, и 2 она отдала. Сколько осталось?", "Сначала найдём число, затем найдём новое число."),
        ("小明有五个苹果，吃了两个，还剩多少？", "首先计算总数，然后计算剩余的总数。"),
        ("りんごが5個あり、2個食べました。残りはいくつですか。", "まず合計を考えます。次に新しい合計を考えます。"),
        ("사과 5개 중 2개를 먹었습니다. 몇 개가 남았나요?", "먼저 전체 수를 봅니다. 다음 전체 수를 봅니다."),
        (
            "A wolf eats a goat, and a goat eats a cabbage. A boat holds the wolf or the cabbage. Who takes the boat?",
            "Carry the goat over and return alone. Carry the wolf over and return with the goat.",
        ),
        ("Her essay has 9 pages. How many are left after 4.5?", "We count the whole, and count the rest."),
    ],
    ids=["de", "es", "ru", "zh", "ja", "ko", "puzzle", "about an essay"],
)
def test_a_problem_is_known_in_any_language_and_without_digits(prompt, reply):
    multilingual = load_tokenizer("multilingual")
    assert hit(multilingual, reply, prompt) == []
    assert hit(multilingual, reply)


@pytest.mark.parametrize(
    "prompt",
    [
        "Go on.",
        "Can you write a story about 3 sisters and 40 sacks?",
        "Write an essay on how to solve the 2 great problems of the 20th century.",
        "What changed between 1914 and 1921?",
        "Можешь написать рассказ про 3 сестёр и 40 мешков?",
        "你能写一个关于三姐妹和四十袋米的故事吗？",
    ],
)
def test_a_story_with_numbers_is_penalised_in_full(any_tokenizer, prompt):
    assert "river" in hit(any_tokenizer, STORY, prompt)
    assert hit(any_tokenizer, STORY, prompt) == hit_without_role(any_tokenizer, STORY, prompt)


def test_a_calculation_is_working_whatever_was_asked(any_tokenizer):
    assert hit(any_tokenizer, SUMS) == []
    assert "total" in hit_without_role(any_tokenizer, SUMS)


def test_a_reasoning_block_is_working_and_its_answer_need_not_be(tokenizer):
    reply = "<think>A boat or a boat.</think>A garden or a garden."
    assert hit(tokenizer, reply) == ["garden"]
    assert hit_without_role(tokenizer, reply) == ["boat", "garden"]


def test_the_comments_of_a_program_are_its_steps(any_tokenizer):
    reply = "```python\ndef f(a, b):\n    # check the first value\n    a += 1\n    # check the second value\n"
    assert hit(any_tokenizer, reply) == []
    assert "value" in hit_without_role(any_tokenizer, reply)


def test_the_numbers_of_a_record_do_not_make_its_strings_working(tokenizer):
    assert hit(tokenizer, '{"a": [1, 2, 3, 4, 5, 6], "b": "a quiet garden near some other garden"}') == ["garden"]


def test_working_ends_when_the_reply_leaves_its_problem_but_the_terms_stay(tokenizer):
    prompt = "One boat holds 12, and one boat holds 5. How many fit?"
    assert hit(tokenizer, RAMBLE + " A boat, a garden, a boat, a garden and a boat.", prompt) == ["garden"]


def test_a_problem_still_stands_one_turn_later(tokenizer):
    def after(request):
        return [{"content": text} for text in (PROBLEM, "Eight.", request)]

    assert hit(tokenizer, STEPS, after("Are you sure?")) == []
    assert hit(tokenizer, STEPS, after("Now tell me a story."))


def test_a_program_is_a_problem_though_nothing_is_asked(tokenizer):
    assert hit(tokenizer, STEPS, "```python\ndef left(hens):\n    pass\n```") == []


def test_a_question_in_a_role_play_is_dialogue(tokenizer):
    def lost(system, request):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": request}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return loss(tokenizer, "A garden or a", " garden", prompt, chat=False)

    offer = "I hold out two coins and three keys."
    assert lost("This is a role-play.", f"{offer} Which do you take?") == 1
    assert lost("This is a role-play.", f"{offer} How many things is that?") == 0
    assert lost("Be brief.", f"{offer} Which do you take?") == 0


def test_the_loop_guard_still_acts_in_working(tokenizer):
    sequence = started(tokenizer, PROBLEM, presence_penalty=1.5)
    pushes = 0
    for token in encode(tokenizer, "So the farm has 12 - 5 = 7 hens. Let me check that again. " * 30):
        assert sequence.adjustment().penalty is None
        sequence.accept(token)
        pushes += sequence.is_pushed
    assert pushes


def test_real_replies_that_were_graded_right_are_all_but_untouched(tokenizer):
    rows = read_rows(shared_path("data/working.jsonl"))[::4]
    protected = sum(len(hit(tokenizer, row["reply"][:3000], row["prompt"])) for row in rows)
    exposed = sum(len(hit_without_role(tokenizer, row["reply"][:3000], row["prompt"])) for row in rows)
    assert protected < exposed / 20
