"""How a file's tensors fit a model. The loaders and the detectors' own guard all ask here."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from torch import Tensor

# These may be on one side only.
_BOOKKEEPING = re.compile(
    r"(num_batches_tracked|pixel_(mean|std)|\.settings|\.context_gain|cell_anchors\.\d+)$"
)


@dataclass(frozen=True)
class Fit:
    """Tensors' names. ``misshapen`` gives both shapes of each, in words."""

    loaded: list[str]
    missing: list[str]
    unused: list[str]
    misshapen: dict[str, str]

    @classmethod
    def of(cls, own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> "Fit":
        wanted = [key for key in own if not _BOOKKEEPING.search(key)]
        misshapen = {
            key: f"{tuple(given[key].shape)} in the file, {tuple(own[key].shape)} in the model"
            for key in wanted
            if key in given and given[key].shape != own[key].shape
        }
        return cls(
            [key for key in wanted if key in given and key not in misshapen],
            [key for key in wanted if key not in given],
            [key for key in given if key not in own and not _BOOKKEEPING.search(key)],
            misshapen,
        )

    def where(self, needed: str = "", unused: str = "") -> "Fit":
        """With only those faults whose names start with these patterns."""
        return replace(
            self,
            missing=[key for key in self.missing if re.match(needed, key)],
            unused=[key for key in self.unused if re.match(unused, key)],
            misshapen={key: text for key, text in self.misshapen.items() if re.match(needed, key)},
        )

    def faults(self) -> str:
        """A line for each kind of fault; empty if the fit is exact."""
        kinds = {
            "missing": self.missing,
            "unused": self.unused,
            "of another shape": [f"{key} is {shapes}" for key, shapes in self.misshapen.items()],
        }
        return "\n".join(f"  {kind}: {some(keys)}" for kind, keys in kinds.items() if keys)

    def summary(self) -> dict[str, list[str]]:
        """The modules that are loaded, fresh and unused. Each is so in every one of its tensors."""
        fresh = [*self.missing, *self.misshapen]
        return {
            "loaded": _largest_modules(self.loaded, fresh),
            "fresh": _largest_modules(fresh, self.loaded),
            "unused": _largest_modules(self.unused, [*self.loaded, *self.misshapen]),
        }


def some(names: list[str]) -> str:
    return "; ".join(names[:2]) + (f" and {len(names) - 2} more" if len(names) > 2 else "")


def _largest_modules(keys: list[str], others: Iterable[str]) -> list[str]:
    """Names that cover ``keys`` and none of ``others``. In a name, # stands for every number."""

    def holders(key: str) -> list[str]:
        parts = key.split(".")
        modules = [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
        return [name for module in modules for name in (re.sub(r"\d+", "#", module), module)]

    mixed = {name for key in others for name in holders(key)}
    covering = {key: next(name for name in holders(key) if name not in mixed) for key in keys}
    modules = {
        ".".join(key.split(".")[: name.count(".") + 1]): name for key, name in covering.items()
    }
    members = Counter(modules.values())
    return list(dict.fromkeys(name if members[name] > 1 else one for one, name in modules.items()))
