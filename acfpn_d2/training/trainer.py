"""detectron2's DefaultTrainer, with COCO evaluation, checked data and weights, and safe runs."""

import logging
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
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
    default_writers,
    hooks,
)
from detectron2.evaluation import DatasetEvaluator, verify_results
from detectron2.modeling import GeneralizedRCNN, GeneralizedRCNNWithTTA
from detectron2.solver import LRMultiplier
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, EventWriter
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..checkpoint import Weights, load_exactly, load_for_training
from ..data.catalog import is_benchmark
from ..data.embedded import lasting_name
from ..data.loader import Loader
from ..data.overlap import held_out_images, is_training_set
from ..data.samples import Mapper, training_records
from ..data.splits import short_name
from ..data.tile_samples import TileLoader
from ..data.tiling import tile_side
from ..errors import InputError
from ..evaluation.evaluator import Evaluator, InTiles, WithSmallMasks, results_dir, results_table
from ..inference.runtimes import ExportedDetector
from ..logs import log_to_console_by_default
from ..modeling.acfpn import ACFPN
from ..modeling.detectors import ACFPNRCNN
from ..modeling.growing_limits import ROOM, growing_limits
from ..modeling.precision import reduced_dtype
from ..modeling.timm_network import uses_timm
from ..signals import StopRequest, handling_stop_signals
from .budget import KeepTime
from .checkpointer import Checkpointer
from .hooks import EvaluateAndKeepBest, SaveAndStop
from .optimizer import build_optimizer
from .plan import Plan, resolve
from .progress_plot import plot_progress
from .request import Request
from .run_folder import CONFIG, HELD_OUT_LIST, Stamp
from .scores import SCORES, set_aside

logger = logging.getLogger(__name__)


class _InStep:
    """A loader that fails in every process if it fails in one. The others would wait for ever."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.loader)
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                return
            except Exception as error:
                comm.all_gather(str(error) or repr(error))
                raise
            if failures := list(filter(None, comm.all_gather(""))):
                raise InputError(failures[0])
            yield batch


def _without_labels(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key != "annotations"}


class Trainer(DefaultTrainer):
    """Used as ``DefaultTrainer`` is::

        trainer = Trainer(cfg)
        trainer.resume_or_load(resume=False)
        results = trainer.train()

    ``trainer.cfg`` is a copy of ``cfg`` with the device, the data's classes and the settings that
    the weights need. The command line gives its ``Plan`` in place of a config.
    """

    def __init__(self, cfg: CfgNode | Plan) -> None:
        # Not DefaultTrainer's: it gives DDP a GPU's id even on the CPU, and fixes the checkpointer.
        TrainerBase.__init__(self)
        log_to_console_by_default()
        # Whether to resume is said later, but a folder that holds a run can only be resumed.
        plan = cfg if isinstance(cfg, Plan) else resolve(Request(cfg, resume=True))
        self._unloaded: Plan | None = plan
        was_open = isinstance(cfg, CfgNode) and not cfg.is_frozen()
        cfg = plan.cfg.clone()
        if was_open:
            cfg.defrost()

        model = self.build_model(cfg)
        optimizer = self.build_optimizer(cfg, model)
        placement = {"device_ids": None} if cfg.MODEL.DEVICE == "cpu" else {}
        model = create_ddp_model(model, broadcast_buffers=False, **placement)
        half = reduced_dtype(cfg.MODEL.PRECISION, cfg.MODEL.DEVICE) == torch.float16
        loop = AMPTrainer if cfg.SOLVER.AMP.ENABLED or half else SimpleTrainer
        loader = self.build_train_loader(cfg)
        loader = _InStep(loader) if comm.get_world_size() > 1 else loader
        self._trainer = loop(model, loader, optimizer)
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.checkpointer = Checkpointer(model, replace(plan, cfg=cfg), trainer=weakref.proxy(self))
        self.cfg = cfg
        self.start_iter = 0
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.results: dict[str, Any] = {}
        self._resumed_among: frozenset[Stamp] = frozenset()
        self._stop = StopRequest()
        self._clock = KeepTime(plan.started)
        self._saver = SaveAndStop(self._stop)
        self.register_hooks(self.build_hooks())

    def build_hooks(self) -> list[HookBase]:
        built: list[HookBase] = []
        for hook in super().build_hooks():
            if isinstance(hook, hooks.EvalHook):
                scorer = EvaluateAndKeepBest(self.cfg.TEST.EVAL_PERIOD, self._stop)
                built += [self._clock, self._saver, scorer]
            elif not isinstance(hook, hooks.PeriodicCheckpointer):
                built.append(hook)
        return built

    def build_writers(self) -> list[EventWriter]:
        # A budget's length is not known yet, and the log's times to go would be wrong.
        return default_writers(
            self.cfg.OUTPUT_DIR, None if self.cfg.SOLVER.MINUTES else self.max_iter
        )

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on from ``OUTPUT_DIR``'s latest checkpoint if asked to, or load ``MODEL.WEIGHTS``."""
        folder = self.checkpointer.folder
        if not resume:
            folder.require_unused()
        plan, self._unloaded = self._unloaded, None
        if plan is None or plan.checkpoints != folder.checkpoints() or plan.cfg != self.cfg:
            plan = resolve(Request(self.cfg, resume=True))
        if len(set(comm.all_gather(plan.first_step))) > 1:
            raise InputError(f"To resume, every machine needs the checkpoints in {folder.path}.")
        if resume and not plan.first_step:
            logger.info(f"{folder.path} has no checkpoint yet, so the run starts at step 1")
        if plan.weights is None:
            logger.info("Weights: none, so the whole model starts fresh")
        elif plan.first_step:
            self._resume(plan, plan.weights)
        else:
            load_for_training(self.checkpointer.model, plan.weights, plan.classes)

    def _resume(self, plan: Plan, checkpoint: Weights) -> None:
        load_exactly(self.checkpointer.model, checkpoint)
        self.load_state_dict(checkpoint.extras["trainer"])
        self.start_iter, self._resumed_among = plan.first_step, plan.checkpoints
        steps = f"after step {self.start_iter} of {self.max_iter}"
        logger.info(f"Resuming from {checkpoint.source}, {steps}")
        if plan.changes:
            logger.info(f"  changed: {', '.join(plan.changes)}")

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
        self._advance_scheduler()

    def follow_schedule(self) -> None:
        """After a step: go on under the schedule that the config has now."""
        self.max_iter = self.cfg.SOLVER.MAX_ITER
        for group in self.optimizer.param_groups:
            group["lr"] = group.get("initial_lr", group["lr"])
        self.scheduler = self.build_lr_scheduler(self.cfg, self.optimizer)
        self._advance_scheduler()
        if isinstance(backbone := getattr(self.checkpointer.model, "backbone", None), ACFPN):
            backbone.ramp_steps = max(self.cfg.SOLVER.WARMUP_ITERS, 1)

    def _advance_scheduler(self) -> None:
        if isinstance(self.scheduler, LRMultiplier):  # its rate depends on the step alone
            self.scheduler.last_epoch = self.iter
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self.scheduler.last_epoch, self.iter + 1):
                self.scheduler.step()

    def train(self) -> dict[str, Any]:
        """Train to ``SOLVER.MAX_ITER``, and return the last evaluation's results.

        SIGTERM, SIGHUP and Ctrl-C save the run and raise ``SystemExit``. An error saves it too.
        """
        folder = self.checkpointer.folder
        with ExitStack() as stack:
            stack.enter_context(folder.naming_write_errors())
            if comm.is_main_process():
                stack.enter_context(folder.lock())
                self._claim_folder()
            stack.enter_context(handling_stop_signals(self._stop))
            try:
                self._take_steps()
            except FloatingPointError as error:
                raise InputError(self._divergence_advice()) from error
            except Exception:
                self._saver.rescue()
                if self._stop.number:  # the signal has reached the loader's workers too
                    self._stop.exit()
                self._say_where_saved("")
                raise
            finally:
                if self._stop.number:
                    self._say_where_saved(f"{self._stop.name}: ")
            if comm.is_main_process() and (folder.path / "metrics.json").exists():
                plot_progress(folder.path)
        if self.cfg.TEST.EXPECTED_RESULTS and comm.is_main_process():
            verify_results(self.cfg, self.results)
        return self.results

    def _take_steps(self) -> None:
        """``TrainerBase.train``, to an end that may move."""
        self.iter = self.start_iter
        with EventStorage(self.start_iter) as self.storage:
            try:
                self.before_train()
                while self.iter < self.max_iter:
                    self.before_step()
                    self.run_step()
                    self.after_step()
                    self.iter += 1
            except Exception:
                logger.debug("Exception during training:", exc_info=True)
                raise
            finally:
                self.after_train()

    def _say_where_saved(self, cause: str) -> None:
        if latest := self.checkpointer.folder.latest():
            saved = f"Stopped after step {latest.steps_done}, saved as {latest.source}"
            logger.info(f"{cause}{saved}. Go on with --resume.")

    def _claim_folder(self) -> None:
        folder = self.checkpointer.folder
        if self._resumed_among != folder.checkpoints():
            folder.require_unused()
        folder.remove_partial_files()
        if self.start_iter < self.max_iter:
            folder.write_text(CONFIG, self.cfg.dump())
            if held_out := sorted(map(lasting_name, held_out_images(self.cfg))):
                folder.write_text(HELD_OUT_LIST, "".join(f"{path}\n" for path in held_out))

    def _divergence_advice(self) -> str:
        latest = self.checkpointer.folder.latest()
        model = self.cfg.MODEL
        frozen_noise = (
            not (model.WEIGHTS or uses_timm(self.cfg)) and model.RESNETS.NORM == "FrozenBN"
        )
        advice = (
            "Random weights can't train under FrozenBN: give MODEL.WEIGHTS, or set "
            "MODEL.RESNETS.NORM BN and MODEL.BACKBONE.FREEZE_AT 0."
            if frozen_noise
            else f"Lower SOLVER.BASE_LR (now {self.cfg.SOLVER.BASE_LR:g}), lengthen "
            "SOLVER.WARMUP_ITERS or set SOLVER.CLIP_GRADIENTS.ENABLED True."
        )
        kept = latest and f"\n--resume goes on from the last good checkpoint, {latest.source}."
        cause = f"Training diverged at step {self.iter + 1}: values are NaN or inf."
        return f"{cause}\n{advice}{kept or ''}"

    @classmethod
    def trained_model(cls, cfg: CfgNode, weights: Weights) -> nn.Module:
        logger.info(f"Evaluating {weights.source}")
        if weights.exported:
            return ExportedDetector(cfg, weights.exported)
        model = cls.build_model(cfg)
        load_exactly(model, weights)
        return model

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        if tile_side(cfg):
            return TileLoader(cfg)
        build = partial(build_detection_train_loader, cfg, dataset=training_records(cfg))
        return Loader(build, Mapper(cfg, is_train=True))

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Any:
        build = partial(build_detection_test_loader, cfg, dataset_name)
        # With tiles, the model reads the photo: those waiting in a loader could take gigabytes.
        return Loader(build, _without_labels if tile_side(cfg) else Mapper(cfg, is_train=False))

    @classmethod
    def build_evaluator(
        cls, cfg: CfgNode, dataset_name: str, output_folder: str | None = None
    ) -> DatasetEvaluator:
        return Evaluator(cfg, dataset_name, output_folder or results_dir(cfg, dataset_name))

    @staticmethod
    @contextmanager
    def scoring(cfg: CfgNode, model: nn.Module, evaluators: list[Any]) -> Iterator[nn.Module]:
        """The model as it is run for these evaluators."""
        detector = model.module if isinstance(model, DistributedDataParallel) else model
        # Other people's evaluators and detectors may need the outputs of a plain call.
        all_ours = all(type(one) is Evaluator for one in evaluators)
        if tile_side(cfg):
            model = InTiles(detector, cfg, small_masks=all_ours)
        elif all_ours and type(detector) in (ACFPNRCNN, GeneralizedRCNN, ExportedDetector):
            model = WithSmallMasks(detector)
        has_benchmark = any(map(is_benchmark, cfg.DATASETS.TEST))
        with growing_limits(
            detector, ROOM if has_benchmark else cfg.TEST.get("FIXED_LIMITS", ROOM)
        ):
            yield model

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module, evaluators: Any = None) -> dict[str, Any]:
        names = cfg.DATASETS.TEST
        if isinstance(evaluators, DatasetEvaluator):
            evaluators = [evaluators]
        elif evaluators is None:
            if comm.is_main_process() and Path(cfg.OUTPUT_DIR, SCORES).exists():
                set_aside(Path(cfg.OUTPUT_DIR))
            evaluators = [cls.build_evaluator(cfg, name) for name in names]
        with cls.scoring(cfg, model, evaluators) as scored:
            results = super().test(cfg, scored, evaluators)
        augmented = isinstance(model, GeneralizedRCNNWithTTA)
        for name, scores in ({names[0]: results} if len(names) == 1 else results).items():
            if scores and "bbox" in scores:
                title = short_name(name) + (
                    ", the training set" if is_training_set(cfg, name) else ""
                )
                title += ", with TEST.AUG" if augmented else ""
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
