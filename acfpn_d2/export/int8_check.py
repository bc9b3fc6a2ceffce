"""``--int8 DATA``: the images that calibrate an 8-bit model, and what it loses on them."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog
from tabulate import tabulate
from torchvision.ops import box_iou

from ..checkpoint import Weights
from ..data.findings import progress_bar
from ..data.formats import has_labels
from ..data.images import as_photo
from ..data.tiling import tile_side, tiles_over
from ..errors import InputError
from ..evaluation.analysis import TASK_NAMES
from ..inference import Detections, Predictor
from ..inference.media import find_sources
from ..inference.runtimes import as_graph_input
from ..inference.tiles import tile_sample
from ..modeling.detectors import head_key, head_setting
from ..paths import absolute
from ..training import Request, Trainer
from ..training.plan import resolve

logger = logging.getLogger(__name__)

_CALIBRATION_IMAGES = 32
_USUAL_LOSS = 1.0  # AP
_SHARE_FOR_AN_AP = 0.1  # without labels: the detections that may be lost in place of one AP
_LOWEST_SCORE = 0.05


@dataclass
class Int8Check:
    """
    Attributes:
        reference: the checkpoint, at a threshold low enough for scoring.
        records: each image's ``file_name`` and, with labels, its ``image_id``.
        scoring: the config that scores them, if they have labels.
        threshold: the one that the file is exported with.
    """

    reference: Predictor
    records: Sequence[dict[str, Any]]
    scoring: CfgNode | None
    threshold: float
    max_loss: float

    @classmethod
    def on(
        cls,
        data: str | os.PathLike[str],
        predictor: Predictor,
        weights: Weights,
        options: Mapping[str, Any],
        max_loss: float | None,
    ) -> "Int8Check":
        """``options`` are those that gave ``predictor``."""
        settings = dict(options.get("settings") or {})
        settings.pop(head_key(predictor.cfg, "SCORE_THRESH_TEST"), None)
        settings |= {} if options.get("tile") is None else {"INPUT.TILE": options["tile"]}
        path, scoring = absolute(data), None
        if path.is_dir() and not has_labels(path):
            sources = find_sources([str(path)], [])
            records = _spread([{"file_name": one.path} for one in sources if not one.is_video])
            lowest = min(predictor.threshold / 2, _LOWEST_SCORE)
        else:
            typed = {"MODEL.WEIGHTS": weights.source, "DATASETS.TEST": [str(path)], **settings}
            typed |= {"MODEL.DEVICE": "cpu", "DATASETS.TEST_IMAGES": ""}
            config, imports = options.get("config", ""), options.get("imports", ())
            scoring = resolve(Request(config, typed, imports, eval_only=True)).cfg
            records = DatasetCatalog.get(scoring.DATASETS.TEST[0])
            lowest = head_setting(scoring, "SCORE_THRESH_TEST")
            if not any(record["annotations"] for record in records):
                records, scoring = _spread(records), None
        if not records:
            raise InputError(f"{path} holds no images to calibrate on.")
        own: dict[str, Any] = {**options, "threshold": lowest, "settings": settings, "tile": None}
        reference = Predictor.from_checkpoint(weights, device="cpu", **own)
        allowed = _USUAL_LOSS if max_loss is None else max_loss
        return cls(reference, records, scoring, predictor.threshold, allowed)

    def calibration_inputs(self) -> Iterator[tuple[np.ndarray, float, list[int]]]:
        """For a ``Session``: whole images, or some tiles of each."""
        model, records, rng = self.reference, _spread(self.records), np.random.default_rng(0)
        cfg = model.cfg
        for record in progress_bar(records, desc="Calibrating"):
            photo = as_photo(record["file_name"], cfg.INPUT.KEEP_CONTRAST)
            if tile_side(cfg):
                tiles = tiles_over(photo.height, photo.width, tile_side(cfg))
                chosen = rng.permutation(len(tiles))[: 2 * _CALIBRATION_IMAGES // len(records)]
                samples = [tile_sample(cfg, photo, tiles[index]) for index in chosen]
            else:
                samples = [model.prepare(photo)]
            for image in (sample["image"] for sample in samples):
                pixels = as_graph_input(image, cfg.INPUT.FORMAT == "RGB")
                yield pixels, model.threshold, sorted(image.shape[1:])

    def require_accuracy(self, file: Path) -> None:
        rounded = Predictor.from_checkpoint(file, device="cpu", threshold=self.reference.threshold)
        found, seconds = zip(*map(self._run, (self.reference, rounded)), strict=True)
        columns: dict[str, list[float]]
        if self.scoring is None:
            kept, count = self._kept(*found)
            columns = {f"detections above {self.threshold:g}": [count, kept]}
            loss = (1 - kept / count) / _SHARE_FOR_AN_AP
            cause = f"miss {count - kept:,} of the checkpoint's {count:,} detections"
        else:
            before, after = (self._scores(self.scoring, own) for own in found)
            columns = {TASK_NAMES[task]: [before[task], after[task]] for task in before}
            loss = max(before[task] - after[task] for task in before)
            cause = f"lose {loss:.2f} AP, which is more than {self.max_loss:g}"
        columns |= {"ms an image": [1e3 * x for x in seconds]}
        columns |= {"speed": [seconds[0] / x for x in seconds]}
        table = tabulate({"": ["checkpoint", "8 bits"], **columns}, "keys", floatfmt=".2f")
        unlabelled = "" if self.scoring else " With no labels, the AP is not known."
        logger.info(f"On {len(self.records):,} images, on the CPU.{unlabelled}\n{table}")
        if not loss <= self.max_loss:
            raise InputError(
                f"8 bits {cause}, so no file was written. Leave out --int8, or accept the loss "
                f"with --max-ap-loss {np.ceil(10 * loss) / 10:g}."
            )

    def _run(self, model: Predictor) -> tuple[list[Detections], float]:
        """Each image's detections, and the median of their times."""
        found, times = [], []
        if len(self.records) < 3:  # or the first call, which is slow, would be the median
            model.coco_results(self.records[0]["file_name"])
        for record in progress_bar(self.records, desc="Checking"):
            photo = as_photo(record["file_name"], model.cfg.INPUT.KEEP_CONTRAST)
            start = perf_counter()
            found.append(model.detect(model.prepare(photo)))
            times.append(perf_counter() - start)
            found[-1].others.pop("pred_keypoint_heatmaps", None)  # type: ignore[attr-defined]
        return found, float(np.median(times))

    def _scores(self, cfg: CfgNode, found: list[Detections]) -> dict[str, float]:
        with tempfile.TemporaryDirectory() as scratch:
            evaluator = Trainer.build_evaluator(cfg, cfg.DATASETS.TEST[0], scratch)
            evaluator.reset()
            evaluator.process(self.records, found)
            return {task: scores["AP"] for task, scores in evaluator.evaluate().items()}

    def _kept(self, expected: list[Detections], actual: list[Detections]) -> tuple[int, int]:
        """Of the checkpoint's detections. A score near the threshold may fall to either side."""
        kept = count = 0
        for ours, theirs in zip(expected, actual, strict=True):
            ours = ours[ours.scores > self.threshold]
            theirs = theirs[theirs.scores > self.threshold / 2]
            same = (box_iou(ours.boxes, theirs.boxes) > 0.5) & (
                ours.classes[:, None] == theirs.classes
            )
            kept, count = kept + int(same.any(dim=1).sum()), count + len(ours)
        if not count:
            raise InputError(
                f"The checkpoint finds nothing above {self.threshold:g} in the images of --int8, "
                "so they can't calibrate it. Give images of its usual kind."
            )
        return kept, count


def _spread(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Some from all over the set, whose neighbours may be alike."""
    places = np.linspace(0, len(records) - 1, min(len(records), _CALIBRATION_IMAGES))
    return [records[round(place)] for place in places]
