"""What a detector found in one image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.layers import paste_masks_in_image
from detectron2.layers.mask_ops import _do_paste_mask
from detectron2.modeling import GeneralizedRCNN, PanopticFPN, detector_postprocess
from detectron2.structures import Boxes, Instances
from detectron2.utils.memory import retry_if_cuda_oom
from torch import Tensor, nn

from ..data.masks import patch_as_rle
from .runtimes import ExportedDetector


@dataclass(frozen=True)
class Detections:
    """N objects, best score first, in the image's own pixels.

    Attributes:
        size: the image's height and width.
        boxes: (N, 4), left, top, right and bottom.
        classes: (N,), indices into the model's ``Classes``.
        masks: (N, M, M), probabilities over each box. They reach full size last, if at all.
        others: the heads' other results, such as ``pred_keypoints``, under detectron2's names.
    """

    size: tuple[int, int]
    boxes: Tensor
    scores: Tensor
    classes: Tensor
    masks: Tensor | None = None
    others: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def found_by(cls, model: nn.Module, sample: dict[str, Any]) -> "Detections":
        """``sample`` has the resized ``image``, and the ``height`` and ``width`` that it had."""
        return cls.found_in_each(model, [sample])[0]

    @classmethod
    def found_in_each(cls, model: nn.Module, samples: list[dict[str, Any]]) -> list["Detections"]:
        if isinstance(model, PanopticFPN):  # its objects, without the stuff
            found, _ = model.inference(samples, do_postprocess=False)
        elif isinstance(model, GeneralizedRCNN):
            found = model.inference(samples, do_postprocess=False)
        elif isinstance(model, ExportedDetector):
            found = model.inference(samples)
        else:
            found = [output["instances"] for output in model(samples)]
        return list(map(cls._at_own_size, found, samples))

    @classmethod
    def _at_own_size(cls, found: Instances, sample: dict[str, Any]) -> "Detections":
        if found.has("pred_masks"):  # under another name, they are not pasted
            found.small_masks = found.pred_masks[:, 0]
            found.remove("pred_masks")
        size = sample["height"], sample["width"]
        fields = dict(detector_postprocess(found, *size).get_fields())
        boxes, masks = fields.pop("pred_boxes").tensor, fields.pop("small_masks", None)
        return cls(size, boxes, fields.pop("scores"), fields.pop("pred_classes"), masks, fields)

    @classmethod
    def concatenated(cls, parts: Sequence["Detections"], size: tuple[int, int]) -> "Detections":
        """In their order, and not by score."""
        rows = ((one.boxes, one.scores, one.classes) for one in parts)
        boxes, scores, classes = map(torch.cat, zip(*rows, strict=True))
        masks = [one.masks for one in parts if one.masks is not None]
        others = {name: torch.cat([one.others[name] for one in parts]) for name in parts[0].others}
        return cls(size, boxes, scores, classes, torch.cat(masks) if masks else None, others)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: Tensor) -> "Detections":
        return replace(
            self,
            boxes=self.boxes[which],
            scores=self.scores[which],
            classes=self.classes[which],
            masks=None if self.masks is None else self.masks[which],
            others={name: values[which] for name, values in self.others.items()},
        )

    def instances(self) -> Instances:
        """As detectron2 gives them, on the CPU: each mask takes a byte for each of the pixels."""
        fields = {"scores": self.scores, "pred_classes": self.classes, **self.others}
        if self.masks is not None:
            paste = retry_if_cuda_oom(paste_masks_in_image)
            fields["pred_masks"] = paste(self.masks, self.boxes, self.size).bool()
        return Instances(self.size, pred_boxes=Boxes(self.boxes), **fields).to("cpu")

    def rows(self, image_id: Any) -> Iterator[dict[str, Any]]:
        """COCO results, with class indices for ids. Each mask is pasted over its own box alone."""
        rows = instances_to_coco_json(replace(self, masks=None).instances(), image_id)
        if self.masks is not None:
            for row, mask, box in zip(rows, self.masks.cpu(), self.boxes.cpu(), strict=True):
                patch, (down, across) = _do_paste_mask(mask[None, None], box[None], *self.size)
                corner = int(down.start), int(across.start)
                row["segmentation"] = patch_as_rle(patch[0].numpy() >= 0.5, corner, self.size)
        yield from rows
