"""From a checkpoint and an image to detections."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import torch
from detectron2.config import CfgNode
from detectron2.data import transforms
from detectron2.data.detection_utils import convert_PIL_to_numpy
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.modeling import GeneralizedRCNN, build_model, detector_postprocess
from detectron2.structures import Instances
from PIL import Image
from torch import Tensor, nn

from ..config import assign, default_config, require_known
from ..data.images import ImageSource, as_photo
from ..errors import InputError
from ..modeling import ACFPN
from ..modeling.attention_maps import attention_maps
from ..modeling.detectors import head_key, head_setting
from .datasets import class_ids_of_checkpoint
from .loading import load_exactly
from .prepare import prepare_prediction
from .weights import read_weights

_MASK_BYTES_AT_ONCE = 2**27


class Predictor:
    """A trained detector, called with an image or a list of them::

        predictor = Predictor.from_checkpoint("output/mine/model_final.pth", threshold=0.5)
        instances = predictor("photo.jpg")

    An image is a path, a PIL image, or a uint8 array in BGR order. Each is run alone, so its result
    never depends on the others.

    Attributes:
        class_names: by ``instances.pred_classes``.
        class_ids: the classes' ids in the training set, or None if the checkpoint lacks them.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, class_ids: list[Any] | None = None) -> None:
        self.cfg, self.model = cfg, model.eval()
        self.class_names = list(cfg.MODEL.CLASS_NAMES)
        self.class_ids = class_ids

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str],
        *,
        threshold: float | None = None,
        device: str | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> "Predictor":
        """
        Args:
            threshold: the lowest score to keep. By default, that of the run's evaluation.
            device: by default a GPU, if there is one.
            settings: other keys to change, such as ``{"INPUT.MIN_SIZE_TEST": 640}``.
        """
        if threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"The threshold is {threshold}, but must be from 0 to 1.")
        given = {**(settings or {}), **({"MODEL.DEVICE": str(device)} if device else {})}
        cfg = default_config()
        require_known(cfg, given)
        assign(cfg, given)
        weights = read_weights(os.fspath(path), "The checkpoint")
        prepare_prediction(cfg, weights, pinned=given)
        if threshold is not None:
            assign(cfg, {head_key(cfg, "SCORE_THRESH_TEST"): threshold})
        model = build_model(cfg)
        load_exactly(model, weights)
        if not cfg.MODEL.CLASS_NAMES:  # its dataset named none
            cfg.MODEL.CLASS_NAMES = list(map(str, range(head_setting(cfg, "NUM_CLASSES"))))
        return cls(cfg, model, class_ids_of_checkpoint(weights))

    @overload
    def __call__(self, images: ImageSource) -> Instances: ...
    @overload
    def __call__(self, images: Sequence[ImageSource]) -> list[Instances]: ...

    def __call__(self, images: Any) -> Any:
        """``Instances`` in the image's own pixels, on the CPU, best score first."""
        if isinstance(images, list | tuple):
            return [self._predict(image) for image in images]
        return self._predict(images)

    def _predict(self, image: ImageSource) -> Instances:
        photo = as_photo(image)
        found = self.detect(self.prepare(photo))
        return detector_postprocess(found, photo.height, photo.width).to("cpu")

    def attention(self, image: ImageSource) -> dict[str, Tensor]:
        """The maps of the paper's Figure 6, each covering the image at the model's input size."""
        return self.maps(self.prepare(as_photo(image)))

    # The stages of a call, which `acfpn predict` runs in separate threads.

    def prepare(self, photo: Image.Image) -> dict[str, Any]:
        """The model's input, resized as in evaluation."""
        pixels = convert_PIL_to_numpy(photo, self.cfg.INPUT.FORMAT)
        limits = self.cfg.INPUT.MIN_SIZE_TEST, self.cfg.INPUT.MAX_SIZE_TEST
        if limits[0]:
            size = transforms.ResizeShortestEdge.get_output_shape(*pixels.shape[:2], *limits)
            size = [max(side, 1) for side in size]
            pixels = transforms.ResizeTransform(*pixels.shape[:2], *size).apply_image(pixels)
        image = torch.from_numpy(pixels.transpose(2, 0, 1).copy())
        return {"image": image, "height": photo.height, "width": photo.width}

    @torch.no_grad()
    def detect(self, prepared: dict[str, Any]) -> Instances:
        """Detections for ``detector_postprocess``: the masks are still small."""
        if isinstance(self.model, GeneralizedRCNN):
            return self.model.inference([prepared], do_postprocess=False)[0]
        return self.model([prepared])[0]["instances"]

    def rows(self, found: Instances, photo: Image.Image) -> Iterator[dict[str, Any]]:
        """COCO results. A large photo's masks are pasted a few at a time."""
        step = max(_MASK_BYTES_AT_ONCE // (photo.height * photo.width), 1)
        for start in range(0, len(found), step):
            some = found[torch.arange(start, min(start + step, len(found)))]
            some = detector_postprocess(some, photo.height, photo.width).to("cpu")
            for row in instances_to_coco_json(some, None):
                index = row["category_id"]
                row["category_id"] = self.class_ids[index] if self.class_ids else index + 1
                yield {**row, "category_name": self.class_names[index]}

    def require_context(self) -> ACFPN:
        if not isinstance(backbone := self.model.backbone, ACFPN):
            raise InputError(
                f"The checkpoint's backbone, {self.cfg.MODEL.BACKBONE.NAME}, has no context module "
                "and so no attention to show."
            )
        return backbone

    @torch.no_grad()
    def maps(self, prepared: dict[str, Any]) -> dict[str, Tensor]:
        model: Any = self.model
        maps = attention_maps(self.require_context(), model.preprocess_image([prepared]).tensor)
        height, width = prepared["image"].shape[1:]
        return {name: values[0, :height, :width].cpu() for name, values in maps.items()}
