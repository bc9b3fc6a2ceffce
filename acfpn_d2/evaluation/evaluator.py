"""COCO's metrics, with the model's classes matched to the dataset's by name."""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from tabulate import tabulate
from torch import nn

from ..data.catalog import classes_of, model_classes, registered_dataset, scored_ids
from ..data.images import as_photo
from ..data.splits import check_test_set, short_name
from ..inference import Detections
from ..inference.tiles import detect_in_tiles
from ..modeling.detectors import head_setting
from ..paths import atomic_write
from .outcome import Outcome
from .scoring import score

logger = logging.getLogger(__name__)

RESULTS_FILE = "coco_instances_results.json"
_METRICS = ["AP", "AP50", "AP75", "APs", "APm", "APl"]
_CLASSES_SHOWN = 20

_Row = dict[str, Any]
_outcomes: ContextVar[dict[str, Outcome] | None] = ContextVar("outcomes", default=None)


@contextmanager
def collecting_outcomes() -> Iterator[dict[str, Outcome]]:
    """By dataset, what each ``Evaluator`` in the block finds, however a subclass has wrapped it.

    detectron2 passes on an evaluator's scores alone.
    """
    token = _outcomes.set(outcomes := dict[str, Outcome]())
    try:
        yield outcomes
    finally:
        _outcomes.reset(token)


class WithSmallMasks(nn.Module):
    """A detector whose outputs are ``Detections``, for an ``Evaluator``."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = model.training  # detectron2 restores this mode after an evaluation

    def forward(self, samples: list[dict[str, Any]]) -> list[Detections]:
        return [Detections.found_by(self.model, sample) for sample in samples]


class InTiles(WithSmallMasks):
    """A detector that reads each sample's file and works through its tiles.

    Args:
        small_masks: False gives a detector's own kind of outputs, for other people's evaluators.
    """

    def __init__(self, model: nn.Module, cfg: CfgNode, small_masks: bool) -> None:
        super().__init__(model)
        self.cfg, self.small_masks = cfg, small_masks

    def forward(self, samples: list[dict[str, Any]]) -> list[Any]:
        photos = (as_photo(one["file_name"], self.cfg.INPUT.KEEP_CONTRAST) for one in samples)
        found = [detect_in_tiles(self.model, self.cfg, photo) for photo in photos]
        return found if self.small_masks else [{"instances": one.instances()} for one in found]


class Evaluator(COCOEvaluator):
    """``COCOEvaluator`` on faster scoring, for a model with the config's classes."""

    def __init__(self, cfg: CfgNode, dataset_name: str, output_dir: str) -> None:
        model, self._classes = model_classes(cfg), classes_of(dataset_name)
        check_test_set(cfg, dataset_name, model)
        tasks = {"bbox": True, "segm": cfg.MODEL.MASK_ON, "keypoints": cfg.MODEL.KEYPOINT_ON}
        metadata = MetadataCatalog.get(dataset_name)
        has_file = hasattr(metadata, "json_file")
        # Labels without a file are converted to one, and a copy that was kept would go stale.
        with tempfile.TemporaryDirectory() as scratch:
            super().__init__(
                dataset_name,
                tasks=tuple(task for task, on in tasks.items() if on),
                output_dir=scratch,
                max_dets_per_image=max(cfg.TEST.DETECTIONS_PER_IMAGE, 100),
                kpt_oks_sigmas=cfg.TEST.KEYPOINT_OKS_SIGMAS,
            )
        if not has_file:
            del metadata.json_file
        self._output_dir, self._name = output_dir, dataset_name
        self._lowest = head_setting(cfg, "SCORE_THRESH_TEST")
        self._indices = (model or self._classes).indices_in(self._classes)

    def process(self, inputs: list[dict[str, Any]], outputs: list[Any]) -> None:
        """Each output is a model's own, or ``Detections``."""
        for sample, output in zip(inputs, outputs, strict=True):
            if isinstance(output, Detections):
                rows = list(output.rows(sample["image_id"]))
            else:
                rows = instances_to_coco_json(output["instances"].to("cpu"), sample["image_id"])
            for row in rows:
                row["category_id"] = self._indices[row["category_id"]]
            # A class that the dataset doesn't list has no id there, and bears on no score.
            listed = [row for row in rows if row["category_id"] is not None]
            self._predictions.append({"image_id": sample["image_id"], "instances": listed})

    def _eval_predictions(self, predictions: list[dict[str, Any]], img_ids: Any = None) -> None:
        rows = [row for image in predictions for row in image["instances"]]
        file = self._save(rows)
        if not self._do_evaluation:
            logger.info(f"There are no labels to score. The detections are in {file}")
            return
        ids = scored_ids(self._name)
        rows = [{**row, "category_id": ids[row["category_id"]]} for row in rows]
        most = max(self._max_dets_per_image[-1], *(len(one["instances"]) for one in predictions))
        options = most, self._kpt_oks_sigmas, img_ids
        categories = [{"id": i, "name": n} for i, n in zip(ids, self._classes.names, strict=True)]
        truth = self._coco_api.dataset | {"categories": categories}
        scored = {task: score(truth, rows, task, *options) for task in sorted(self._tasks)}
        for task, scores in scored.items():
            self._results[task] = self._derive_coco_results(scores, task, self._classes.names)
        if (outcomes := _outcomes.get()) is not None and scored["bbox"].matches.counted.any():
            results = dict(self._results)
            outcomes[self._name] = Outcome.of(
                self._name, truth, rows, self._lowest, scored, results
            )

    def _save(self, rows: list[_Row]) -> Path:
        """With the label file's own ids."""
        dataset = registered_dataset(self._name)
        image_ids = dataset.own_image_ids if dataset else {}

        def with_own_ids(row: _Row) -> _Row:
            image_id = image_ids.get(row["image_id"], row["image_id"])
            return row | {
                "image_id": image_id,
                "category_id": self._classes.id_of(row["category_id"]),
            }

        with atomic_write(path := Path(self._output_dir, RESULTS_FILE)) as file:
            file.write(json.dumps(list(map(with_own_ids, rows))).encode())
        return path


def results_dir(cfg: CfgNode, dataset_name: str, folder: str = "inference") -> str:
    path = Path(cfg.OUTPUT_DIR, folder)
    names = list(cfg.DATASETS.TEST)
    if len(names) > 1 and dataset_name in names:
        path /= f"{names.index(dataset_name)}_{short_name(dataset_name)}"
    return str(path)


def results_table(results: dict[str, dict[str, float]]) -> str:
    """One dataset's results: a row for each task, and the classes' AP if they are few."""
    classes = [key for key in next(iter(results.values())) if key.startswith("AP-")]
    table = tabulate(
        [[task, *map(scores.get, _METRICS)] for task, scores in results.items()],
        ["", *_METRICS],
        floatfmt=".2f",
    )
    if 0 < len(classes) <= _CLASSES_SHOWN:
        rows = [[key[3:], *(scores.get(key) for scores in results.values())] for key in classes]
        headers = ["class", *(f"{task} AP" for task in results)]
        table += "\n\n" + tabulate(rows, headers, floatfmt=".2f", disable_numparse=[0])
    return table


def main_score(cfg: CfgNode, results: dict[str, Any]) -> float:
    """Keypoint AP, else mask AP, else box AP, on the first test set. NaN if there is none."""
    if len(cfg.DATASETS.TEST) > 1:
        results = results[cfg.DATASETS.TEST[0]]
    task = "keypoints" if cfg.MODEL.KEYPOINT_ON else "segm" if cfg.MODEL.MASK_ON else "bbox"
    return results.get(task, {}).get("AP", float("nan"))
