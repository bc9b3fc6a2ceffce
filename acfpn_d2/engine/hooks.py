"""When a run is saved, stopped and evaluated."""

import logging
import math
from typing import Any

from detectron2.engine import HookBase, hooks
from detectron2.utils import comm

from .evaluation import main_score
from .run_folder import BEST, FINAL
from .signals import StopRequest
from .weights import read_weights

logger = logging.getLogger(__name__)


class SaveAndStop(HookBase):
    """Saves each period, before each evaluation, at the end, and when a signal asks to stop."""

    def __init__(self, stop: StopRequest) -> None:
        self.stop = stop
        self._unsaved: int | None = None  # the last whole step, if no checkpoint has it

    def after_step(self) -> None:
        cfg, done = self.trainer.cfg, self.trainer.iter + 1
        self._unsaved = self.trainer.iter
        asked = max(comm.all_gather(self.stop.number))  # all processes stop at the same step
        periods = (cfg.SOLVER.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD, self.trainer.max_iter)
        if asked or any(period > 0 and done % period == 0 for period in periods):
            self.save(announce=bool(asked))
            comm.synchronize()
        if asked:
            self.stop.number = asked
            self.stop.exit()

    def save(self, announce: bool) -> None:
        if self._unsaved is None:
            return
        step, self._unsaved = self._unsaved, None
        name = FINAL if step + 1 == self.trainer.max_iter else f"model_{step:07d}"
        self.trainer.iter = step  # after a failed step, the trainer's count is one ahead
        path = self.trainer.checkpointer.save(name, iteration=step)
        if announce and path:
            logger.info(f"Stopped after step {step + 1}, saved as {path}. Go on with --resume.")


class EvaluateAndKeepBest(hooks.EvalHook):
    """Evaluates each period and at the end, and keeps the best weights as ``model_best.pth``."""

    def __init__(self, period: int, stop: StopRequest) -> None:
        super().__init__(period, self._evaluate)
        self.stop = stop

    def after_train(self) -> None:
        if self.trainer.iter >= self.trainer.max_iter:  # not after a failure in the last step
            super().after_train()

    def _evaluate(self) -> dict[str, Any]:
        trainer = self.trainer
        with self.stop.at_once():
            results = trainer.results = trainer.test(trainer.cfg, trainer.model)
        if results and comm.is_main_process():
            score = main_score(trainer.cfg, results)
            if score > self._best_score():
                step = min(trainer.iter, trainer.max_iter - 1)
                trainer.checkpointer.save(BEST, iteration=step, score=score)
        return results

    def _best_score(self) -> float:
        best = self.trainer.checkpointer.folder.checkpoint(BEST)
        return read_weights(str(best)).extras["score"] if best.exists() else -math.inf
