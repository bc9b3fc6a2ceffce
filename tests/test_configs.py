import itertools

import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage

from acfpn_d2.config import assign, flatten
from acfpn_d2.data import Mapper

from .support import ROOT, config_for, tiny_config

DETECTORS = ["faster_rcnn", "mask_rcnn", "cascade_rcnn", "cascade_mask_rcnn"]
CONFIGS = sorted(p for p in (ROOT / "configs").rglob("*.yaml") if not p.name.startswith("base_"))
NARROWING = ("_CHANNELS", "_DIM", ".NORM", "WIDTH_PER_GROUP", "_TOPK_", "PER_IMAGE", "FREEZE_AT")
NARROWING += ("PIXEL_STD", "DEVICE", "SCORE_THRESH_TEST")


@pytest.mark.parametrize(("detector", "depth"), list(itertools.product(DETECTORS, [50, 101])))
def test_each_detector_has_the_papers_recipe_and_differs_from_its_baseline_in_the_neck(
    detector, depth
):
    cfg = tiny_config(file=ROOT / f"configs/{detector}_acfpn_R{depth}.yaml")
    baseline = flatten(tiny_config(file=ROOT / f"configs/baselines/{detector}_fpn_R{depth}.yaml"))
    assert {key for key, value in flatten(cfg).items() if value != baseline[key]} == {
        "MODEL.BACKBONE.NAME",
        "MODEL.META_ARCHITECTURE",
        "MODEL.RESNETS.RES5_DILATION",
        "OUTPUT_DIR",
    }
    solver = cfg.SOLVER
    assert (solver.IMS_PER_BATCH, solver.BASE_LR, solver.MAX_ITER) == (16, 0.02, 90000)
    assert (solver.STEPS, cfg.INPUT.MIN_SIZE_TRAIN) == ((60000, 80000), (800,))
    assert depth == cfg.MODEL.RESNETS.DEPTH
    assert cfg.MODEL.WEIGHTS.endswith(f"R-{depth}.pkl")
    assert ("mask" in detector) == cfg.MODEL.MASK_ON
    assert ("cascade" in detector) == (cfg.MODEL.ROI_HEADS.NAME == "CascadeROIHeads")


@pytest.mark.parametrize("file", CONFIGS, ids=lambda path: path.stem)
def test_each_config_trains_and_predicts(file, coco, tmp_path):
    small = config_for(coco.save(), tmp_path)
    cfg = tiny_config(file=file)
    assign(cfg, {k: v for k, v in flatten(small).items() if any(part in k for part in NARROWING)})
    mapper = Mapper(small, is_train=True)
    batch = [mapper(record) for record in DatasetCatalog.get("tests_train")[:2]]
    model = build_model(cfg)
    with EventStorage():
        sum(model(batch).values()).backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name
    with torch.no_grad():
        instances = model.eval()(batch[:1])[0]["instances"]
    assert len(instances) > 0
    assert instances.has("pred_masks") == cfg.MODEL.MASK_ON
