"""CSV files that a spreadsheet opens as they were meant."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .paths import atomic_write

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# What a spreadsheet would run as a formula, or turn into a number or a date.
_MISREAD = re.compile(
    rf"\s*[-+=@].*|\s*\$?\.?\d[-+\d\s.,/:e]*%?|{_MONTH}[- /]?\d+|\d+[- /]?{_MONTH}",
    re.IGNORECASE | re.DOTALL,
)
_SHOWN_AS_TYPED = re.compile(r"0|[1-9][0-9]{0,9}")


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """In UTF-8, with the mark without which Excel takes it for a local encoding."""
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
        csv.writer(text).writerows(map(_cell, row) for row in rows)
        text.detach()


def _cell(value: Any) -> Any:
    if (
        isinstance(value, str)
        and _MISREAD.fullmatch(value)
        and not _SHOWN_AS_TYPED.fullmatch(value)
    ):
        return f"'{value}"
    return value
