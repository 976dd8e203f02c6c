"""Writes the table that `boundaries.rs` checks, from Python's zoneinfo instead of jiff.

    python3 tests/calendar/boundaries.py > tests/calendar/boundaries.tsv

Each row is a quota's text, and the Unix times in seconds at which consecutive windows begin.
Rows with a zone lie in the past or follow long-standing rules, since a government can change those.
"""

from calendar import monthrange
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

WINDOWS = 15
UNITS = {"day": (1, 0), "week": (7, 0), "month": (0, 1), "year": (0, 12)}

# What the row covers, count, unit, `from`, `in`, and a date that its first window holds.
CASES = [
    ("the 1st, and a leap February", 1, "month", None, None, "2027-11-15"),
    ("2100 is no leap year", 1, "month", None, None, "2099-11-15"),
    ("the 31st", 1, "month", "2027-01-31", None, "2027-02-01"),
    ("the 30th, in a zone", 1, "month", "2023-01-30T09:30", "America/New_York", "2023-02-01"),
    ("before the date of `from`", 1, "month", "2027-01-31", "America/New_York", "2019-12-01"),
    ("a year from a leap day", 1, "year", "2024-02-29", None, "2018-06-01"),
    ("calendar years", 1, "year", None, "Asia/Tokyo", "2010-06-01"),
    ("quarters", 3, "month", None, None, "2026-02-01"),
    ("quarters from a 31st", 3, "month", "2027-08-31", "Europe/London", "2020-01-01"),
    ("18 months", 18, "month", "1999-12-31T23:59:59", None, "1990-01-01"),
    ("Mondays", 1, "week", "2027-01-04", None, "2026-12-01"),
    ("weeks start on Thursday unless told", 1, "week", None, "Europe/Berlin", "2024-03-01"),
    ("fortnights", 2, "week", "2024-01-01T06:00", "America/Los_Angeles", "2023-10-01"),
    ("ten days", 10, "day", "1901-03-07", None, "2028-01-20"),
    ("a leap day", 1, "day", None, "Asia/Kolkata", "2024-02-25"),
    ("a day of 23 hours", 1, "day", None, "Europe/Berlin", "2024-03-25"),
    ("a day of 25 hours", 1, "day", None, "Europe/Berlin", "2024-10-20"),
    ("a time that does not exist", 1, "day", "2024-01-01T02:30", "Europe/Berlin", "2024-03-25"),
    ("a time that comes twice", 1, "day", "2024-01-01T02:30", "Europe/Berlin", "2024-10-20"),
    ("a midnight that does not exist", 1, "day", None, "America/Sao_Paulo", "2018-10-28"),
    ("a midnight that comes twice", 1, "day", None, "America/Havana", "2023-10-30"),
    ("a skipped day", 1, "day", None, "Pacific/Apia", "2011-12-25"),
    ("a month from a skipped day", 1, "month", "2011-10-30T12:00", "Pacific/Apia", "2011-11-01"),
    ("an offset of 5:45", 1, "month", None, "Asia/Kathmandu", "2023-06-01"),
    ("an offset of 12:45, with summer time", 1, "day", None, "Pacific/Chatham", "2024-04-01"),
    ("a summer time of 30 minutes", 1, "day", None, "Australia/Lord_Howe", "2024-10-01"),
    ("the first days of 1970, west", 1, "day", "2027-01-01T23:00", "Etc/GMT+12", "1970-01-03"),
    ("the first days of 1970, east", 1, "day", None, "Etc/GMT-14", "1970-01-02"),
    ("past the zone's table of changes", 1, "day", None, "America/New_York", "2100-03-08"),
]


def start(anchor, days, months, window):
    year, month = divmod(anchor.year * 12 + anchor.month - 1 + months * window, 12)
    day = min(anchor.day, monthrange(year, month + 1)[1])
    return anchor.replace(year=year, month=month + 1, day=day) + timedelta(days * window)


for covers, count, unit, written_anchor, zone, first_date in CASES:
    anchor = datetime.fromisoformat(written_anchor or "1970-01-01")
    days, months = (count * length for length in UNITS[unit])
    first, first_date = 0, datetime.fromisoformat(first_date)
    while start(anchor, days, months, first) <= first_date:
        first += 1
    while start(anchor, days, months, first) > first_date:
        first -= 1
    starts = [
        int(start(anchor, days, months, window).replace(tzinfo=ZoneInfo(zone or "UTC")).timestamp())
        for window in range(first, first + WINDOWS)
    ]
    text = f"10/{count if count > 1 else ''}{unit} fixed"
    text += f" from {written_anchor}" if written_anchor else ""
    text += f" in {zone}" if zone else ""
    print(covers, text, " ".join(map(str, starts)), sep="\t")
