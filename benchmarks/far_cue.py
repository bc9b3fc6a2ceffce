"""Can a detector class an object by a cue that is far from it? FPN against AC-FPN.

python -m benchmarks.far_cue [--task position] [--ablations] [--warm-start] [--picture FILE]

Each image is a strip of noise with one white square, whose class only the cue tells:
  colour    a patch at the strip's other end is red or green;
  position  the same red patch lies to the square's left or to its right.
The exit status is 0 only if AC-FPN reaches 95% and FPN stays under 65%.
"""

import argparse
import sys

import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances, pairwise_iou
from detectron2.utils.events import EventStorage

from acfpn_d2 import get_config
from acfpn_d2.config import assign

HEIGHT, WIDTHS, SIDE = 64, {"colour": 896, "position": 1152}, 32
REACH = 384  # of the position task's cue: ResNet-50 sees about 240 pixels to each side
STEPS = {"colour": 800, "position": 400}  # the colour is first used after 200 to 500 steps
RED, GREEN = (0, 0, 255), (0, 255, 0)
BATCH, RATE, WARM_UP, MAX_NORM, TEST_IMAGES = 4, 0.02, 50, 5, 200

CEM, AM = "MODEL.ACFPN.CEM.", "MODEL.ACFPN.AM."
# On the demo's narrow ResNet-50: Faster R-CNN with the paper's pyramid and box head, without norms.
MODEL = {
    "MODEL.MASK_ON": False,
    "MODEL.FPN.NORM": "",
    "MODEL.ROI_HEADS.NUM_CLASSES": 2,
    "MODEL.ROI_BOX_HEAD.NUM_CONV": 0,
    "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
    CEM + "MID_CHANNELS": 64,
    CEM + "PATH_CHANNELS": 32,
    "SOLVER.WARMUP_ITERS": WARM_UP,
}
NO_ATTENTION = {AM + "CXAM": False, AM + "CNAM": False}
FPN = {"MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone", "MODEL.RESNETS.RES5_DILATION": 1}
ABLATIONS = {
    "CEM alone": NO_ATTENTION,
    "CEM + CxAM": {AM + "CNAM": False},
    "CEM + CnAM": {AM + "CXAM": False},
    "no global branch": {CEM + "GLOBAL_CONTEXT": False},
    "one path, at rate 1": {CEM + "DILATIONS": [1]},
    "one path alone, so only GroupNorm is global": {
        CEM + "DILATIONS": [1],
        CEM + "GLOBAL_CONTEXT": False,
        **NO_ATTENTION,
    },
}


def strip(task, label, generator):
    def jitter(most):
        return int(torch.randint(-most, most + 1, (), generator=generator))

    width = WIDTHS[task]
    image = 160 * torch.rand(3, HEIGHT, width, generator=generator)
    x, y = (48 if task == "colour" else (width - SIDE) // 2) + jitter(16), 16 + jitter(12)
    image[:, y : y + SIDE, x : x + SIDE] = 255
    if task == "colour":
        left, length, colour = width - 144 + jitter(16), 128, (RED, GREEN)[label]
    else:
        left, length, colour = x - 8 + (-REACH, REACH)[label] + jitter(8), SIDE + 16, RED
    image[:, 8:-8, left : left + length] = torch.tensor(colour).view(3, 1, 1)
    boxes = Boxes(torch.tensor([[x, y, x + SIDE, y + SIDE]]))
    truth = Instances((HEIGHT, width), gt_boxes=boxes, gt_classes=torch.tensor([label]))
    return {"image": image, "instances": truth}


def held_out(task, count):
    generator = torch.Generator().manual_seed(10**6)
    return [strip(task, i % 2, generator) for i in range(count)]


def build(settings, args):
    cfg = get_config("demo")
    assign(cfg, {**MODEL, "MODEL.DEVICE": args.device, **settings})
    torch.manual_seed(args.seed)
    return build_model(cfg)


def train(model, steps, args):
    generator = torch.Generator().manual_seed(args.seed)
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=1e-4)
    with EventStorage():
        for step in range(steps):
            rate = RATE * min((step + 1) / WARM_UP, 1) * (1 if step < 5 / 6 * steps else 0.1)
            optimizer.param_groups[0]["lr"] = rate
            losses = model.train()([strip(args.task, i % 2, generator) for i in range(BATCH)])
            optimizer.zero_grad()
            sum(losses.values()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            optimizer.step()
    return model.eval()


@torch.no_grad()
def accuracy(model, args):
    """The shares of strips whose best detection is on the square and of its class; on it at all."""
    right = found = 0
    for one in held_out(args.task, args.test_images):
        best, truth = model([one])[0]["instances"].to("cpu"), one["instances"]
        if len(best) and pairwise_iou(best.pred_boxes[:1], truth.gt_boxes) > 0.5:
            found += 1
            right += int(best.pred_classes[0] == truth.gt_classes[0])
    return right / args.test_images, found / args.test_images


def receptive_field(model, task):
    """How much each pixel moves the P2 features at the square's centre, over 16 strips."""
    total = 0
    for one in held_out(task, 16):
        images = model.preprocess_image([one]).tensor.requires_grad_()
        x, y = (one["instances"].gt_boxes.get_centers()[0] / 4).long()
        response = model.backbone(images)["p2"][0, :, y, x].norm()
        total += torch.autograd.grad(response, images)[0][0].norm(dim=0).cpu()
    return total / total.max()


def draw(models, args):
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure

    figure = Figure((10, 3.2), layout="constrained")
    top, *rows = figure.subplots(1 + len(models), sharex=True)
    top.imshow(held_out(args.task, 1)[0]["image"].flip(0).permute(1, 2, 0).byte())
    top.set(title="a strip", yticks=[])
    for axes, (name, model) in zip(rows, models.items(), strict=True):
        field = receptive_field(model, args.task).clamp(min=1e-9)
        shown = axes.imshow(field, cmap="inferno", norm=LogNorm(1e-6, 1))
        axes.set(title=name, yticks=[])
    figure.colorbar(shown, ax=rows, label="gradient, of its peak")
    figure.savefig(args.picture)


def warm_starts(fpn, args):
    """AC-FPN from the trained FPN, silent at first in two ways. The ramp is the product's."""
    for way in ("the ramp", "a learned scale from zero"):
        model = build({}, args)
        model.load_state_dict(fpn.state_dict(), strict=False)
        if way != "the ramp":
            model.backbone.context_gain.fill_(1)
            torch.nn.init.zeros_(model.backbone.cem.fuse.norm.weight)
        yield f"AC-FPN from that FPN, with {way}", model


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--task", choices=list(WIDTHS), default="colour")
    add("--ablations", action="store_true")
    add("--warm-start", action="store_true", help="also from the FPN, for half as many steps")
    add("--picture", help="draw the two models' effective receptive fields into this file")
    add("--steps", type=int, help=f"default: {STEPS}")
    add("--test-images", type=int, default=TEST_IMAGES)
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    args.steps = args.steps or STEPS[args.task]

    def run(name, model, steps=args.steps):
        right, found = accuracy(train(model, steps, args), args)
        print(f"{name}: {right:.1%} (the square is found in {found:.1%})", flush=True)
        return right

    models = {"FPN": build(FPN, args)}
    fpn = run("FPN", models["FPN"])
    models["AC-FPN"] = build({}, args)
    acfpn = run("AC-FPN", models["AC-FPN"])
    if args.picture:
        draw(models, args)
    for name, model in warm_starts(models["FPN"], args) if args.warm_start else ():
        run(name, model, args.steps // 2)
    for name, settings in ABLATIONS.items() if args.ablations else ():
        run(name, build(settings, args))
    print(f"Accuracy, where chance is 50%: FPN {fpn:.1%}, AC-FPN {acfpn:.1%}")
    return 0 if acfpn >= 0.95 and fpn < 0.65 else 1


if __name__ == "__main__":
    sys.exit(main())
