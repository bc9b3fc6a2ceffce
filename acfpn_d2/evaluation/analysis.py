"""All that is said of one model on one dataset, in figures."""

from functools import cached_property
from typing import Any

from ..inference.predictor import USUAL_THRESHOLD
from ..paths import path_end
from .error_costs import error_costs
from .outcome import Outcome
from .resampling import Estimate, estimate
from .suspects import Suspect, find_suspects
from .thresholds import best_threshold, class_counts_at, counts_at

TASK_NAMES = {"bbox": "Box AP", "segm": "Mask AP", "keypoints": "Keypoint AP"}


class Analysis:
    """
    Args:
        weights: the checkpoint's path. Only its end is kept, as a report is passed on.
        chosen: the threshold to count at, in place of the best.
        stored: the checkpoint's own best threshold, from its validation.
        seen: the model was trained on these images.
    """

    def __init__(
        self,
        outcome: Outcome,
        weights: str,
        *,
        chosen: float | None = None,
        stored: float | None = None,
        seen: bool = False,
    ) -> None:
        self.outcome, self.name = outcome, path_end(weights)
        self.chosen, self.stored, self.seen = chosen, stored, seen
        self.best = best_threshold(outcome)
        fallback = max(stored or USUAL_THRESHOLD, outcome.lowest)
        self.threshold = (self.best or fallback) if chosen is None else chosen
        self.counts = counts_at(outcome, self.threshold)
        self.class_counts = class_counts_at(outcome, self.threshold)
        self.costs = error_costs(outcome)
        tasks = [task for task in TASK_NAMES if task in outcome.matches]
        self.ap = {task: estimate(outcome, task) for task in tasks}

    @cached_property
    def suspects(self) -> list[Suspect]:
        return find_suspects(self.outcome)

    def interval(self, task: str) -> tuple[float, float] | None:
        ends = self.ap[task].interval
        return ends and (max(ends[0], 0.0), min(ends[1], 100.0))

    def lead_over(self, rival: "Analysis") -> dict[str, Estimate]:
        return {task: ap.minus(rival.ap[task]) for task, ap in self.ap.items() if task in rival.ap}

    def as_json(self) -> dict[str, Any]:
        counts = self.counts
        return {
            "intervals": {task: self.interval(task) for task in self.ap},
            "best_threshold": self.best,
            "threshold": self.threshold,
            **{
                name: getattr(counts, name)
                for name in (*counts._fields, "precision", "recall", "f1")
            },
            "error_costs": {kind: cost._asdict() for kind, cost in self.costs.items()},
        }

    def summary(self) -> str:
        """For the console."""
        lines = [
            f"{TASK_NAMES[task]} {self.ap[task].value:.1f}: {ends[0]:.1f} to {ends[1]:.1f} over "
            "resampled images (95%)"
            for task in self.ap
            if (ends := self.interval(task))
        ]
        which = "the best threshold," if self.threshold == self.best else "threshold"
        true, false, missed = self.counts
        line = f"At {which} {self.threshold:g}: {true:,} true, {false:,} false, {missed:,} missed"
        why = "" if self.best else ". Too few objects were found to tell the best one"
        seen = ["The model was trained on these labels, so its scores flatter it."] * self.seen
        return "\n".join([*lines, line + why, *seen])


def verdict(lead: Estimate) -> str:
    if lead.interval is None:
        return "too few images to tell"
    low, high = lead.interval
    return "beyond the noise" if low > 0 or high < 0 else "within the noise"
