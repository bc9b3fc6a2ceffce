"""Single JSON values, as exporters type them."""

import math
from collections.abc import Sequence
from typing import Any

Id = int | str


def as_number(value: Any) -> float | None:
    """A finite number, given as a number or as text; otherwise None."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and not isinstance(value, bool) else None


def as_flag(value: Any) -> bool | None:
    """0 or 1 in any spelling, a missing value being 0; otherwise None."""
    text = str(value).strip().lower()
    if text in ("0", "0.0", "false", "none", ""):
        return False
    return True if text in ("1", "1.0", "true") else None


def id_key(value: Any) -> str | None:
    """One key for 7, 7.0 and "7"; None for what can't be an id."""
    if type(value) is int:
        return str(value)
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else repr(value)
    return (value.strip() or None) if isinstance(value, str) else None


def all_plain_ints(ids: Sequence[Any]) -> bool:
    """pycocotools sorts ids with numpy, which alters mixed types and integers past 64 bits."""
    return all(type(one) is int and abs(one) < 2**63 for one in ids)
