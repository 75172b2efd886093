"""The one-line summary of what was read from a data source."""

from collections.abc import Sequence
from dataclasses import dataclass

MAX_LISTED_ITEMS = 6


@dataclass(frozen=True)
class ReadSummary:
    """Phrases that describe the inputs, the labels and each skipped part of a source."""

    inputs: str
    labels: str
    skipped: tuple[str, ...] = ()

    def format_line(self, origin: str, row_count: int) -> str:
        skipped = f"; skipped {', '.join(self.skipped)}" if self.skipped else ""
        rows = format_count(row_count, "row")
        return f"Read {origin}: {rows}, {self.inputs}, {self.labels}{skipped}."


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_items(noun: str, items: Sequence[str]) -> str:
    """Return ``noun item`` or ``N nouns (item, item)``, with a long list abbreviated."""
    if len(items) == 1:
        return f"{noun} {items[0]}"
    listed = items if len(items) <= MAX_LISTED_ITEMS else [*items[:2], "...", items[-1]]
    return f"{format_count(len(items), noun)} ({', '.join(listed)})"
