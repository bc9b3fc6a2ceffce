"""Scale jitter: the labels stay on their objects, and each photo is decoded once."""

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.structures import polygons_to_bitmask
from hypothesis import given
from hypothesis import strategies as st

from acfpn_d2.data import Mapper, samples
from acfpn_d2.data.window import Crop

from .support import as_bitmask, config_for
from .test_data_forms import compressed


@pytest.mark.parametrize("as_rle", [False, True])
@pytest.mark.parametrize("short", [32, 128])
def test_the_labels_follow_the_pixels(coco, tmp_path, monkeypatch, as_rle, short):
    for one in coco.annotations if as_rle else ():
        one["segmentation"] = compressed(one["segmentation"])
    pairs = ("INPUT.ZOOM", [0.8, 1.6], "INPUT.MIN_SIZE_TRAIN", (short,))
    mapper = Mapper(config_for(coco.save(), tmp_path, *pairs), is_train=True)
    reads, read = [], samples.read_image
    monkeypatch.setattr(samples, "read_image", lambda *args: reads.append(0) or read(*args))
    np.random.seed(0)
    shapes, shared, either = set(), 0, 0
    for record in DatasetCatalog.get("tests_train") * 8:
        sample = mapper(record)
        bright, found = sample["image"][0] > 140, sample["instances"]
        shapes.add(bright.shape)
        labelled = torch.zeros_like(bright)
        for index in range(len(found)):
            masks = found.gt_masks[index]
            mask = as_bitmask(masks, bright.shape, as_rle)
            left, top, right, bottom = found.gt_boxes.tensor[index].tolist()
            rows, columns = mask.nonzero().T
            assert ((left - 2 < columns) & (columns < right + 1)).all()
            assert ((top - 2 < rows) & (rows < bottom + 1)).all()
            labelled |= mask
        shared, either = shared + (labelled & bright).sum(), either + (labelled | bright).sum()
    assert shared / either > 0.85
    assert len(shapes) > 3 and max(height for height, _ in shapes) == short
    assert len(reads) == len(coco.images)


@given(seed=st.integers(0, 999), corners=st.integers(3, 9))
def test_a_cut_polygon_covers_what_the_whole_one_does_even_if_it_crosses_itself(seed, corners):
    polygon = np.random.default_rng(seed).uniform(0, 300, (corners, 2))
    expected = polygons_to_bitmask([polygon.ravel()], 300, 300)[60:220, 90:210]
    parts = [part.ravel() for part in Crop(90, 60, 120, 160).apply_polygons([polygon])]
    assert (polygons_to_bitmask(parts, 160, 120) != expected).mean() < 0.01
