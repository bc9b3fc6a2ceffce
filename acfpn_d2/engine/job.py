"""One run of ``train_net.py``: check everything, then train or evaluate in each process."""

import json
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.evaluation import verify_results
from detectron2.utils import comm
from detectron2.utils.collect_env import collect_env_info
from detectron2.utils.env import seed_all_rng

from ..config import assign
from ..data.catalog import unregister
from ..errors import InputError, exiting_on_input_error
from . import schedule
from .config_files import read_config
from .datasets import is_file_name, open_datasets
from .launch import Cluster, launch
from .loading import load_exactly
from .logs import console_log, file_log
from .prepare import prepare_evaluation, prepare_training, update
from .resume import check_resumable
from .run_folder import FINAL, RunFolder
from .trainer import Trainer
from .weights import read_weights

logger = logging.getLogger(__name__)

_TEST_TIME_SETTING = re.compile(r"_TEST$|DETECTIONS_PER_IMAGE")


@dataclass(frozen=True)
class Job:
    """``train_net.py``'s arguments. ``data`` holds the ``DATASETS`` keys that its flags set."""

    config_file: str = ""
    pairs: Sequence[str] = ()
    data: Mapping[str, Any] = field(default_factory=dict)
    eval_only: bool = False
    resume: bool = False
    epochs: float | None = None
    cluster: Cluster = field(default_factory=Cluster)


def run_job(job: Job) -> dict[str, Any]:
    """Returns the results, unless other processes did the work."""
    cfg, layers = _read_config(job)
    job.cluster.check(cfg.MODEL.DEVICE)
    folder = RunFolder(cfg.OUTPUT_DIR)
    if not job.eval_only and job.cluster.machine_rank == 0:
        with folder.lock():
            if not job.resume:
                folder.require_unused()
    folder.create()

    with console_log(), file_log(folder.path, job.cluster.machine_rank * job.cluster.processes):
        logger.debug(f"Command: {' '.join(sys.argv)}")
        done = 0
        if job.eval_only:
            _prepare_evaluation(job, cfg, layers)
        else:
            done = _prepare_training(job, cfg, layers)
        cfg.freeze()
        logger.debug(f"Config:\n{cfg.dump()}")
        if job.cluster.world_size == 1:
            return _work(job, cfg, done)
    for name in filter(is_file_name, (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST)):
        unregister(name)  # each process reads its own copy
    launch(job.cluster, cfg.MODEL.DEVICE, _work_in_group, job, cfg, done)
    return {}


def _read_config(job: Job) -> tuple[CfgNode, list[dict[str, Any]]]:
    cfg, layers = read_config(job.config_file, job.pairs, job.data)
    stored = Path(cfg.OUTPUT_DIR, "config.yaml").expanduser()
    if not job.config_file and job.resume and stored.is_file():
        cfg, layers = read_config(str(stored), job.pairs, job.data)
        cfg.OUTPUT_DIR = str(stored.parent)
    elif not job.config_file and not job.eval_only:
        raise InputError("Give --config-file, such as mask_rcnn_acfpn_R50.")
    # Absolute: yacs could not read back a folder named 2024 from the saved config.
    cfg.OUTPUT_DIR = str(Path(cfg.OUTPUT_DIR).expanduser().absolute())
    if "DATASETS.TRAIN" in job.data and "DATASETS.TEST" not in layers[-1]:
        # COCO's validation set has no bearing on a model of the user's own classes.
        cfg.DATASETS.TEST = tuple(name for name in cfg.DATASETS.TEST if is_file_name(name))
    return cfg, layers


def _prepare_evaluation(job: Job, cfg: CfgNode, layers: list[dict[str, Any]]) -> None:
    pinned = set(layers[-1])
    if len(layers) > 1:  # the named file's own thresholds and sizes are meant for this evaluation
        pinned.update(filter(_TEST_TIME_SETTING.search, layers[-2]))
    if job.resume and "MODEL.WEIGHTS" not in pinned:
        latest = RunFolder(cfg.OUTPUT_DIR).latest()
        if latest is None:
            raise InputError(f"{cfg.OUTPUT_DIR} has no checkpoint. Give MODEL.WEIGHTS one.")
        cfg.MODEL.WEIGHTS = str(latest)
    elif "ImageNetPretrained" in cfg.MODEL.WEIGHTS:
        raise InputError(
            f"MODEL.WEIGHTS is {cfg.MODEL.WEIGHTS}, which is no trained detector. Give it a "
            "checkpoint, such as a run's model_final.pth."
        )
    prepare_evaluation(cfg, pinned)
    logger.info(f"Evaluating {cfg.MODEL.WEIGHTS}")


def _prepare_training(job: Job, cfg: CfgNode, layers: list[dict[str, Any]]) -> int:
    """Returns the number of steps already done."""
    pinned, world_size = set(layers[-1]), job.cluster.world_size
    if cfg.SOLVER.IMS_PER_BATCH < 1:
        raise InputError(f"{schedule.BATCH} is {cfg.SOLVER.IMS_PER_BATCH}, but must be at least 1.")
    if cfg.SOLVER.REFERENCE_WORLD_SIZE:  # the user asked for detectron2's own scaling
        cfg.merge_from_other_cfg(Trainer.auto_scale_workers(cfg, world_size))
    else:
        scaled = schedule.scaled_to_batch(cfg, layers, world_size)
        if job.epochs is not None:  # it sets these anew, and says so then
            assign(cfg, {key: scaled.pop(key) for key in schedule.STEP_COUNTS if key in scaled})
        update(cfg, scaled, f"Scaled to {scaled[schedule.BATCH]} images a step")
    assign(cfg, {"SOLVER.RECIPE_GPUS": 0})  # so that the saved config is not scaled again
    if job.epochs is None:
        update(cfg, schedule.shortened(cfg, pinned), f"Fitted to {cfg.SOLVER.MAX_ITER} steps")
    prepare_training(cfg, world_size, pinned, job.epochs)
    if not cfg.DATASETS.TEST:
        logger.info("There is no --val-data, so the model will not be scored.")

    latest = RunFolder(cfg.OUTPUT_DIR).latest()
    if latest is None:
        return 0
    if job.epochs is not None or schedule.LENGTH in pinned:
        pinned.update(schedule.STEP_COUNTS)
    checkpoint = read_weights(str(latest))
    check_resumable(cfg, checkpoint, pinned)
    return checkpoint.extras["iteration"] + 1


def _work_in_group(job: Job, cfg: CfgNode, done: int) -> None:
    with exiting_on_input_error(), ExitStack() as logs:
        logs.enter_context(file_log(Path(cfg.OUTPUT_DIR), comm.get_rank()))
        # The first process has checked the images, and has said what it found.
        open_datasets(cfg, train=not job.eval_only, decode=False)
        if comm.is_main_process():
            logs.enter_context(console_log())
        _work(job, cfg, done)


def _work(job: Job, cfg: CfgNode, done: int) -> dict[str, Any]:
    logger.debug(f"Environment:\n{collect_env_info()}")
    # `done` keeps a resumed run from replaying the images of its first steps.
    seed_all_rng(
        None if cfg.SEED < 0 else cfg.SEED + comm.get_rank() + done * comm.get_world_size()
    )
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK and not job.eval_only
    if precision := cfg.get("FLOAT32_PRECISION"):  # a key of detectron2's main branch
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.allow_tf32 = precision != "highest"

    if job.eval_only:
        model = Trainer.build_model(cfg)
        load_exactly(model, read_weights(cfg.MODEL.WEIGHTS))
        results = Trainer.test(cfg, model)
        if comm.is_main_process():
            verify_results(cfg, results)
    else:
        trainer = Trainer(cfg, prepared=True)
        trainer.resume_or_load(resume=job.resume)
        logger.info(
            f"Training for {cfg.SOLVER.MAX_ITER:,} steps of {cfg.SOLVER.IMS_PER_BATCH} images at "
            f"rate {cfg.SOLVER.BASE_LR:g}. The full log is {Path(cfg.OUTPUT_DIR, 'log.txt')}"
        )
        results, model = trainer.train(), trainer.model
        logger.info(f"The trained model is {trainer.checkpointer.folder.checkpoint(FINAL)}")
    if cfg.TEST.AUG.ENABLED:
        results.update(Trainer.test_with_TTA(cfg, model))
    if results and comm.is_main_process():
        RunFolder(cfg.OUTPUT_DIR).write_text("inference/scores.json", _as_json(results))
    return results


def _as_json(results: dict[str, Any]) -> str:
    """With null for a score that has no objects behind it: NaN is not JSON."""
    return json.dumps(json.loads(json.dumps(results), parse_constant=lambda _: None), indent=2)
