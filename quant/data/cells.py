"""Classifies the text of a table's cells."""

import re
import unicodedata

LABEL_NAMES = ("label", "labels", "target", "class", "y")
NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|inf)", re.IGNORECASE)
# The markers of R, pandas, databases and spreadsheets.
MISSING_VALUE = re.compile(
    r"[-+]?nan|<?n[/.]?a[>.]?|null|none|missing|[?.]|--?|\\N"
    r"|#?(n/a|div/0!|value!|ref!|name\?|num!|null!)",
    re.IGNORECASE,
)
# A number with a currency symbol, a percent sign, a comparison or an accountant's minus.
DECORATED_NUMBER = re.compile(r"[-+<>~($€£]*\d[\d.,\s]*[-)%€]?")


def is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def is_value(cell: str) -> bool:
    """Return whether ``cell`` belongs in a numeric column, even if it is missing or malformed."""
    return any(pattern.fullmatch(cell) for pattern in (NUMBER, MISSING_VALUE, DECORATED_NUMBER))


def normalize_name(name: object) -> str:
    """Return a column name without differences in case, spacing and Unicode composition."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split()).casefold()
