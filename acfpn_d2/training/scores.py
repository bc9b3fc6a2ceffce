"""The scores in a run's folder. Each file says what it is of, and none replaces another's."""

import json
import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from ..config import flatten, roles
from ..data.catalog import Provenance
from ..data.overlap import is_training_set
from ..evaluation.analysis import Analysis
from ..evaluation.evaluator import RESULTS_FILE, collecting_outcomes, results_dir
from ..evaluation.outcome import Outcome
from ..evaluation.report import REPORT, SUSPECTS, write_report
from ..evaluation.thresholds import best_threshold
from ..paths import absolute
from .run_folder import RunFolder

logger = logging.getLogger(__name__)

SCORES_FILE = "scores.json"
SCORES = f"inference/{SCORES_FILE}"
_FOLDERS = ("inference", "inference_TTA")
# Not whole folders: other people's evaluators keep files there that they go on to use.
_FILES = (SCORES_FILE, RESULTS_FILE, "instances_predictions.pth", REPORT, SUSPECTS)


class ScoreKeeper:
    """Evaluates, and writes ``inference/scores.json`` and the reports.

    Args:
        trainer: a ``Trainer`` or its class, for ``test`` and ``test_with_TTA``.

    Attributes:
        outcomes: the latest scoring's, by dataset. Only the main process has any.
    """

    def __init__(self, trainer: Any, cfg: CfgNode, datasets: Mapping[str, Provenance]) -> None:
        self.trainer, self.cfg, self.folder = trainer, cfg, RunFolder(cfg.OUTPUT_DIR)
        self.datasets = datasets
        self.outcomes: dict[str, Outcome] = {}
        self._interim: bytes | None = None

    def score(
        self, model: nn.Module, weights: str, steps: int, last: bool = True
    ) -> dict[str, Any]:
        """Scores that aren't the ``last`` give way to the run's next: metrics.json has them."""
        with ExitStack() as stack:
            if comm.is_main_process():
                stack.enter_context(self.folder.turn("scoring"))
                self._make_room()
            with collecting_outcomes() as self.outcomes:
                results = self.trainer.test(self.cfg, model)
            if last and self.cfg.TEST.AUG.ENABLED:
                results.update(self.trainer.test_with_TTA(self.cfg, model))
            if comm.is_main_process():
                scored = what_is_scored(self.cfg, self.datasets, weights, steps)
                text = as_json({**results, "scored": scored})
                (self.folder.path / SCORES).parent.mkdir(exist_ok=True)
                self.folder.write_text(SCORES, text)
                self._interim = None if last else text.encode()
        return results

    def report(self, weights: str, stored_threshold: float | None = None) -> None:
        """On the latest scoring."""
        for name, outcome in self.outcomes.items():
            seen = is_training_set(self.cfg, name)
            analysis = Analysis(outcome, weights, stored=stored_threshold, seen=seen)
            (folder := Path(results_dir(self.cfg, name))).mkdir(parents=True, exist_ok=True)
            with self.folder.turn("scoring"):
                report = write_report(folder, analysis)
            logger.info(f"{analysis.summary()}\nThe report is {report}")

    def _make_room(self) -> None:
        file = self.folder.path / SCORES
        if file.exists() and file.read_bytes() == self._interim:
            for own in _score_files(self.folder.path):
                own.unlink()
        set_aside(self.folder.path)


def what_is_scored(
    cfg: CfgNode, datasets: Mapping[str, Provenance], weights: str, steps: int
) -> dict[str, Any]:
    return {
        "weights": weights if "://" in weights else str(absolute(weights)),
        "steps": steps or None,
        "data": [{"name": name, **datasets.get(name, {})} for name in cfg.DATASETS.TEST],
        "settings": scoring_settings(cfg),
    }


def scoring_settings(cfg: CfgNode) -> dict[str, Any]:
    return roles.having(flatten(cfg), roles.TEST_TIME, roles.METRIC, roles.PRECISION)


def validation_entries(cfg: CfgNode, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    """For a checkpoint: its best threshold and its scores, on the first test set."""
    if (outcome := outcomes.get(cfg.DATASETS.TEST[0])) is None:
        return {}
    tasks = {task: {k: float(v) for k, v in own.items()} for task, own in outcome.results.items()}
    scores = {"images": len(outcome.images), "tasks": tasks}
    return {"threshold": best_threshold(outcome), "scores": scores}


def set_aside(folder: Path) -> None:
    """Move the latest evaluation's files to ``inference-1``, or the next number that is free."""
    number = next(n for n in count(1) if not any((folder / f"{f}-{n}").exists() for f in _FOLDERS))
    for file in _score_files(folder):
        top, *rest = file.relative_to(folder).parts
        os.renames(file, folder.joinpath(f"{top}-{number}", *rest))


def _score_files(folder: Path) -> list[Path]:
    return [file for top in _FOLDERS for name in _FILES for file in (folder / top).rglob(name)]


def as_json(results: dict[str, Any]) -> str:
    """With null for a score that has no objects behind it: NaN is not JSON."""
    text = json.dumps(results, default=lambda value: value.tolist())  # numpy's, of other evaluators
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2)
