"""From a checkpoint and an image to detections."""

import logging
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, overload

import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import convert_PIL_to_numpy
from detectron2.modeling import build_model
from detectron2.structures import Instances
from PIL import Image
from torch import Tensor, nn

from ..checkpoint import Weights, load_exactly, read_weights
from ..checkpoint.adoption import adopt
from ..config import Config, Draft, flatten
from ..config.roles import MACHINE, Use, role_of
from ..config.values import each_once
from ..data.catalog import model_classes
from ..data.classes import Classes
from ..data.images import ImageSource, as_photo, read_pages
from ..data.resize import InferenceResize, unusual_shrinking
from ..data.samples import as_tensor
from ..data.tiling import tile_side
from ..errors import InputError
from ..limits import memory_bytes
from ..modeling.acfpn import ACFPN
from ..modeling.attention_maps import attention_maps
from ..modeling.detectors import head_key, head_setting
from ..modeling.growing_limits import growing_limits
from .detections import Detections
from .runtimes import ExportedDetector
from .tiles import detect_in_tiles

logger = logging.getLogger(__name__)

USUAL_THRESHOLD = 0.5


class Predictor:
    """A trained detector, called with an image or a list of them::

        predictor = Predictor.from_checkpoint("output/mine/model_final.pth", threshold=0.5)
        instances = predictor("photo.jpg")

    An image is a path, a PIL image, or a uint8 array in BGR order. Each is run alone, so its result
    never depends on the others.

    Attributes:
        threshold: the score that a detection must pass.
        class_names: by ``instances.pred_classes``.
        class_ids: the classes' ids in the training set, or None if the checkpoint lacks them.
        keypoint_names: by ``instances.pred_keypoints``' second axis; empty if they are not known.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, classes: Classes) -> None:
        self.cfg, self.model, self.classes = cfg, model.eval(), classes
        self.threshold: float = head_setting(cfg, "SCORE_THRESH_TEST")
        self.class_names = list(classes.names)
        self.class_ids = list(classes.ids) if classes.ids else None
        self.keypoint_names = list(cfg.MODEL.get("KEYPOINT_NAMES", ()))
        self._resize, self._has_warned = InferenceResize(cfg), False

    @classmethod
    def from_checkpoint(
        cls,
        path: str | os.PathLike[str] | Weights,
        *,
        threshold: float | Literal["best"] | None = None,
        tile: int | None = None,
        device: str | None = None,
        settings: Mapping[str, Any] | None = None,
        config: Config = "",
        imports: Sequence[str] = (),
    ) -> "Predictor":
        """
        Args:
            path: a checkpoint, or a file that ``acfpn export`` wrote.
            threshold: the lowest score to keep. By default, that of the run's evaluation.
                "best": that of the best F1 in its validation, or 0.5, unless ``settings`` have one.
            tile: the side of the tiles, in an image's pixels, or 0. By default, as it was trained.
            device: by default a GPU, if there is one.
            settings: other keys to change, such as ``{"INPUT.MIN_SIZE_TEST": 640}``.
            config: a file, a name or a ``CfgNode``, for a checkpoint of another trainer.
            imports: modules to import first, as with ``--import``.
        """
        typed = list((settings or {}).items())
        typed += [("MODEL.DEVICE", str(device))] if device else []
        typed += [] if tile is None else [("INPUT.TILE", tile)]
        draft = Draft(config, imports)
        if not isinstance(weights := path, Weights):
            weights = read_weights(os.fspath(weights), "The checkpoint")
        adopt(draft, weights, each_once(typed), Use.PREDICTING)
        key = head_key(draft.cfg, "SCORE_THRESH_TEST")
        if threshold == "best":
            threshold = None if key in dict(typed) else _best_threshold(weights)
        if threshold is not None:
            if key in dict(typed):
                raise InputError(f"{key} and the threshold are one setting. Give one of them.")
            draft.put_typed({key: threshold})
        if not 0 <= (lowest := head_setting(draft.cfg, "SCORE_THRESH_TEST")) <= 1:
            raise InputError(f"The threshold is {lowest}, but must be from 0 to 1.")
        if weights.exported:
            model: nn.Module = ExportedDetector(draft.cfg, weights.exported)
        else:
            load_exactly(model := build_model(draft.cfg), weights)
        return cls(draft.cfg, model, _classes(draft.cfg, weights))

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
        found = self.detect(self.prepare(self.read(image)))
        needed = 0 if found.masks is None else len(found) * found.size[0] * found.size[1]
        if needed > memory_bytes() / 3:
            raise InputError(
                f"The {len(found):,} masks would take {needed / 1e9:.1f} GB at the image's size. "
                "Call predictor.coco_results(image), which compresses them one by one."
            )
        return found.instances()

    def coco_results(self, image: ImageSource) -> list[dict[str, Any]]:
        """The rows of ``predictions.json``, with masks as RLE. Any image's fit into memory."""
        return list(self.rows(self.detect(self.prepare(self.read(image))), image_id=1))

    def attention(self, image: ImageSource) -> dict[str, Tensor]:
        """The maps of the paper's Figure 6, each covering the image at the model's input size."""
        return self.maps(self.prepare(self.read(image)))

    # The stages of a call, which `acfpn predict` runs in separate threads.

    def read(self, image: ImageSource) -> Image.Image:
        if not isinstance(image, str | os.PathLike):
            return as_photo(image, self.cfg.INPUT.KEEP_CONTRAST)
        with closing(read_pages(image, self.cfg.INPUT.KEEP_CONTRAST)) as pages:
            photo, count = next(pages)
        if count > 1:
            raise InputError(
                f"{image} has {count} pages or frames. Give each as a PIL image, from "
                "PIL.ImageSequence.all_frames, or use `acfpn predict`."
            )
        return photo

    def prepare(self, photo: Image.Image) -> dict[str, Any]:
        """The model's input, resized as in evaluation. Tiles are cut as they are needed."""
        if tile_side(self.cfg):
            return {"photo": photo}
        if not self._has_warned and (warning := unusual_shrinking(self.cfg, *photo.size)):
            self._has_warned = True
            logger.warning(warning)
        pixels = convert_PIL_to_numpy(photo, self.cfg.INPUT.FORMAT)
        image = as_tensor(self._resize.get_transform(pixels).apply_image(pixels))
        return {"image": image, "height": photo.height, "width": photo.width}

    @torch.no_grad()
    def detect(self, prepared: dict[str, Any]) -> Detections:
        with growing_limits(self.model, self.cfg.TEST.FIXED_LIMITS):
            if "photo" in prepared:
                return detect_in_tiles(self.model, self.cfg, prepared["photo"])
            return Detections.found_by(self.model, prepared)

    def rows(self, found: Detections, image_id: int) -> Iterator[dict[str, Any]]:
        """COCO results, with the classes' own ids and names."""
        for row in found.rows(image_id):
            index = row["category_id"]
            name = self.classes.names[index]
            yield {**row, "category_id": self.classes.id_of(index), "category_name": name}

    def fingerprint(self) -> str:
        """The same for two predictors of the same weights and settings, on any device."""
        settings = {k: v for k, v in flatten(self.cfg).items() if role_of(k) is not MACHINE}
        checksum = zlib.crc32(repr(sorted(settings.items())).encode())
        if isinstance(self.model, ExportedDetector):
            checksum = zlib.crc32(self.model.digest(), checksum)
        for weight in self.model.parameters():
            checksum = zlib.crc32(weight.detach().cpu().numpy(), checksum)
        return f"{checksum:08x}"

    def require_context(self) -> ACFPN:
        if isinstance(self.model, ExportedDetector):
            raise InputError("An exported model can't show its attention. Give its checkpoint.")
        if not isinstance(backbone := self.model.backbone, ACFPN):
            raise InputError(
                f"The checkpoint's backbone, {self.cfg.MODEL.BACKBONE.NAME}, has no context module "
                "and so no attention to show."
            )
        if tile_side(self.cfg):
            raise InputError(
                "The attention is that of one input, but this model works in tiles. Give a crop "
                "of a tile's size, with --tile 0, or tile=0 in Python."
            )
        return backbone

    @torch.no_grad()
    def maps(self, prepared: dict[str, Any]) -> dict[str, Tensor]:
        model: Any = self.model
        maps = attention_maps(self.require_context(), model.preprocess_image([prepared]).tensor)
        height, width = prepared["image"].shape[1:]
        return {name: values[0, :height, :width].cpu() for name, values in maps.items()}


def _best_threshold(weights: Weights) -> float:
    if weights.exported:
        logger.info(f"Threshold {weights.threshold}: as {weights.source} was exported")
        return weights.extras["threshold"]
    if weights.threshold:
        logger.info(
            f"Threshold {weights.threshold}: the best in the validation of {weights.source}"
        )
    else:
        logger.info(f"Threshold {USUAL_THRESHOLD}: no best one is stored in {weights.source}")
    return weights.threshold or USUAL_THRESHOLD


def _classes(cfg: CfgNode, weights: Weights) -> Classes:
    """Where neither the checkpoint nor the config names them, their indices do."""
    named = model_classes(cfg)
    indices = tuple(map(str, range(head_setting(cfg, "NUM_CLASSES"))))
    return Classes(named.names or indices, weights.classes.ids or named.ids)
