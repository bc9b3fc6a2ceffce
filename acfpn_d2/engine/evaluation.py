"""COCO's metrics, with the model's classes matched to the dataset's by name."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from tabulate import tabulate

from ..data import registered_dataset
from .datasets import check_test_set, model_class_names, short_name
from .scoring import score

logger = logging.getLogger(__name__)

_RESULTS_FILE = "coco_instances_results.json"
_METRICS = ["AP", "AP50", "AP75", "APs", "APm", "APl"]
_CLASSES_SHOWN = 20


class Evaluator(COCOEvaluator):
    """``COCOEvaluator`` on faster scoring, for a model with the config's classes."""

    def __init__(self, cfg: CfgNode, dataset_name: str, output_dir: str) -> None:
        model_classes = model_class_names(cfg)
        check_test_set(cfg, dataset_name, model_classes)
        tasks = {"bbox": True, "segm": cfg.MODEL.MASK_ON, "keypoints": cfg.MODEL.KEYPOINT_ON}
        super().__init__(
            dataset_name,
            tasks=tuple(task for task, on in tasks.items() if on),
            output_dir=output_dir,
            max_dets_per_image=max(cfg.TEST.DETECTIONS_PER_IMAGE, 100),
            kpt_oks_sigmas=cfg.TEST.KEYPOINT_OKS_SIGMAS,
        )
        self._do_evaluation: bool
        self._dataset = registered_dataset(dataset_name)
        self._results_file = Path(output_dir, _RESULTS_FILE)
        own_classes = MetadataCatalog.get(dataset_name).thing_classes
        index = {name: i for i, name in enumerate(own_classes)}
        self._class_map = None
        if model_classes and model_classes != list(own_classes):
            self._class_map = torch.tensor([index.get(name, -1) for name in model_classes])

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        super().process(inputs, [self._in_dataset_classes(output) for output in outputs])

    def _in_dataset_classes(self, output: dict[str, Any]) -> dict[str, Any]:
        if self._class_map is None:
            return output
        instances = output["instances"].to("cpu")  # a copy, so the caller's keeps its classes
        instances.pred_classes = self._class_map[instances.pred_classes]
        # A class that the dataset doesn't list has no id there, and bears on no score.
        return {**output, "instances": instances[instances.pred_classes >= 0]}

    def _eval_predictions(self, predictions: list[dict[str, Any]], img_ids: Any = None) -> None:
        # The stock method gives the rows the dataset's ids and saves them. Its scoring is skipped.
        has_labels, self._do_evaluation = self._do_evaluation, False
        try:
            super()._eval_predictions(predictions, img_ids)
        finally:
            self._do_evaluation = has_labels
        self._restore_own_ids()
        if not has_labels:
            logger.info(f"There are no labels to score. The detections are in {self._results_file}")
            return
        rows = [row for image in predictions for row in image["instances"]]
        options = self._max_dets_per_image[-1], self._kpt_oks_sigmas, img_ids
        for task in sorted(self._tasks):
            scores = score(self._coco_api.dataset, rows, task, *options) if rows else None
            self._results[task] = self._derive_coco_results(
                scores, task, self._metadata.thing_classes
            )

    def _restore_own_ids(self) -> None:
        if self._dataset is None:
            return
        own = {
            "image_id": self._dataset.own_image_ids,
            "category_id": self._dataset.own_category_ids,
        }
        if any(own.values()):
            rows = json.loads(self._results_file.read_bytes())
            for row in rows:
                row.update({key: ids[row[key]] for key, ids in own.items() if ids})
            self._results_file.write_text(json.dumps(rows))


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
