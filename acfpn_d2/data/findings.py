"""How a check reports: its progress, and its findings, grouped into one report."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from tqdm import tqdm

from ..errors import InputError

_SHOWN = 5

progress_bar = partial(tqdm, unit="", delay=1, mininterval=1, leave=False)


class Findings:
    """Sentences about single records, each filed under the advice that mends its kind."""

    def __init__(self) -> None:
        self._by_advice: dict[str, list[str]] = defaultdict(list)

    def add(self, finding: str, advice: str) -> None:
        self._by_advice[advice].append(finding)

    def extend(self, other: "Findings") -> None:
        for advice, findings in other._by_advice.items():
            self._by_advice[advice] += findings

    def __len__(self) -> int:
        return sum(map(len, self._by_advice.values()))

    def render(self, source: object, shown: int | None = _SHOWN) -> str:
        """Up to ``shown`` findings of each kind, each led by ``source``, then the advice."""
        lines = []
        for advice, findings in self._by_advice.items():
            lines += [f"{source}: {finding}." for finding in findings[:shown]]
            if shown is not None and len(findings) > shown:
                lines.append(f"{source}: and {len(findings) - shown:,} more of this kind.")
            lines.append(f"  {advice}")
        return "\n".join(lines)

    def refusal(self, source: Path) -> InputError:
        return InputError(f"{source} can't be used:\n{self.render(source.name)}")
