"""Which keypoints a dataset has, and each object's."""

import re
from array import array
from dataclasses import dataclass
from itertools import chain
from typing import Any

from detectron2.data.datasets.builtin_meta import COCO_PERSON_KEYPOINT_NAMES
from pycocotools.cocoeval import Params

from .fields import as_number
from .records import Record, Unusable

_COCO_SIGMAS = dict(
    zip(COCO_PERSON_KEYPOINT_NAMES, Params("keypoints").kpt_oks_sigmas.tolist(), strict=True)
)
_SIGMA = 0.05  # between those of COCO's face and its limbs
# A word of its own, or a part of one in camel case.
_SIDE = re.compile(r"(?<![A-Za-z])(?i:left|right|l|r)(?![a-z])|(?<=[a-z])(Left|Right)(?![a-z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
ADVICE = (
    "Every class that has keypoints lists the same ones, and an object has an x and a y in pixels "
    "and a visibility of 0, 1 or 2 for each. Mend them, or set MODEL.KEYPOINT_ON False."
)


@dataclass(frozen=True)
class Keypoints:
    """
    Attributes:
        flip_pairs: the names that change places in a mirror. None: nothing tells them.
        sigmas: each point's tolerance in OKS, as a share of its object's size.
    """

    names: tuple[str, ...]
    flip_pairs: tuple[tuple[str, str], ...] | None
    sigmas: tuple[float, ...]
    skeleton: Any = None

    @classmethod
    def of(cls, categories: list[Record], annotations: list[Record]) -> "Keypoints | None":
        listing = [one for one in categories if one.get("keypoints")]
        if not listing:
            given: Any = next(filter(None, (one.get("keypoints") for one in annotations)), [])
            count = len(given) // 3 if isinstance(given, list) else 0
            listing = [{"keypoints": [str(n) for n in range(1, count + 1)]}] if count else []
        if not listing:
            return None
        first = listing[0]
        if others := [one for one in listing if one["keypoints"] != first["keypoints"]]:
            both = f"{first.get('name')!r} and {others[0].get('name')!r}"
            raise Unusable(f"has other keypoints in each of {both}", ADVICE)
        names = tuple(str(name).strip() for name in first["keypoints"])
        if not isinstance(first["keypoints"], list) or len(set(names)) < len(names):
            raise Unusable(f"has the keypoints {first['keypoints']}, not distinct names", ADVICE)
        return cls(names, _flip_pairs(first, names), _sigmas(first, names), first.get("skeleton"))

    def as_coco(self) -> Record:
        """A category's fields."""
        pairs = {} if self.flip_pairs is None else {"flip_pairs": list(map(list, self.flip_pairs))}
        lists = {"keypoints": list(self.names), "sigmas": list(self.sigmas)}
        return {**lists, "skeleton": self.skeleton or [], **pairs}

    def read(self, given: Any) -> array | None:
        """An object's triples, or None if it has no labelled point."""
        if not given:
            return None
        nested = isinstance(given, list) and all(isinstance(one, list) for one in given)
        values: list[Any] = list(map(as_number, chain(*given) if nested else given))
        if len(values) != 3 * len(self.names) or None in values:
            raise Unusable(f"has not 3 numbers for each of its {len(self.names)} keypoints")
        if not set(values[2::3]) <= {0, 1, 2}:
            raise Unusable(f"has keypoints with the visibilities {sorted(set(values[2::3]))}")
        if any(values[2::3]) and 0 < max(values[0::3] + values[1::3]) < 1:
            raise Unusable("has keypoints in fractions of the image's size")
        return array("d", values) if any(values[2::3]) else None


def _flip_pairs(category: Record, names: tuple[str, ...]) -> tuple[tuple[str, str], ...] | None:
    pairs = category.get("flip_pairs", category.get("keypoint_flip_map"))
    if pairs is None:
        return _pairs_by_name(names)
    by_key: dict[Any, str] = {key: name for i, name in enumerate(names) for key in (i, name)}
    try:
        named = tuple((by_key[a], by_key[b]) for a, b in pairs)
    except (KeyError, TypeError, ValueError):
        named = None
    if named is None or len({name for pair in named for name in pair}) < 2 * len(named):
        raise Unusable(
            f"has the flip pairs {pairs}",
            "A flip pair is two keypoints' names, or their indices from 0. Each is in one at most.",
        )
    return named


def _pairs_by_name(names: tuple[str, ...]) -> tuple[tuple[str, str], ...] | None:
    """Such as left_eye and right_eye, if every name with a side has its partner."""
    by_lower, pairs = {name.lower(): name for name in names}, []
    for name in filter(_SIDE.search, names):
        partner = by_lower.get(_SIDE.sub(lambda side: _OTHER_SIDE[side[0].lower()], name).lower())
        if partner is None:
            return None
        if (partner, name) not in pairs:
            pairs.append((name, partner))
    return tuple(pairs) or None


def _sigmas(category: Record, names: tuple[str, ...]) -> tuple[float, ...]:
    given = category.get("sigmas", category.get("keypoint_oks_sigmas"))
    if given is None:
        return tuple(_COCO_SIGMAS.get(name, _SIGMA) for name in names)
    sigmas = tuple(as_number(one) or 0 for one in given) if isinstance(given, list) else ()
    if len(sigmas) != len(names) or min(sigmas) <= 0:
        raise Unusable(f"has the sigmas {given}", "Give each keypoint a positive sigma.")
    return sigmas
