"""Pictures of labels and of detections, by detectron2's Visualizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data.catalog import Metadata
from detectron2.structures import Instances
from detectron2.utils.visualizer import Visualizer
from PIL import Image

from .images import read_image

_LONG_SIDE = 640  # at least, so that the names are legible on a small image


def draw_labels(record: dict[str, Any], class_names: Sequence[str], path: Path) -> None:
    """Save the image of a detectron2 dataset dict with its annotations."""
    annotations = record["annotations"]
    # The Visualizer wants a mask for every object or for none; an empty list draws nothing.
    masked = [{"segmentation": [], **one} for one in annotations]
    picture = _canvas(record["file_name"], class_names).draw_dataset_dict({"annotations": masked})
    Image.fromarray(picture.get_image()).save(path)


def draw_detections(
    file_name: str, instances: Instances, class_names: Sequence[str], path: Path
) -> None:
    picture = _canvas(file_name, class_names).draw_instance_predictions(instances.to("cpu"))
    Image.fromarray(picture.get_image()).save(path)


def _canvas(file_name: str, class_names: Sequence[str]) -> Visualizer:
    image = np.asarray(read_image(file_name, "RGB"))
    # matplotlib would read a name with two dollar signs as a formula.
    metadata = Metadata(thing_classes=[name.replace("$", r"\$") for name in class_names])
    return Visualizer(image, metadata, scale=max(_LONG_SIDE / max(image.shape), 1))
