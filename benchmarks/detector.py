"""Three Mask R-CNN R50 models in turn: stock FPN, plain AC-FPN on stock layers, and ours.

python -m benchmarks.detector COCO_JSON [--device cuda] [--precision P] [--compile] [--switches]
"""

import argparse
import math
from functools import partial

import torch
from detectron2.data import transforms
from detectron2.engine import DefaultTrainer
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

from acfpn_d2 import Trainer
from acfpn_d2.checkpoint import load_for_training, read_weights
from acfpn_d2.config import CONFIG_DIR, assign, default_config
from acfpn_d2.data import Mapper, read_dataset
from acfpn_d2.modeling.methods import AUTO, METHODS

from . import plain
from .measure import median_seconds, peak_bytes

PROPOSALS, NEAR_OBJECTS = 1000, 80
CANDIDATES_PER_DETECTION = 10


def config(name, args, weights, **more):
    cfg = default_config()
    cfg.merge_from_file(str(CONFIG_DIR / name))
    cfg.merge_from_list(args.set)
    own = {"MODEL.DEVICE": args.device, "TEST.DETECTIONS_PER_IMAGE": args.detections}
    pixels = weights.settings if weights else {"MODEL.PIXEL_STD": [57.0] * 3}
    assign(cfg, {**pixels, **own, **more})
    cfg.SOLVER.BASE_LR = 0.0  # the optimizer does its work, and the weights stay equal
    return cfg


def build_models(args):
    """By name: each model and its optimizer."""
    weights = read_weights(args.weights) if args.weights else None
    name = f"{args.detector}_acfpn_R50.yaml"
    cfg = config(name, args, weights)
    fpn_cfg = config("baselines/" + name.replace("acfpn", "fpn"), args, weights)
    ours, fpn = build_model(cfg), build_model(fpn_cfg)
    for model in (ours, fpn):
        if weights:
            load_for_training(model, weights)
        else:  # or the activations would grow with each block, and overflow
            for key, scale in model.state_dict().items():
                if key.endswith("conv3.norm.weight"):
                    scale.fill_(0.2)
    for path in ours.backbone.cem.paths:  # offsets of about a cell, so that sampling is irregular
        torch.nn.init.normal_(path.offset.weight, std=0.02)
    baseline = "stock FPN" if args.detector == "mask_rcnn" else "ours, without AC-FPN"
    models = {
        baseline: (fpn, Trainer if baseline.startswith("ours") else DefaultTrainer, fpn_cfg),
        "plain AC-FPN": (plain.detector(cfg, ours), DefaultTrainer, cfg),
        "ours": (ours, Trainer, cfg),
    }
    for title, settings in variants(args).items():
        own_cfg = config(name, args, weights, **settings)
        models[f"ours, {title}"] = (variant := build_model(own_cfg)), Trainer, own_cfg
        variant.load_state_dict(ours.state_dict())
    return {
        title: (model, trainer.build_optimizer(own_cfg, model))
        for title, (model, trainer, own_cfg) in models.items()
    }


def variants(args):
    """The settings of each further model, by its title."""
    found = {}
    if args.compile or args.precision != "float32":
        title = args.precision + (", compiled" if args.compile else "")
        found[title] = {"MODEL.PRECISION": args.precision, "MODEL.COMPILE": args.compile}
    for method in METHODS if args.switches == [] else args.switches or ():
        with torch.autocast(args.device, enabled=bool(args.autocast)):
            is_on = AUTO.use(method, torch.empty(0, device=args.device))
        switch = ("-" if is_on else "+") + method
        found[switch] = {"MODEL.SPEED_UPS": f"auto,{switch}"}
    return found


def photos(args, size):
    """The first labelled photos of the set, stretched to ``size``."""
    dataset = read_dataset(args.data, args.images, masks=True, decode=False)
    records = [record for photo in dataset.photos if (record := photo.record())["annotations"]]
    stretch = [transforms.Resize(size)]
    mapper = Mapper(True, augmentations=stretch, image_format="BGR", use_instance_mask=True)
    batch = [mapper(record) for record in records[: args.batch]]
    return [{"image": one["image"], "instances": one["instances"]} for one in batch]


def fixed_proposals(one, device):
    """Boxes like a trained RPN's: some on the objects, and the rest of any size, anywhere."""
    truth, (height, width) = one["instances"].gt_boxes.tensor, one["image"].shape[1:]
    near = truth[torch.arange(NEAR_OBJECTS) % len(truth)]
    near = near + 0.05 * torch.randn_like(near) * (near[:, 2:] - near[:, :2]).repeat(1, 2)
    count = PROPOSALS - NEAR_OBJECTS
    sides = torch.empty(count, 1).uniform_(math.log(16), math.log(height / 2))
    half = (sides + 0.3 * torch.randn(count, 2)).exp() / 2
    centres = torch.rand(count, 2) * torch.tensor([width, height])
    boxes = Boxes(torch.cat([near, torch.cat([centres - half, centres + half], dim=1)]).to(device))
    boxes.clip((height, width))
    logits = torch.zeros(PROPOSALS, device=device)
    return Instances((height, width), proposal_boxes=boxes, objectness_logits=logits)


def equalise(model, proposals, detections):
    """Every model does all of its RPN's work, and then gets the same proposals.

    Its score threshold is what lets as many boxes into NMS as in a trained model.
    """

    def set_threshold(predictor, _, out):
        if not predictor.training:
            scores = out[0].float().softmax(dim=1)[:, :-1].reshape(len(proposals), -1)
            best = scores.topk(CANDIDATES_PER_DETECTION * detections).values
            predictor.test_score_thresh = best.min().item() * (1 - 1e-6)

    return [
        model.proposal_generator.register_forward_hook(lambda _, __, out: (proposals, out[1])),
        model.roi_heads.box_predictor.register_forward_hook(set_threshold),
    ]


def inference(model, _, batch, args):
    with torch.no_grad():
        found = [len(one["instances"]) for one in model.eval()(batch)]
    assert found == [args.detections] * len(batch), f"unequal work: {found} detections"


def training_step(model, optimizer, batch, _):
    torch.manual_seed(0)  # the same regions are sampled
    with EventStorage():
        sum(model.train()(batch).values()).backward()
    optimizer.step()
    optimizer.zero_grad()


def product_rate(device):
    """Multiply-adds a second: the better of a large matrix product and a large convolution."""
    n = 2048 if device == "cpu" else 8192
    a, x = torch.randn(n, n, device=device), torch.randn(1, n, n // 32, 32, device=device)
    x, w = x.contiguous(memory_format=torch.channels_last), a[..., None, None]
    return n**3 / min(median_seconds([lambda: a @ a, lambda: torch.conv2d(x, w)], device, 7))


def warm_up(call, device):
    """Multiply-adds and peak bytes. The compiler doesn't run under the counter."""
    with FlopCounterMode(display=False, custom_mapping=plain.FLOP_FORMULAS) as counter:
        peak = peak_bytes(call, device)
    return counter.get_total_flops() / 2, peak


def compare(models, size, args, rate):
    torch.manual_seed(0)
    batch = photos(args, size)
    proposals = [fixed_proposals(one, args.device) for one in batch]
    hooks = [h for model, _ in models.values() for h in equalise(model, proposals, args.detections)]
    rows = []
    for step in [inference, training_step][: 1 if args.no_training else 2]:
        calls = [partial(step, *model, batch, args) for model in models.values()]
        if args.autocast:
            cast = torch.autocast(args.device, getattr(torch, args.autocast))
            calls = [cast(call) for call in calls]
        counts = [warm_up(call, args.device) for call in calls[:3]]
        for call in calls[3:]:  # the same arithmetic as ours
            call()
            counts.append((counts[2][0], peak_bytes(call, args.device)))
        times = median_seconds(calls, args.device, args.rounds)
        for name, time, (macs, peak) in zip(models, times, counts, strict=True):
            speed = [time, times[1] / time, times[0] / time, times[2] / time]
            work = [peak / 1e9, peak / counts[0][1], round(macs / 1e9), f"{macs / time / rate:.0%}"]
            rows.append([step.__name__.replace("_", " "), name, *speed, *work])
    for hook in hooks:
        hook.remove()
    headers = [f"{size[0]}x{size[1]}", "", "seconds", "over plain", "over FPN", "over ours"]
    headers += ["peak GB", "of FPN's", "GMAC", "of the rate"]
    print(f"\n{tabulate(rows, headers, floatfmt=('', '', '.3f', *['.2f'] * 5))}", flush=True)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("data", metavar="COCO_JSON", help="photos with masks, such as COCO's val2017")
    add("--images", metavar="DIR")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--sizes", nargs="+", default=["800x1333", "480x640", "1344x2240"], metavar="HxW")
    add("--batch", type=int, help="default: 1 on the CPU, 2 on a GPU")
    add("--detections", type=int, default=20)
    add("--rounds", type=int, default=2)
    add("--detector", choices=["mask_rcnn", "mask_panet"], default="mask_rcnn")
    add("--weights", default="hf://timm/resnet50.tv_in1k", help='a ResNet-50, or "" for random')
    add("--precision", default="float32", help="adds a model with this MODEL.PRECISION")
    add("--compile", action="store_true", help="adds a model with MODEL.COMPILE")
    add("--autocast", choices=["bfloat16", "float16"], help="for every model alike")
    add("--switches", nargs="*", choices=METHODS, help="adds a model with each method switched")
    add("--no-training", action="store_true")
    add("--set", nargs="+", default=[], metavar="KEY VALUE")
    args = parser.parse_args(argv)
    args.batch = args.batch or (1 if args.device == "cpu" else 2)

    torch.manual_seed(0)
    models, rate = build_models(args), product_rate(args.device)
    print(
        f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads, batch "
        f"{args.batch}, {args.autocast or 'float32'}. The float32 product rate is {rate / 1e9:.0f} "
        "GMAC/s."
    )
    for size in args.sizes:
        compare(models, tuple(map(int, size.split("x"))), args, rate)


if __name__ == "__main__":
    main()
