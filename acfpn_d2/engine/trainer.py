"""detectron2's DefaultTrainer, with COCO evaluation, checked data and weights, and safe runs."""

import logging
import warnings
import weakref
from contextlib import ExitStack
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import build_detection_test_loader, build_detection_train_loader
from detectron2.engine import (
    AMPTrainer,
    DefaultTrainer,
    HookBase,
    SimpleTrainer,
    TrainerBase,
    create_ddp_model,
    hooks,
)
from detectron2.evaluation import DatasetEvaluator, verify_results
from detectron2.modeling import GeneralizedRCNNWithTTA
from detectron2.utils import comm
from torch import nn

from ..data import Mapper, registered_dataset
from ..errors import InputError
from ..modeling.precision import reduced_dtype
from .checkpointer import Checkpointer
from .datasets import class_names_of, model_class_names, short_name
from .evaluation import Evaluator, results_dir, results_table
from .hooks import EvaluateAndKeepBest, SaveAndStop
from .loading import load_exactly
from .logs import log_to_console_by_default
from .prepare import prepare_training
from .progress_plot import plot_progress
from .resume import check_resumable
from .signals import StopRequest, handling_stop_signals
from .weights import read_weights

logger = logging.getLogger(__name__)


class Trainer(DefaultTrainer):
    """Used as ``DefaultTrainer`` is::

        trainer = Trainer(cfg)
        trainer.resume_or_load(resume=False)
        results = trainer.train()

    ``trainer.cfg`` is a copy of ``cfg`` with the device, the data's classes and the settings that
    the weights need. With ``prepared``, ``cfg`` has them already.
    """

    def __init__(self, cfg: CfgNode, *, prepared: bool = False) -> None:
        # Not DefaultTrainer's: it gives DDP a GPU's id even on the CPU, and fixes the checkpointer.
        TrainerBase.__init__(self)
        log_to_console_by_default()
        cfg = self.auto_scale_workers(cfg, comm.get_world_size()).clone()
        if not prepared:
            prepare_training(cfg, comm.get_world_size())

        model = self.build_model(cfg)
        optimizer = self.build_optimizer(cfg, model)
        placement = {"device_ids": None} if cfg.MODEL.DEVICE == "cpu" else {}
        model = create_ddp_model(model, broadcast_buffers=False, **placement)
        half = reduced_dtype(cfg.MODEL.PRECISION, cfg.MODEL.DEVICE) == torch.float16
        loop = AMPTrainer if cfg.SOLVER.AMP.ENABLED or half else SimpleTrainer
        self._trainer = loop(model, self.build_train_loader(cfg), optimizer)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = Checkpointer(model, cfg, trainer=weakref.proxy(self))
        self.cfg = cfg
        self.start_iter = 0
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.results: dict[str, Any] = {}
        self._resumed_from: str | None = None
        self._stop = StopRequest()
        self._saver = SaveAndStop(self._stop)
        self.register_hooks(self.build_hooks())

    def build_hooks(self) -> list[HookBase]:
        built: list[HookBase] = []
        for hook in super().build_hooks():
            if isinstance(hook, hooks.EvalHook):
                built += [self._saver, EvaluateAndKeepBest(self.cfg.TEST.EVAL_PERIOD, self._stop)]
            elif not isinstance(hook, hooks.PeriodicCheckpointer):
                built.append(hook)
        return built

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on from ``OUTPUT_DIR``'s latest checkpoint if asked to, or load ``MODEL.WEIGHTS``."""
        folder = self.checkpointer.folder
        latest = folder.latest() if resume else None
        if len(set(comm.all_gather(latest and latest.name))) > 1:
            raise InputError(f"To resume, every machine needs the checkpoints in {folder.path}.")
        if latest is not None:
            self._resume(str(latest))
            return
        folder.require_unused()
        if resume:
            logger.info(f"{folder.path} has no checkpoint yet, so the run starts at step 1")
        if self.cfg.MODEL.WEIGHTS:
            self.checkpointer.load(self.cfg.MODEL.WEIGHTS, checkpointables=[])
        else:
            logger.info("Weights: none, so the whole model starts fresh")

    def _resume(self, path: str) -> None:
        checkpoint = read_weights(path)
        changes = check_resumable(self.cfg, checkpoint)
        load_exactly(self.checkpointer.model, checkpoint)
        self.load_state_dict(checkpoint.extras["trainer"])
        self.start_iter = self.iter + 1
        self._resumed_from = path
        logger.info(f"Resuming from {path}, after step {self.start_iter} of {self.max_iter}")
        if changes:
            logger.info(f"  changed: {', '.join(changes)}")

    def state_dict(self) -> dict[str, Any]:
        # detectron2 0.6 leaves out the inner trainer, which has the optimizer and the AMP scaler.
        return {**TrainerBase.state_dict(self), "_trainer": self._trainer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the step, the momentum and the scaler. The rates follow this trainer's config."""
        hook_states = {k: v for k, v in state.get("hooks", {}).items() if k != "LRScheduler"}
        TrainerBase.load_state_dict(self, {**state, "hooks": hook_states})
        fresh, saved = self._trainer.state_dict(), state["_trainer"]
        optimizer = {**fresh["optimizer"], "state": saved["optimizer"]["state"]}
        self._trainer.load_state_dict({**fresh, **saved, "optimizer": optimizer})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self.scheduler.last_epoch, self.iter + 1):
                self.scheduler.step()

    def train(self) -> dict[str, Any]:
        """Train to ``SOLVER.MAX_ITER``, and return the last evaluation's results.

        SIGTERM and Ctrl-C save the run and raise ``SystemExit``.
        """
        with ExitStack() as stack:
            if comm.is_main_process():
                stack.enter_context(self.checkpointer.folder.lock())
                self._claim_folder()
            stack.enter_context(handling_stop_signals(self._stop))
            try:
                TrainerBase.train(self, self.start_iter, self.max_iter)
            except FloatingPointError as error:
                raise InputError(self._divergence_advice()) from error
            except Exception as error:
                # Both come before a step's update: the loader stopped, or met a damaged image.
                if self._stop.number or isinstance(error, InputError):
                    self._saver.save(announce=True)
                if self._stop.number:
                    self._stop.exit()
                raise
        if comm.is_main_process() and (self.checkpointer.folder.path / "metrics.json").exists():
            plot_progress(self.checkpointer.folder.path)
        if self.cfg.TEST.EXPECTED_RESULTS and comm.is_main_process():
            verify_results(self.cfg, self.results)
        return self.results

    def _claim_folder(self) -> None:
        folder = self.checkpointer.folder
        if self._resumed_from is None or self._resumed_from != str(folder.latest()):
            folder.require_unused()
        if self.start_iter < self.max_iter:
            folder.write_text("config.yaml", self.cfg.dump())

    def _divergence_advice(self) -> str:
        latest = self.checkpointer.folder.latest()
        frozen_noise = not self.cfg.MODEL.WEIGHTS and self.cfg.MODEL.RESNETS.NORM == "FrozenBN"
        advice = (
            "Random weights can't train under FrozenBN: give MODEL.WEIGHTS, or set "
            "MODEL.RESNETS.NORM BN and MODEL.BACKBONE.FREEZE_AT 0."
            if frozen_noise
            else f"Lower SOLVER.BASE_LR (now {self.cfg.SOLVER.BASE_LR:g}), lengthen "
            "SOLVER.WARMUP_ITERS or set SOLVER.CLIP_GRADIENTS.ENABLED True."
        )
        kept = f"\n--resume goes on from the last good checkpoint, {latest}." if latest else ""
        return f"Training diverged at step {self.iter + 1}: values are NaN or inf.\n{advice}{kept}"

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        optimizer = super().build_optimizer(cfg, model)
        if cfg.MODEL.DEVICE == "cpu":  # one pass over the weights, where the default makes five
            for group in optimizer.param_groups:
                group.update(fused=True, foreach=False)
        return optimizer

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        ours = filter(None, map(registered_dataset, cfg.DATASETS.TRAIN))
        has_rle = any(
            isinstance(one.mask, dict) and not one.crowd
            for dataset in ours
            for one in dataset.annotations()
        )
        mask_format = "bitmask" if has_rle else cfg.INPUT.MASK_FORMAT
        mapper = Mapper(cfg, is_train=True, instance_mask_format=mask_format)
        in_data, in_model = class_names_of(cfg.DATASETS.TRAIN[0]), model_class_names(cfg)
        if in_data != in_model and sorted(in_data) == sorted(in_model):
            mapper.class_map = [in_model.index(name) for name in in_data]
        return build_detection_train_loader(cfg, mapper=mapper)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Any:
        return build_detection_test_loader(cfg, dataset_name, mapper=Mapper(cfg, is_train=False))

    @classmethod
    def build_evaluator(
        cls, cfg: CfgNode, dataset_name: str, output_folder: str | None = None
    ) -> DatasetEvaluator:
        return Evaluator(cfg, dataset_name, output_folder or results_dir(cfg, dataset_name))

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
        results = super().test(cfg, model, evaluators)
        names = cfg.DATASETS.TEST
        augmented = isinstance(model, GeneralizedRCNNWithTTA)
        for name, scores in ({names[0]: results} if len(names) == 1 else results).items():
            if scores and "bbox" in scores:
                title = short_name(name) + (", with TEST.AUG" if augmented else "")
                logger.info(f"Results on {title}:\n{results_table(scores)}")
        return results

    @classmethod
    def test_with_TTA(cls, cfg: CfgNode, model: nn.Module) -> dict[str, Any]:
        """Evaluate with the scales and flips of ``TEST.AUG``."""
        evaluators = [
            cls.build_evaluator(cfg, name, results_dir(cfg, name, "inference_TTA"))
            for name in cfg.DATASETS.TEST
        ]
        # One at a time: the scales differ in size, and padding would change the result.
        results = cls.test(cfg, GeneralizedRCNNWithTTA(cfg, model, batch_size=1), evaluators)
        return {f"{key}_TTA": value for key, value in results.items()}
