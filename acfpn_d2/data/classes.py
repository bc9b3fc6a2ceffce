"""Classes are known by name: models, checkpoints and datasets each number them in their own way."""

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Classes:
    """A model's or a dataset's classes, in the order of their indices. Empty: nothing names them.

    Attributes:
        ids: those that the label file gave them, if they are known.
    """

    names: tuple[str, ...] = ()
    ids: tuple[Any, ...] | None = None

    def __len__(self) -> int:
        return len(self.names)

    def id_of(self, index: int) -> Any:
        return self.ids[index] if self.ids else index + 1

    def indices_in(self, other: "Classes") -> list[int | None]:
        """Each class's index among the others, or None where they lack it."""
        if self.names == other.names:  # even if a name stands twice
            return list(range(len(self)))
        indices = {name: index for index, name in enumerate(other.names)}
        return [indices.get(name) for name in self.names]

    def select(self, names: Iterable[str]) -> "Classes":
        """The classes of those names, with their ids if these have them all."""
        wanted = Classes(tuple(names))
        found = [index for index in wanted.indices_in(self) if index is not None]
        if self.ids is None or len(found) < len(wanted):
            return wanted
        return Classes(wanted.names, tuple(map(self.id_of, found)))

    def without(self, other: "Classes") -> "Classes":
        return self.select(name for name in self.names if name not in other.names)

    def joined(self, other: "Classes") -> "Classes":
        """These, then the others that are new. Ids that collide give way to a count from 1."""
        if not self:
            return other
        if not (new := other.without(self)):
            return self
        names = self.names + new.names
        ids = (*(self.ids or ()), *(new.ids or ()))
        return Classes(names, ids if len(set(ids)) == len(names) else (*range(1, len(names) + 1),))

    def look_alikes(self) -> list[tuple[str, str]]:
        """Names that differ only as a slip would make them. Single letters may be meant to."""
        first: dict[str, str] = {}
        plain = (unicodedata.normalize("NFKC", name).casefold().strip(" .") for name in self.names)
        pairs = zip(plain, self.names, strict=True)
        firsts = [(first.setdefault(key, name), name) for key, name in pairs if len(key) > 1]
        return [(one, other) for one, other in firsts if one != other]

    def __str__(self) -> str:
        return ", ".join(map(repr, self.names[:10])) + (", ..." if len(self) > 10 else "")
