"""Detects columns that identify a person, by name or by value. They never leave their sites."""

import re
from typing import NamedTuple

import numpy as np

from sealfed.base.arrays import Floats
from sealfed.data.cells import Column, Indices

DETAILS, DATE, IDENTIFIER = REASONS = "a person's details", "a date", "an identifier"

_SAMPLED_ROWS, _FEW = 200, 10

# These are matched against a column's name, in lower case and with spaces between its words.
_PERSON = (
    "(patient|person|subject|participant|customer|client|member|user|employee|student|applicant"
    "|owner|holder|mother|father|spouse|kin|doctor|physician|surgeon|nurse|clinician)s?"
)
_NUMBER = "(id|ids|no|nr|num|number|#)"
_KINDS_OF_DETAIL = (
    f"({_PERSON}( s)?|contact|first|last|middle|given|family|maiden|full|nick|sur|fore) ?names?",
    "fname|lname",
    f"name( of( the)?)? ({_PERSON}|first|last|given|family)|initials",
    f"(e ?mail|(tele|cell)? ?phone|tel|mobile|fax)( ?(address|home|work|{_NUMBER}))?",
    "(address|addr)( line| home)?|street|post(al)? ?code|zip ?(code)?",
    "dob|d o b|birth ?(date|day|dt)|date (of )?birth",
    f"ssn|iban|passport|(passport|social security|nhs|insurance|licen[cs]e|contact) ?{_NUMBER}",
)
_NAME_OF_DETAILS = re.compile(rf"(^| )({'|'.join(_KINDS_OF_DETAIL)})( ?\d)?$|^names?$")
_NAME_OF_RECORD = re.compile(
    f"(^| )(mrn|({_PERSON}|record|sample|case|account|card|chart)( code)? ?{_NUMBER})$"
    "|(^| )(pat|pt|u?subj) ?id$"
)
_NAME_OF_ID = re.compile("(^| )(id|uuid|guid)s?$|^id |^row ?names?$")
_NAME_OF_SERIAL = re.compile(f"(^| )({_NUMBER}|index|row|key|record|unnamed 0)$|^{_PERSON}$")
_NAME_OF_DATE = re.compile("(^| )(date|datetime|timestamp|dt)s?( |$)")

_EMAIL = r"[^@\s]+@[^@\s]+\.\w\w"
_PHONE = r"^(\+|00?)\d[\d ()./-]{6,}\d$|\b\d{3}\)?[ .-]?\d{2,4}[ .-]\d{4}\b"
_CONTACT = re.compile(f"{_EMAIL}|{_PHONE}")
_ADDRESS_OR_NAME = (
    r"\d+\w?,? .*\b(street|st|road|rd|avenue|ave|lane|ln|drive|dr|boulevard|blvd|way|rue)\b"
    r"|(strasse|straße|str\.|weg|gasse|straat|laan) ?\d|(^|, )(mr|mrs|ms|miss|dr|prof)\.? \w"
)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d)?\d\d"
    rf"|\d\d?[-. ]*{_MONTH}[-., ]*(\d\d)?\d\d|{_MONTH}\.? \d\d?,? \d{{4}})([ t]\d\d?:.*)?$"
)
_FIRST_DAY, _LAST_DAY = 20_000, 55_000  # The years 1954 and 2050, as spreadsheets count days.
_DAYS_OF_A_STUDY = 4000


class Exclusion(NamedTuple):
    """A site's reason to keep a column local. Unless it is `certain`, most sites must agree."""

    reason: str
    certain: bool


class PersonalDataScreen:
    """Checks one column, separately for each site that holds some of its rows."""

    def __init__(self, column: Column) -> None:
        self._column = column
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name)
        self._name = name = " ".join(re.findall(r"[^\W_]+|#", spaced.lower()))
        patterns = _NAME_OF_DETAILS, _NAME_OF_RECORD, _NAME_OF_ID, _NAME_OF_SERIAL, _NAME_OF_DATE
        self._is_harmless = not (
            any(pattern.search(name) for pattern in patterns)
            or column.words.any()
            or (column.numbers > _FIRST_DAY).any()
        )

    def exclusion(self, rows: Indices, min_rows: int = 1) -> Exclusion | None:
        """The reason, if any, to exclude the column. It takes at least `min_rows` filled rows."""
        if self._is_harmless:
            return None
        column = self._column
        rows = rows[~np.isnan(column.numbers[rows]) | column.words[rows]]
        rows = rows[:: 1 + len(rows) // _SAMPLED_ROWS]
        text_rows, numbers = rows[column.words[rows]], column.numbers[rows]
        numbers = numbers[np.isfinite(numbers)]
        # Nobody is identified by a yes or a no, as in a column that says whether one has a phone.
        if len(rows) < min_rows or (not len(text_rows) and np.isin(numbers, [0, 1]).all()):
            return None
        if _NAME_OF_DETAILS.search(self._name) and (len(text_rows) or _are_whole(numbers)):
            return Exclusion(DETAILS, True)
        if _NAME_OF_RECORD.search(self._name) and _are_whole(numbers):
            return Exclusion(IDENTIFIER, True)
        return self._check_text(rows, text_rows, min_rows) or self._check_numbers(numbers)

    def _check_text(self, rows: Indices, text_rows: Indices, min_rows: int) -> Exclusion | None:
        column = self._column
        if not len(text_rows):
            return None
        if 2 * np.count_nonzero(column.matches(_DATE)[text_rows]) > len(rows):
            return Exclusion(DATE, True)
        if np.count_nonzero(column.matches(_CONTACT.pattern)[text_rows]) >= max(
            min_rows, len(rows) / 4
        ):
            return Exclusion(DETAILS, True)
        # A few such values are categories, as "4 wheel drive" is.
        matching = text_rows[column.matches(_ADDRESS_OR_NAME)[text_rows]]
        if 4 * len(matching) > len(rows) and len(np.unique(column.codes[matching])) > _FEW / 2:
            return Exclusion(DETAILS, True)
        if _NAME_OF_ID.search(self._name) and len(np.unique(column.codes[text_rows])) > _FEW:
            return Exclusion(IDENTIFIER, True)
        return None

    def _check_numbers(self, numbers: Floats) -> Exclusion | None:
        if not len(numbers):
            return None
        if _NAME_OF_DATE.search(self._name) and np.median(numbers) > _FIRST_DAY / 4:
            return Exclusion(DATE, True)
        if not _are_whole(numbers):
            return None
        distinct, low, high = len(np.unique(numbers)), numbers.min(), numbers.max()
        # A few small numbers are codes, as of a kind of admission.
        if _NAME_OF_ID.search(self._name) and (distinct > _FEW or high > 100):
            return Exclusion(IDENTIFIER, True)
        if _NAME_OF_SERIAL.search(self._name) and distinct > max(2 * _FEW, 0.8 * len(numbers)):
            return Exclusion(IDENTIFIER, True)
        is_round = not (numbers % 10).any()  # As prices and salaries are.
        is_period = _FIRST_DAY < low <= high < min(_LAST_DAY, low + _DAYS_OF_A_STUDY)
        if (is_period and not is_round) or _are_yyyymmdd(numbers):
            return Exclusion(DATE, False)
        # Phone and record numbers are long, and all about as long.
        digits = len(f"{low:.0f}")
        if low >= 1e7 and not is_round and high < 10.0 ** (digits + 2 if digits >= 9 else digits):
            return Exclusion(IDENTIFIER, False)
        return None


def without_contacts(values: list[str]) -> list[str]:
    """Drop any value with an e-mail address or phone number, such as a stray one among remarks."""
    return [value for value in values if not _CONTACT.search(value)]


def _are_whole(numbers: Floats) -> bool:
    return bool((numbers == np.rint(numbers)).all())


def _are_yyyymmdd(numbers: Floats) -> bool:
    if not 1900_00_00 < numbers.min() <= numbers.max() < 2100_00_00:
        return False
    month, day = np.divmod(numbers % 10_000, 100)
    return bool(((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all())
