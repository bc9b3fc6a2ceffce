"""A run's time: how much has passed, how much is left, and fitting the schedule to a budget."""

import logging
import math
import statistics
import tempfile
from collections import deque
from time import monotonic
from typing import Any

import torch
from detectron2.engine import HookBase
from detectron2.evaluation import inference_context
from detectron2.utils import comm

from ..config import assign
from . import schedule
from .run_folder import CONFIG

logger = logging.getLogger(__name__)

_FIRST_ESTIMATE = 4  # steps. The first is slow, as the libraries choose their kernels
_SCORED_TO_TIME = 12  # images, at most
_MOST_FOR_START, _MOST_FOR_SCORING = 0.3, 0.6  # of a budget. Beyond these, the run goes over
_PERIODIC_SHARE, _MOST_EVALUATIONS = 0.03, 4
_SECONDS_BETWEEN_SAVES = 300


class KeepTime(HookBase):
    """Reports progress. Under ``SOLVER.MINUTES`` it moves the run's end to the budget's.

    The length is estimated anew after each step, and the whole schedule stretches with it. So the
    run ends on time if the machine gets busy, or is another one after a resume.

    Args:
        started: when the user asked for the run, by ``time.monotonic``.
    """

    def __init__(self, started: float) -> None:
        self._started = started
        self._earlier = 0.0  # seconds before a resume

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._spent()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._earlier = state["seconds"]

    def _spent(self) -> float:
        return self._earlier + monotonic() - self._started

    def before_train(self) -> None:
        self._budget = 60 * self.trainer.cfg.SOLVER.MINUTES
        if self._budget:  # a slow download must not leave no time for training
            allowed = _MOST_FOR_START * max(self._budget - self._earlier, 0)
            self._started = max(self._started, monotonic() - allowed)
        self._step_times: deque[float] = deque(maxlen=100)
        self._scoring, self._time_scoring_at = 0.0, 0.0
        self._next_report = 0.0

    def after_train(self) -> None:
        trainer = self.trainer
        if self._budget and trainer.iter >= trainer.max_iter and comm.is_main_process():
            # A rerun of the saved config takes the same steps, on any machine.
            cfg = trainer.cfg.clone()
            assign(cfg, {schedule.MINUTES: 0.0, schedule.BY_BUDGET: []})
            trainer.checkpointer.folder.write_text(CONFIG, cfg.dump())

    def before_step(self) -> None:
        self._step_start = monotonic()

    def after_step(self) -> None:
        trainer = self.trainer
        steps = trainer.iter + 1 - trainer.start_iter
        if steps == 2:
            self._step_times.clear()
        self._step_times.append(monotonic() - self._step_start)
        if self._budget:
            self._fit(first=steps == _FIRST_ESTIMATE, settled=steps >= _FIRST_ESTIMATE)
        if steps in (1, _FIRST_ESTIMATE) or self._spent() >= self._next_report:
            self._report(with_estimate=steps >= _FIRST_ESTIMATE)

    def _fit(self, first: bool, settled: bool) -> None:
        trainer, done = self.trainer, self.trainer.iter + 1
        # Twice, as an untrained model finds other numbers of objects than a trained one.
        if settled and self._of_first_process(self._spent() >= self._time_scoring_at):
            self._time_scoring_at = 0.7 * self._budget if first else math.inf
            self._scoring = self._seconds_to_score()
        step, period = statistics.fmean(self._step_times), trainer.cfg.TEST.EVAL_PERIOD
        kept_back = min(self._scoring, _MOST_FOR_SCORING * self._budget)
        left = self._budget - self._spent() - kept_back
        if period > 0:  # the periodic evaluations that are to come, this step's included
            to_first = -done % period * step
            left -= self._scoring * max(
                math.ceil((left - to_first) / (period * step + self._scoring)), 0
            )
        length = done + max(round(left / step), 0)
        fitted = self._periods(step, length) if first else {}
        is_near = abs(length - trainer.max_iter) <= 0.02 * (trainer.max_iter - done)
        if not is_near and (settled or length == done or trainer.max_iter == done):
            fitted |= schedule.stretched(trainer.cfg, length)
        if fitted := self._of_first_process(fitted):
            assign(trainer.cfg, fitted)
            trainer.follow_schedule()
        if first and kept_back < self._scoring:
            logger.warning(
                f"Scoring takes about {duration(self._scoring)}, so the run may go over its "
                "budget. A smaller validation set would avoid that."
            )

    @staticmethod
    def _of_first_process(value: Any) -> Any:
        return comm.all_gather(value)[0]

    def _periods(self, step: float, length: int) -> dict[str, Any]:
        """Periodic evaluations get a small share of the time. None comes just before the end."""
        count = min(_PERIODIC_SHARE * self._budget // (self._scoring + 1), _MOST_EVALUATIONS)
        periods = {
            schedule.SAVES: math.ceil(_SECONDS_BETWEEN_SAVES / step),
            schedule.EVALUATIONS: math.ceil(length / (count + 0.7)) if count else 0,
        }
        free = self.trainer.cfg.SOLVER.SET_BY_BUDGET
        return {key: period for key, period in periods.items() if key in free}

    def _seconds_to_score(self) -> float:
        """From each test set's first images."""
        trainer, cfg, total = self.trainer, self.trainer.cfg.clone(), 0.0
        detector = trainer.checkpointer.model
        for name in cfg.DATASETS.TEST:
            loader, times = trainer.build_test_loader(cfg, name), list[float]()
            with tempfile.TemporaryDirectory() as scratch:
                assign(cfg, {"OUTPUT_DIR": scratch})
                evaluator = trainer.build_evaluator(cfg, name)
                evaluator.reset()
                with (
                    trainer.scoring(cfg, detector, [evaluator]) as model,
                    inference_context(model),
                    torch.no_grad(),
                ):
                    start = monotonic()
                    for samples in loader:
                        evaluator.process(samples, model(samples))
                        times.append(monotonic() - start - sum(times))
                        # The first is slow, and counts for little. In tiles, it may be enough.
                        spent = times[0] / 4 + sum(times[1:])
                        if len(times) == _SCORED_TO_TIME or spent > self._budget / 200:
                            break
            total += statistics.fmean(times[1:] or times or [0]) * len(loader)
        return total

    def _report(self, with_estimate: bool) -> None:
        trainer, done, spent = self.trainer, self.trainer.iter + 1, self._spent()
        self._next_report = spent + min(max(spent / 10, 10), 60)
        if not comm.is_main_process():
            return
        losses = trainer.storage.histories().get("total_loss")
        loss = f": loss {losses.median(20):.3f}" if losses else ""
        if not with_estimate:
            logger.info(f"Step {done:,}{loss}")
            return
        step = statistics.fmean(self._step_times)
        left = max(self._budget - spent, 0) if self._budget else (trainer.max_iter - done) * step
        length = f"{'about ' if self._budget else ''}{trainer.max_iter:,}"
        logger.info(f"Step {done:,} of {length}{loss}, {step:.2f} s a step, {duration(left)} left")


def duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
