import itertools

import pytest
import torch
import torch.nn.functional as F
from detectron2.data import DatasetCatalog
from detectron2.modeling import build_model
from detectron2.structures import Keypoints
from detectron2.utils.events import EventStorage

from acfpn_d2.config import flatten
from acfpn_d2.data import Mapper
from scripts import model_table

from .support import ROOT, config_for, narrowed, tiny_config

DETECTORS = ["faster_rcnn", "mask_rcnn", "cascade_rcnn", "cascade_mask_rcnn"]
CONFIGS = sorted(p for p in (ROOT / "configs").rglob("*.yaml") if not p.name.startswith("base_"))


def changes(cfg, baseline):
    before = flatten(baseline)
    return {k: v for k, v in flatten(cfg).items() if v != before[k] and k != "OUTPUT_DIR"}


@pytest.mark.parametrize(("detector", "depth"), list(itertools.product(DETECTORS, [50, 101])))
def test_each_detector_has_the_papers_recipe_and_differs_from_its_baseline_in_the_neck(
    detector, depth
):
    cfg = tiny_config(file=ROOT / f"configs/{detector}_acfpn_R{depth}.yaml")
    baseline = tiny_config(file=ROOT / f"configs/baselines/{detector}_fpn_R{depth}.yaml")
    assert set(changes(cfg, baseline)) == {
        "SOLVER.GATE_MULTIPLIER",
        "MODEL.BACKBONE.NAME",
        "MODEL.META_ARCHITECTURE",
        "MODEL.RESNETS.RES5_DILATION",
    }
    solver = cfg.SOLVER
    assert (solver.IMS_PER_BATCH, solver.BASE_LR, solver.MAX_ITER) == (16, 0.02, 90000)
    assert (solver.STEPS, cfg.INPUT.MIN_SIZE_TRAIN) == ((60000, 80000), (800,))
    assert depth == cfg.MODEL.RESNETS.DEPTH
    assert cfg.MODEL.WEIGHTS.endswith(f"R-{depth}.pkl")
    assert ("mask" in detector) == cfg.MODEL.MASK_ON
    assert ("cascade" in detector) == (cfg.MODEL.ROI_HEADS.NAME == "CascadeROIHeads")


@pytest.mark.parametrize("name", ["panet", "mask_panet"])
@pytest.mark.parametrize("depth", [50, 101])
def test_panet_differs_from_its_baseline_in_the_neck(name, depth):
    cfg = tiny_config(file=ROOT / f"configs/{name}_acfpn_R{depth}.yaml")
    baseline = tiny_config(file=ROOT / f"configs/baselines/{name}_fpn_R{depth}.yaml")
    assert set(changes(cfg, baseline)) == {"MODEL.BACKBONE.NAME", "MODEL.RESNETS.RES5_DILATION"}
    assert (depth, "mask" in name) == (cfg.MODEL.RESNETS.DEPTH, cfg.MODEL.MASK_ON)


def test_no_two_configs_are_the_same_model_or_share_a_folder():
    configs = [flatten(tiny_config(file=file)) for file in CONFIGS]
    assert len({cfg.pop("OUTPUT_DIR") for cfg in configs}) == len(CONFIGS)
    assert len(set(map(str, configs))) == len(CONFIGS)


@pytest.mark.parametrize("file", CONFIGS, ids=lambda path: path.stem)
def test_each_config_trains_and_predicts(file, coco, tmp_path):
    cfg = narrowed(file)
    mapper = Mapper(config_for(coco.save(), tmp_path), is_train=True)
    batch = [mapper(record) for record in DatasetCatalog.get("tests_train")[:2]]
    for one in batch:
        one["instances"].gt_classes %= cfg.MODEL.ROI_HEADS.NUM_CLASSES
        centres = one["instances"].gt_boxes.get_centers()
        one["instances"].gt_keypoints = Keypoints(
            F.pad(centres, (0, 1), value=2)[:, None].repeat(1, 17, 1)
        )
    model = build_model(cfg)
    with EventStorage():
        sum(model(batch).values()).backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad is not None and parameter.grad.isfinite().all(), name
    with torch.no_grad():
        instances = model.eval()(batch[:1])[0]["instances"]
    assert len(instances) > 0
    assert instances.has("pred_masks") == cfg.MODEL.MASK_ON
    assert instances.has("pred_keypoints") == cfg.MODEL.KEYPOINT_ON


def test_the_table_of_models_is_current_and_has_the_papers_baselines():
    rows = {file.stem: model_table.row(file) for file in CONFIGS if file.stem != "demo"}
    page = (ROOT / "docs/models.md").read_text()
    assert [name for name, row in rows.items() if row not in page] == [], "run `make models`"
    assert "| 39.82 |" in rows["faster_rcnn_fpn_R50"]
    assert "| 57.94 |" in rows["faster_rcnn_fpn_R101"]


def test_the_table_counts_deformable_convolutions_and_gates():
    def added(more, less):
        counts = (
            model_table.multiply_adds(model_table.build(ROOT / f"configs/ablations/{name}.yaml"))
            for name in (more, less)
        )
        return next(counts) - next(counts)

    positions = 50 * 84
    offsets = 5 * positions * 9 * 512 * 18
    assert added("cem_only", "cem_not_deformable") == offsets
    convolutions = positions * 256 * (128 + 128 + 256)
    assert added("cem_cxam", "cem_only") == convolutions + positions**2 * 128
