"""One run of ``train_net.py``: resolve it, then train or evaluate in each process."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.env import seed_all_rng

from ..data.catalog import registered_dataset, unregister
from ..errors import exiting_on_input_error
from ..logs import console_log, file_log, held_log
from ..signals import StopRequest, handling_stop_signals
from .launch import Cluster, launch
from .plan import Plan, resolve
from .request import Request
from .run_folder import CONFIG, FINAL, RunFolder
from .scores import ScoreKeeper
from .trainer import Trainer

logger = logging.getLogger(__name__)


def run(request: Request) -> dict[str, Any]:
    """Returns the results, unless other processes did the work."""
    cluster = request.cluster or Cluster()
    with console_log():
        # A stop waits for the config, as --resume has nothing to go on from without it.
        with held_log() as held, _starting_up(resumable=not request.eval_only):
            logger.debug(f"Command: {' '.join(sys.argv)}")
            plan = resolve(replace(request, cluster=cluster))
            logger.debug(f"Config:\n{plan.cfg.dump()}")
            folder = RunFolder(plan.cfg.OUTPUT_DIR)
            folder.create()
            if not (request.eval_only or plan.first_step or cluster.machine_rank):
                with folder.naming_write_errors(), folder.lock():
                    folder.write_text(CONFIG, plan.cfg.dump())
        rank = cluster.machine_rank * cluster.processes
        with folder.naming_write_errors(), file_log(folder.path, rank, held):
            if cluster.world_size == 1:
                return _carry_out(plan, request)

    # Each process reads its own copy of the data and the weights.
    cfg, typed = plan.cfg, {"MODEL.WEIGHTS": plan.cfg.MODEL.WEIGHTS} if request.eval_only else {}
    for name in filter(registered_dataset, plan.datasets):
        unregister(name)
    del plan
    settled = replace(request, config=cfg, typed=typed, epochs=None, cluster=None)
    launch(cluster, cfg.MODEL.DEVICE, _join_run, settled, folder.path)
    return {}


@contextmanager
def _starting_up(resumable: bool) -> Iterator[None]:
    """A stop signal takes effect at the block's end."""
    with handling_stop_signals(stop := StopRequest()):
        yield
    if stop.number:
        way_on = " Go on with --resume." if resumable else ""
        logger.info(f"{stop.name}: Stopped during the start-up.{way_on}")
        stop.exit()


def _join_run(request: Request, folder: Path) -> None:
    with exiting_on_input_error(), ExitStack() as logs:
        logs.enter_context(file_log(folder, comm.get_rank()))
        plan = resolve(request)  # off the console: the first process has said what it found
        if comm.is_main_process():
            logs.enter_context(console_log())
        _carry_out(plan, request)


def _carry_out(plan: Plan, request: Request) -> dict[str, Any]:
    cfg, report = plan.cfg, threading.excepthook
    # TensorBoard's thread would print a full disk's error, which the run meets and tells too.
    threading.excepthook = lambda died: isinstance(died.exc_value, OSError) or report(died)
    logger.debug(f"Environment:\n{collect_env_info()}")
    # The first step keeps a resumed run from replaying the images of its first steps.
    offset = comm.get_rank() + plan.first_step * comm.get_world_size()
    seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + offset)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK and not request.eval_only
    if precision := cfg.get("FLOAT32_PRECISION"):  # a key of detectron2's main branch
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = precision != "highest"
    return _evaluate(plan) if request.eval_only else _train(plan, request.resume)


def _train(plan: Plan, resume: bool) -> dict[str, Any]:
    with _starting_up(resumable=True):
        trainer = Trainer(plan)
        trainer.resume_or_load(resume)
    solver, folder = plan.cfg.SOLVER, trainer.checkpointer.folder
    length = f"{solver.MINUTES:g} minutes, in" if solver.MINUTES else f"{solver.MAX_ITER:,}"
    logger.info(
        f"Training for {length} steps of {solver.IMS_PER_BATCH} images at rate "
        f"{solver.BASE_LR:g}. The full log is {folder.path / 'log.txt'}"
    )
    results = trainer.train()
    logger.info(f"The trained model is {folder.checkpoint(FINAL)}")
    return results


def _evaluate(plan: Plan) -> dict[str, Any]:
    cfg, weights = plan.cfg, plan.weights
    assert weights is not None
    model = Trainer.trained_model(cfg, weights)
    keeper = ScoreKeeper(Trainer, cfg, plan.datasets)
    results = keeper.score(model, weights.source, weights.steps_done)
    keeper.report(weights.source, weights.threshold)
    if comm.is_main_process():
        logger.info(f"The results are in {Path(cfg.OUTPUT_DIR, 'inference')}")
        verify_results(cfg, results)
    return results
