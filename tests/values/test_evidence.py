"""Each value is found in its source however that spells it, and no value is found that is not there."""

import unicodedata

import pytest

from safedecode._values import Conventions, find_evidence


def shown(value, source, **conventions):
    """The text that grounds a value, or None."""
    places, ungrounded = find_evidence(value, source, Conventions.of(**conventions))
    assert ungrounded == ([] if places else [""])
    return source[slice(*places[""])] if places else None


def test_each_value_has_a_place_or_is_ungrounded_and_some_are_not_judged():
    data = {"a/b": "Oslo", "rows": [{"n": 3}, {"n": 4}], "ok": True, "note": None, "blank": "", "none": []}
    evidence = find_evidence(data, "3 nights in Oslo", Conventions())
    assert evidence == ({"/a~1b": (12, 16), "/rows/0/n": (0, 1)}, ["/rows/1/n"])


@pytest.mark.parametrize(
    ("value", "source", "expected"),
    [
        ("Bolt Sdn Bhd", "From BOLT SDN.\nBHD. today", "BOLT SDN.\nBHD"),
        ("credit_card", "Paid by credit card.", "credit card"),
        ("Hatchback", "Any hatchbacks?", "hatchbacks"),
        ("Mark", "At the market", None),
        ("art", "A party", None),
        ("English", "It serves Japanese food.", None),
        ("noe@email.com", "no e-mail known", None),
        ("STRASSE", "Große Straße 5", "Straße"),
        ("Café", unicodedata.normalize("NFD", "Ein ﬁnes Café hier"), unicodedata.normalize("NFD", "Café")),
        ("istanbul", "İSTANBUL'da", "İSTANBUL"),
        ("東京", "明日は東京タワーへ", "東京"),
        ("ガス", "ｶﾞｽ代", "ｶﾞｽ"),
        ("서울", "내일 서울에서", "서울"),
        ("서우", "내일 서울에서", None),
        ("กรุงเทพ", "ฉันไปกรุงเทพพรุ่งนี้", "กรุงเทพ"),
        ("दिल", "मैं दिल्लीवाला हूँ", None),
        ("USD", "It costs $5.", "$"),
        ("EUR", "It costs 5 euros.", "euros"),
        ("USD", "It costs 900 JPY.", None),
        ("5551234567", "Call 555-123-4567.", "555-123-4567"),
        ("v1.5", "Use v15.", None),
        ("v1", "Use v1.5.", None),
        ("1200.50", "Total: 1,200.5", "1,200.5"),
        ("?", "Why?", "?"),
    ],
)
def test_strings(value, source, expected):
    assert shown(value, source) == expected


@pytest.mark.parametrize(
    ("value", "source", "expected"),
    [
        (12, "In 2012.", None),
        (12, "It is 12.5 or 3.12.", None),
        (12, "On 12/25, 12 came.", "12"),
        (200, "It is 1,200.50.", None),
        (1200.5, "Summe: 1.200,50 €", "1.200,50"),
        (1200.5, "Total : 1\u202f200,50", "1\u202f200,50"),
        (6, "RM6.00", "6.00"),
        (30.5, "id,5,12,30.5", "30.5"),
        (-30, "DISCOUNT -$30.00", "-$30.00"),
        (-30, "From 20-30", None),
        (125, "المبلغ ١٢٥ ريال", "١٢٥"),
        (102, "10² m", None),
        (1_200_000, "about 1.2 million", "1.2 million"),
        (30_000, "価格は3万円です", "3万"),
        (0.15, "a tip of 15%", "15%"),
        (3, "a three-star hotel", "three"),
        (0, "Rate it a zero", "zero"),
        (2, "I want to go to Oslo", None),
        (2, "There are twenty-two, or two hundred.", None),
        (22, "There are twenty two.", "twenty two"),
        (2, "Ich brauche zwei Zimmer", "zwei"),
        (2, "Мне нужны две комнаты", "две"),
        (2, "我要两个房间", "两"),
        (2, "二十個ください", None),
        (1e300, "A great many", None),
    ],
)
def test_numbers(value, source, expected):
    assert shown(value, source) == expected


def test_the_locale_settles_what_the_source_leaves_open():
    assert shown(1.2, "1,200") == shown(1200, "1,200", locale="en") == "1,200"
    assert shown(1.2, "1,200", locale="en") is None
    assert shown("2024-04-05", "04/05/2024") == shown("2024-05-04", "04/05/2024", locale="en_GB") == "04/05/2024"
    assert shown("2024-04-05", "04/05/2024", locale="en_GB") is None


@pytest.mark.parametrize(
    ("value", "source", "expected"),
    [
        ("2018-03-27", "No 5 27/03/2018 10:00", "27/03/2018"),
        ("2023-03-27", "27/03/2018", None),
        ("2018-05-28", "28-05-18 11:41", "28-05-18"),
        ("2018-03-27", "27 MAR 18", "27 MAR 18"),
        ("2023-03-27", "27 MAR 18, paid in 2023", None),
        ("2034-02-28", "on Feb. the 28th, 2034", "Feb. the 28th, 2034"),
        ("2025-03-03", "Fällig: 3. März 2025", "3. März 2025"),
        ("2025-03-03", "el 3 de marzo de 2025", "3 de marzo de 2025"),
        ("2025-03-04", "期限は2025年3月4日です", "2025年3月4日"),
        ("2025-01-04", "期限は2025年11月4日です", None),
        ("2025-03-04", "2025년 3월 4일까지", "2025년 3월 4일"),
        ("2025-03-04", "วันที่ 4 มีนาคม 2568", "4 มีนาคม 2568"),
        ("2025-03-01", "Due in March 2025", None),
        ("2025-03-04", "Due on March 4", None),
        ("2025-03-04", "The plan for 2025 is due on March 4.", "March 4"),
        ("2025-03-06", "From 3-6 March 2025", "6 March 2025"),
        ("2025-03-03", "From 3-6 March 2025", "3"),
        ("2019-03-02", "tomorrow", None),
        ("2019-13-45", "Part 2019-13-45", "2019-13-45"),
    ],
)
def test_dates(value, source, expected):
    assert shown(value, source) == expected


@pytest.mark.parametrize(
    ("value", "source", "expected"),
    [
        ("2019-03-13", "a bus on March 13th for 3", "March 13th"),
        ("2023-03-13", "a bus on March 13th for 3", None),
        ("2019-03-03", "on the third of March", "third of March"),
        ("2019-03-13", "on the 13th of this month", "13th"),
        ("2019-03-13", "on the 13th of next month", None),
        ("2019-03-13", "on the 13th of April", None),
        ("2019-03-01", "a bus for 1 person", None),
        ("2019-03-02", "I leave tomorrow", "tomorrow"),
        ("2019-03-02", "I leave the day after tomorrow", None),
        ("2019-03-03", "Ich fahre übermorgen", "übermorgen"),
        ("2019-03-02", "明日行きます", "明日"),
        ("2019-03-06", "on Wednesday next week", "Wednesday"),
        ("2019-03-07", "on Wednesday next week", None),
        ("2019-02-25", "It came last Monday", "last Monday"),
        ("2019-03-04", "It is due in three days", "in three days"),
        ("2019-03-15", "It is due in 2 weeks", "in 2 weeks"),
    ],
)
def test_dates_that_count_from_today(value, source, expected):
    assert shown(value, source, today="2019-03-01") == expected


@pytest.mark.parametrize(
    ("value", "source", "expected"),
    [
        ("17:30:00", "at 5:30 pm sharp", "5:30 pm"),
        ("05:30:00", "at 5:30 pm sharp", None),
        ("17:30:00", "at 5:30", "5:30"),
        ("17:00:00", "at 5:30 pm", None),
        ("17:00:00", "a table for 5", None),
        ("18:00:00", "It is at six in the evening", "six in the evening"),
        ("11:00", "10:00-11:00", "11:00"),
        ("15:00:00", "会议在下午三点开始", "下午三点"),
        ("12:00:00", "It is at noon", "noon"),
        ("2024-12-25T17:30:00", "On 12/25/2024 at 5:30 pm, we met", "12/25/2024 at 5:30 pm"),
        ("2024-12-25T17:30:00Z", "at=2024-12-25T17:30:00Z", "2024-12-25T17:30:00"),
        ("2024-12-25T00:00:00", "On 12/25/2024", None),
    ],
)
def test_times(value, source, expected):
    assert shown(value, source) == expected


@pytest.mark.parametrize(
    ("name", "text", "found"),
    [
        ("San Francisco", "A flat in SF, please", "SF"),
        ("Los Angeles", "I fly to L.A. today", "L.A"),
        ("New York", "Events in NYC", "NYC"),
        ("Indian Ocean", "It is on io", None),
        ("Indian Nation", "PAID IN CASH", None),
        ("New York", "Shares on the NYSE", None),
        ("small fries", "A flat in SF", None),
    ],
)
def test_a_name_is_found_by_its_initials(name, text, found):
    place = find_evidence(name, text, Conventions()).places.get("")
    assert (place and text[slice(*place)]) == found
