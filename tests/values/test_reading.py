"""A value is read exactly, or not at all."""

import datetime
import subprocess
import sys
from decimal import Decimal

import pytest
from babel.dates import format_date, format_time
from babel.numbers import format_decimal

from safedecode import PolicyError
from safedecode._values import Conventions, read_date, read_date_time, read_number, read_string_body, read_time
from safedecode._values.cldr import KNOWN_LANGUAGES

NONE = Conventions()
FRIDAY = datetime.date(2019, 3, 1)


def iso(value):
    return value and value.isoformat()


@pytest.mark.parametrize(
    ("text", "locale", "expected"),
    [
        ("12/25/2024", None, "2024-12-25"),
        ("27/03/2018", None, "2018-03-27"),
        ("12/25/2024", "en_GB", "2024-12-25"),
        ("04/05/2024", None, None),
        ("04/05/2024", "en_GB", "2024-05-04"),
        ("04/05/2024", "en_US", "2024-04-05"),
        ("04/05/2024", "ja", None),
        ("05/05/2024", None, "2024-05-05"),
        ("28/05/18", None, None),
        ("28/05/18", "en_GB", "2018-05-28"),
        ("24/03/05", "ja", "2024-03-05"),
        ("12/25/85", None, "1985-12-25"),
        ("2024/3/5", "en_GB", "2024-03-05"),
        ("20240305", None, "2024-03-05"),
        ("March 3rd, 2025", None, "2025-03-03"),
        ("the 3rd of Sept. 2025", None, "2025-09-03"),
        ("27-MAR-18", None, "2018-03-27"),
        ("Monday, March 3, 2025", None, "2025-03-03"),
        ("Tuesday, March 3, 2025", None, None),
        ("3. März 2025", None, "2025-03-03"),
        ("1er février 2025", None, "2025-02-01"),
        ("3 марта 2025 года", None, "2025-03-03"),
        ("２０２５年０３月４日", None, "2025-03-04"),
        ("٢٥/١٢/٢٠٢٤", None, "2024-12-25"),
        ("ngày 4 tháng 3 năm 2025", None, "2025-03-04"),
        ("4 มีนาคม 2568", None, "2025-03-04"),
        ("25/12/2567", None, None),
        ("1403/01/15", "fa", None),
        ("3 listopada 2025", None, None),
        ("3 listopada 2025", "pl", "2025-11-03"),
        ("3 Machi 2025", "sw", "2025-03-03"),
        ("30/02/2024", None, None),
        ("March 2025", None, None),
        ("2024-05", None, None),
        ("March 4", None, None),
        ("tomorrow", None, None),
        ("before 25/12/2024", None, None),
        ("3-6 March 2025", None, None),
        ("25/12/2024 10:30", None, None),
        ("", None, None),
    ],
)
def test_dates(text, locale, expected):
    assert iso(read_date(text, Conventions.of(locale))) == expected


@pytest.mark.parametrize(
    ("text", "today", "expected"),
    [
        ("March 4", FRIDAY, "2019-03-04"),
        ("20 February", FRIDAY, "2019-02-20"),
        ("December 25", FRIDAY, "2019-12-25"),
        ("January 3", "2019-12-28", "2020-01-03"),
        ("December 28", "2020-01-02", "2019-12-28"),
        ("3/14", FRIDAY, "2019-03-14"),
        ("Tomorrow", FRIDAY, "2019-03-02"),
        ("the day after tomorrow", FRIDAY, "2019-03-03"),
        ("übermorgen", FRIDAY, "2019-03-03"),
        ("明日", FRIDAY, "2019-03-02"),
        ("next Monday", FRIDAY, "2019-03-04"),
        ("next Saturday", FRIDAY, None),
        ("Tuesday", FRIDAY, "2019-03-05"),
        ("Friday", FRIDAY, None),
        ("13th of this month", FRIDAY, "2019-03-13"),
        ("the 2nd of next month", "2019-12-28", "2020-01-02"),
        ("next month", FRIDAY, None),
        ("March", FRIDAY, None),
        ("4", FRIDAY, None),
        ("unknown", FRIDAY, None),
        ("-", FRIDAY, None),
    ],
)
def test_dates_that_count_from_today(text, today, expected):
    assert iso(read_date(text, Conventions.of(today=today))) == expected


@pytest.mark.parametrize("locale", KNOWN_LANGUAGES)
def test_each_language_is_read_as_it_writes(locale):
    conventions = Conventions.of(locale)
    for month in range(1, 13):
        date = datetime.date(2024, month, 5)
        for length in ("medium", "long"):
            text = format_date(date, length, locale)
            assert read_date(text, conventions) == date, text
            assert read_date(text, NONE) in (date, None), text
    for time in (datetime.time(0, 5), datetime.time(12, 5), datetime.time(17, 30)):
        assert read_time(format_time(time, "short", locale=locale), conventions) == time
    for number in map(Decimal, ("1200", "1.234", "-1234567.5")):
        assert read_number(format_decimal(number, locale=locale), conventions) == number


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5:30 pm", "17:30:00"),
        ("5:30P.M.", "17:30:00"),
        ("12 am", "00:00:00"),
        ("12:15 PM", "12:15:00"),
        ("9:05", "09:05:00"),
        ("17:30", "17:30:00"),
        ("14h30", "14:30:00"),
        ("14.30 Uhr", "14:30:00"),
        ("2 o'clock in the afternoon", "14:00:00"),
        ("quarter to 6 in the evening", "17:45:00"),
        ("午後3時5分", "15:05:00"),
        ("下午3点半", "15:30:00"),
        ("오후 3시 30분", "15:30:00"),
        ("noon", "12:00:00"),
        ("17:30 UTC", "17:30:00+00:00"),
        ("17:30:10.5 -0330", "17:30:10.500000-03:30"),
        ("17:30 EST", None),
        ("17:30 am", None),
        ("25:00", None),
        ("10:00-11:00", None),
        ("5", None),
        ("about 5 pm", None),
        ("afternoon", None),
    ],
)
def test_times(text, expected):
    assert iso(read_time(text, NONE)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("12/25/2024 5:30 pm", "2024-12-25T17:30:00"),
        ("2024-12-25 17:30", "2024-12-25T17:30:00"),
        ("2024-12-25T17:30+0100", "2024-12-25T17:30:00+01:00"),
        ("March 3, 2025 at 9 am", "2025-03-03T09:00:00"),
        ("25.12.2024 um 14 Uhr", "2024-12-25T14:00:00"),
        ("2025年3月4日 午後3時", "2025-03-04T15:00:00"),
        ("2024-12-25", None),
        ("5:30 pm", None),
        ("04/05/2024 10:00", None),
    ],
)
def test_dates_with_times(text, expected):
    assert iso(read_date_time(text, NONE)) == expected


@pytest.mark.parametrize(
    ("text", "locale", "expected"),
    [
        ("-250.00", None, "-250.00"),
        ("$1,200.50", None, "1200.50"),
        ("-$5", None, "-5"),
        ("$-5", None, "-5"),
        ("1.200,50 €", None, "1200.50"),
        ("1 200,5", None, "1200.5"),
        ("1'200.50", None, "1200.50"),
        ("12,5", None, "12.5"),
        ("1,20,000", None, "120000"),
        ("1,200,000", None, "1200000"),
        ("1,200", None, None),
        ("1.200", None, None),
        ("1,200", "en", "1200"),
        ("1,200", "de", "1.200"),
        ("1.200", "de", "1200"),
        ("$1,200", None, "1200"),
        ("0,125", None, "0.125"),
        (".5", None, "0.5"),
        ("$.50", None, "0.50"),
        ("١٢٫٥", None, "12.5"),
        ("RM 6.00", None, "6.00"),
        ("900 JPY", None, "900"),
        ("12,50 zł", "pl", "12.50"),
        ("three", None, "3"),
        ("drei", "de", "3"),
        ("12 KGS", None, None),
        ("12 kg", None, None),
        ("12k", None, None),
        ("$1.2M", None, None),
        ("50¢", None, None),
        ("15%", None, None),
        ("10²", None, None),
        ("1½", None, None),
        ("007", None, None),
        ("3-4", None, None),
        ("1,2,3", None, None),
        ("<5", None, None),
        ("--5", None, None),
        ("N/A", None, None),
        ("", None, None),
    ],
)
def test_numbers(text, locale, expected):
    number = read_number(text, Conventions.of(locale))
    assert (None if number is None else str(number)) == expected


def test_where_an_integer_is_expected_a_comma_groups_unless_the_locale_says_otherwise():
    assert read_number("1,200", NONE, is_whole=True) == 1200
    assert read_number("1,200", Conventions.of("fr"), is_whole=True) == Decimal("1.2")
    assert read_number("1.200", NONE, is_whole=True) is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('Press "Save"\nnow', 'Press "Save"\nnow'),
        (r"it\'s \"so\"\n\u00e9\ud83d\ude00", 'it\'s "so"\né😀'),
        (r"C:\Users\Ann", r"C:\Users\Ann"),
        (r"C:\Users\new", None),
        (r"half \ud83d", None),
    ],
)
def test_strings(body, expected):
    assert read_string_body(body) == expected


@pytest.mark.parametrize("locale", ["xx_YY", "english", "", "../en", "en_GB.UTF-8", 5])
def test_a_bad_locale_is_refused(locale):
    with pytest.raises(PolicyError, match="locale must name a known locale"):
        Conventions.of(locale)


@pytest.mark.parametrize("today", ["1 March", "2019-02-30", 20190301, "9999-12-31"])
def test_a_bad_day_is_refused(today):
    with pytest.raises(PolicyError, match="today must be a date"):
        Conventions.of(today=today)


def test_options_have_one_form():
    assert Conventions.of("en-gb", datetime.datetime(2019, 3, 1, 9)) == Conventions("en_GB", FRIDAY)


def test_the_words_are_not_loaded_until_they_are_needed():
    script = (
        "import sys, safedecode._values as v; v.Conventions.of(); print({'babel', 'unicode_rbnf'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("text", "day"),
    [("Tuesday next week", 5), ("nächste Woche Mittwoch", 6), ("Sunday next week", None), ("next week", None)],
)
def test_a_day_of_another_week(text, day):
    date = read_date(text, Conventions.of(today="2019-03-01"))
    assert (date and date.day) == day
