"""When a run is saved, stopped and evaluated."""

import errno
import logging
import math
import tempfile
from contextlib import suppress
from typing import Any

from detectron2.engine import HookBase, hooks
from detectron2.utils import comm

from ..checkpoint import Weights, load_exactly, read_weights
from ..config import assign
from ..errors import InputError
from ..evaluation.evaluator import collecting_outcomes, main_score
from ..signals import StopRequest
from .run_folder import BEST, CONFIG, FINAL
from .scores import ScoreKeeper, scoring_settings, validation_entries

logger = logging.getLogger(__name__)


def _checkpoint_name(step: int, length: int) -> str:
    return FINAL if step + 1 == length else f"model_{step:07d}"


class SaveAndStop(HookBase):
    """Saves each period, before each evaluation, at the end, and when a signal asks to stop."""

    def __init__(self, stop: StopRequest) -> None:
        self.stop = stop
        self._unsaved: int | None = None  # the last whole step, if no checkpoint has it

    def after_step(self) -> None:
        cfg, done = self.trainer.cfg, self.trainer.iter + 1
        self._unsaved = self.trainer.iter
        if comm.is_main_process() and not self.trainer.checkpointer.folder.path.is_dir():
            raise FileNotFoundError(errno.ENOENT, "The run's folder is gone")
        asked = max(comm.all_gather(self.stop.number))  # all processes stop at the same step
        periods = (cfg.SOLVER.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD, self.trainer.max_iter)
        if asked or any(period > 0 and done % period == 0 for period in periods):
            self._save(self._unsaved)
            comm.synchronize()
            self._unsaved = None
        if asked:
            self.stop.number = asked
            self.stop.exit()

    def rescue(self) -> None:
        """After a failure. All processes have the same state, and the first may hang: any saves."""
        checkpointer = self.trainer.checkpointer
        if (step := self._unsaved) is None:
            return
        with suppress(OSError, InputError, FloatingPointError), checkpointer.folder.turn("saving"):
            latest = checkpointer.folder.latest()
            if latest is None or latest.steps_done <= step:
                checkpointer.save_to_disk = True
                self._save(step)
                checkpointer.folder.write_text(CONFIG, self.trainer.cfg.dump())  # it may be gone

    def _save(self, step: int) -> None:
        self.trainer.iter = step  # after a failed step, the trainer's count is one ahead
        self.trainer.checkpointer.save(
            _checkpoint_name(step, self.trainer.max_iter), iteration=step
        )


class EvaluateAndKeepBest(hooks.EvalHook):
    """Evaluates each period and at the end, and keeps the best weights as ``model_best.pth``.

    Each checkpoint that is scored gets its best threshold, and the last one a report.
    """

    def __init__(self, period: int, stop: StopRequest) -> None:
        super().__init__(period, self._evaluate)
        self.stop = stop

    def before_train(self) -> None:
        self._keeper = ScoreKeeper(
            self.trainer, self.trainer.cfg, self.trainer.checkpointer.datasets
        )
        self._best: float | None = None

    def after_step(self) -> None:
        self._period = self.trainer.cfg.TEST.EVAL_PERIOD  # a budget sets it as the run goes
        super().after_step()

    def after_train(self) -> None:
        if self.trainer.iter >= self.trainer.max_iter:  # not after a failure in the last step
            super().after_train()

    def _evaluate(self) -> dict[str, Any]:
        trainer, step = self.trainer, min(self.trainer.iter, self.trainer.max_iter - 1)
        if not trainer.cfg.DATASETS.TEST:
            return {}
        name = _checkpoint_name(step, trainer.max_iter)
        saved = str(trainer.checkpointer.folder.checkpoint(name))
        with self.stop.at_once():
            if self._best is None:
                self._best = self._earlier_best()
            trainer.results = self._keeper.score(trainer.model, saved, step + 1, name == FINAL)
        entries = validation_entries(trainer.cfg, self._keeper.outcomes)
        if entries:  # the checkpoint was saved first, in case the scoring failed
            trainer.checkpointer.folder.amend(name, entries)
        if trainer.results and (score := main_score(trainer.cfg, trainer.results)) > self._best:
            self._best = score
            trainer.checkpointer.save(
                BEST, iteration=step, score=score, scored_on=self._yardstick(), **entries
            )
        if name == FINAL:
            with self.stop.at_once():
                self._keeper.report(saved)
        return trainer.results

    def _yardstick(self) -> dict[str, Any]:
        """Two scores can be compared if this is the same for both."""
        cfg = self.trainer.cfg
        data = self._keeper.datasets.get(cfg.DATASETS.TEST[0], {})
        return {"data": data.get("fingerprint"), **scoring_settings(cfg)}

    def _earlier_best(self) -> float:
        """The score of the ``model_best.pth`` from before a resume, on today's data."""
        folder = self.trainer.checkpointer.folder
        file = folder.checkpoint(BEST)
        best = read_weights(str(file)) if comm.is_main_process() and file.exists() else None
        is_stale = best is not None and best.extras.get("scored_on") != self._yardstick()
        stale = comm.all_gather(best if is_stale else None)[0]  # every process takes part
        if stale is None:
            return best.extras["score"] if best else -math.inf
        logger.info(f"{file.name} is scored again, on the current data and settings")
        with collecting_outcomes() as outcomes:
            score = self._score_again(stale)
        if best is not None:
            entries = validation_entries(self.trainer.cfg, outcomes)
            folder.amend(BEST, {"score": score, "scored_on": self._yardstick(), **entries})
        return score

    def _score_again(self, weights: Weights) -> float:
        model, cfg = self.trainer.checkpointer.model, self.trainer.cfg.clone()
        current = {key: tensor.clone() for key, tensor in model.state_dict().items()}
        try:
            load_exactly(model, weights)
            with tempfile.TemporaryDirectory() as scratch:
                assign(cfg, {"OUTPUT_DIR": scratch})
                results = self.trainer.test(cfg, self.trainer.model)
        finally:
            model.load_state_dict(current)
        score = main_score(cfg, results) if results else math.nan
        return -math.inf if math.isnan(score) else score
