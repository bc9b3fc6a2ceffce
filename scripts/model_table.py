"""Write the table in docs/models.md: python -m scripts.model_table"""

import re
from pathlib import Path

import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import RetinaNet, build_model
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from acfpn_d2.config import default_config
from acfpn_d2.modeling.panet import AllLevelPooler
from benchmarks.plain import FLOP_FORMULAS

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "configs"
IMAGE, PROPOSALS, DETECTIONS = (800, 1344), 1000, 100

# The paper's AP on COCO val2017, box or box / mask: for R50 and R101, without and with AC-FPN.
_DETECTORS = {
    "faster_rcnn": ("36.7", "40.1", "39.4", "42.0"),
    "cascade_rcnn": ("40.9", "43.0", "42.8", "44.9"),
    "panet": ("38.7", "40.8", "40.5", "42.7"),
    "mask_rcnn": ("37.7 / 33.9", "40.7 / 36.0", "40.0 / 35.9", "42.8 / 38.0"),
    "cascade_mask_rcnn": ("41.3 / 35.4", "43.6 / 37.2", "43.3 / 37.1", "45.4 / 38.5"),
    "mask_panet": ("39.5 / 35.2", "41.4 / 36.5", "41.5 / 36.7", "43.5 / 38.2"),
}
_NECKS = ("fpn_R50", "acfpn_R50", "fpn_R101", "acfpn_R101")
PAPER_AP = {
    **{
        f"{detector}_{neck}": score
        for detector, scores in _DETECTORS.items()
        for neck, score in zip(_NECKS, scores, strict=True)
    },
    "faster_rcnn_detnet59": "40.3 on test-dev",
    "cem_only": "39.3",
    "cem_only_cascade": "42.1",
    "cem_only_panet": "39.9",
    "cem_not_deformable": "38.8",
    "cem_not_deformable_not_dense": "38.3",
    "cem_cxam": "39.6",
    "cem_cnam": "39.8",
    "max_pooling_R50": "39.9",
    "max_pooling_R101": "41.6",
    "undilated_R50": "39.1",
    "undilated_R101": "41.5",
    "rates_1": "38.3",
    "rates_3_12_24": "39.6",
    "rates_3_6_9_12_18_24_32": "39.9",
}


def build(file):
    """On the meta device, which has shapes and no values."""
    cfg = default_config()
    cfg.merge_from_file(str(file))
    cfg.MODEL.DEVICE = "meta"
    cfg.MODEL.SPEED_UPS = "auto,+split_concat"  # or the global mean would count at each position
    with torch.device("meta"):
        return build_model(cfg).eval()


def parameters(model):
    """As the paper's Detectron counts: with frozen norms, and a box for the background class."""
    count = sum(parameter.numel() for parameter in model.parameters())
    for module in model.modules():
        if isinstance(module, FrozenBatchNorm2d):
            count += 2 * module.num_features
        elif isinstance(module, FastRCNNOutputLayers):
            count += 4 * (module.bbox_pred.in_features + 1)
    return count


def multiply_adds(model):
    """Of convolutions and matrix products, in the inference of one image."""
    with FlopCounterMode(display=False, custom_mapping=FLOP_FORMULAS) as counter, torch.no_grad():
        levels = list(model.backbone(torch.empty(1, 3, *IMAGE, device="meta")).values())
        if isinstance(model, RetinaNet):
            model.head(levels)
        else:
            model.proposal_generator.rpn_head(levels)
            _run_roi_heads(model.roi_heads, levels[0].shape[1])
    return counter.get_total_flops() // 2


def _run_roi_heads(heads, channels):
    def pooled(pooler, count):
        size = pooler.level_poolers[0].output_size
        x = torch.empty(count, channels, *size, device="meta")
        return [x] * len(pooler.level_poolers) if isinstance(pooler, AllLevelPooler) else x

    stages = [heads.box_head, heads.box_predictor]
    for head, predictor in (
        zip(*stages, strict=True) if type(stages[0]) is nn.ModuleList else [stages]
    ):
        predictor(head(pooled(heads.box_pooler, PROPOSALS)))
    if heads.mask_on:
        heads.mask_head.layers(pooled(heads.mask_pooler, DETECTIONS))
    if heads.keypoint_on:
        heads.keypoint_head.layers(pooled(heads.keypoint_pooler, DETECTIONS))


def row(file):
    model, name = build(file), file.relative_to(CONFIGS).with_suffix("").as_posix()
    cells = [f"`{name}`", f"{parameters(model) / 2**20:.2f}", f"{multiply_adds(model) / 1e9:.0f}"]
    return f"| {' | '.join(cells)} | {PAPER_AP.get(file.stem, '')} |"


def main():
    files = [f for f in CONFIGS.rglob("*.yaml") if not f.stem.startswith(("base_", "demo"))]
    order = list(PAPER_AP)

    def place(file):
        rank = order.index(file.stem) if file.stem in order else len(order)
        return file.parent.name == "ablations", rank, file.stem

    head = [
        "| config | parameters, 2^20 | multiply-adds, 10^9 | the paper's AP |",
        "|---|--:|--:|---|",
    ]
    table = "\n".join([*head, *map(row, sorted(files, key=place))]) + "\n"
    page = ROOT / "docs/models.md"
    page.write_text(re.sub(r"(?m)^\| config \|.*\n(\|.*\n)*", table, page.read_text()))


if __name__ == "__main__":
    main()
