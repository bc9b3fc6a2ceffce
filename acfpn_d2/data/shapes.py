"""The demo's dataset: overlapping shapes on a mottled ground, with their visible masks."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pycocotools.mask as mask_util
from PIL import Image, ImageDraw

# Each class's outline, as the radii at equal angles.
_OUTLINES = {"disc": [0.85] * 32, "triangle": [1.1] * 3, "star": [1.1, 0.55] * 5}
_SIDE = 128


def write_shapes(folder: Path, split: str, count: int, seed: int) -> Path:
    """Write ``count`` images to ``folder/split/``, and return their COCO file."""
    rng = np.random.default_rng(seed)
    (folder / split).mkdir(parents=True)
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id in range(1, count + 1):
        picture, objects = scene(rng)
        name = f"{image_id:04}.png"
        picture.save(folder / split / name)
        images.append({"id": image_id, "file_name": name, "width": _SIDE, "height": _SIDE})
        for category_id, mask in objects:
            rle = mask_util.encode(np.asfortranarray(mask))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_id,
                    "bbox": mask_util.toBbox(rle).tolist(),
                    "area": int(mask.sum()),
                    "iscrowd": 0,
                    "segmentation": {**rle, "counts": rle["counts"].decode()},
                }
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(_OUTLINES, 1)]
    json_file = folder / "annotations" / f"{split}.json"
    json_file.parent.mkdir(exist_ok=True)
    json_file.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return json_file


def scene(rng: np.random.Generator) -> tuple[Image.Image, list[tuple[int, np.ndarray]]]:
    """One image, and each of its objects' category id and mask."""
    ground = Image.fromarray(rng.integers(10, 100, (6, 6, 3), dtype=np.uint8))
    pixels = np.array(ground.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC), dtype=float)
    objects: list[tuple[int, np.ndarray]] = []
    for _ in range(rng.integers(2, 6)):
        kind = int(rng.integers(len(_OUTLINES)))
        mask = _shape(list(_OUTLINES.values())[kind], rng)
        if any((mask & below).sum() > 0.15 * min(mask.sum(), below.sum()) for _, below in objects):
            continue
        pixels[mask] = rng.permutation([rng.uniform(190, 255), *rng.uniform(60, 255, 2)])
        objects = [(category, below & ~mask) for category, below in objects] + [(kind + 1, mask)]
    noisy = pixels + rng.normal(0, 6, pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), objects


def _shape(radii: list[float], rng: np.random.Generator) -> np.ndarray:
    size = rng.uniform(14, 26)
    x, y = rng.uniform(size, _SIDE - size, 2)
    angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, len(radii), endpoint=False)
    reach = size * np.array(radii)
    stencil = Image.new("1", (_SIDE, _SIDE))
    points = zip(x + reach * np.cos(angles), y + reach * np.sin(angles), strict=True)
    ImageDraw.Draw(stencil).polygon(list(points), fill=1)
    return np.array(stencil, dtype=np.uint8).astype(bool)
