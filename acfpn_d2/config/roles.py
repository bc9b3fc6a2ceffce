"""What each key is for, in one table. Training, resuming, scoring and predicting all read it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from fnmatch import fnmatchcase
from functools import cache
from typing import Any


class Use(IntEnum):
    """Each job reads the keys of the later ones too."""

    TRAINING = auto()
    SCORING = auto()
    PREDICTING = auto()


class OnResume(Enum):
    FIXED = auto()  # the weights, the optimizer's state or the meaning of a step depend on it
    REPORTED = auto()  # it may change, on purpose
    FREE = auto()  # it doesn't bear on what the run learns


@dataclass(frozen=True, eq=False)
class Role:
    """
    Attributes:
        use: the last job that reads the key.
        inherited: scoring and predicting take it from the checkpoint.
        tied: it changes what the weights compute, so they run under no other value.
    """

    use: Use
    on_resume: OnResume
    inherited: bool = False
    tied: bool = False


# How a ResNet's weights expect to be fed and strided. Training takes these from them too.
CONVENTION = Role(Use.PREDICTING, OnResume.FIXED, inherited=True, tied=True)
BACKBONE = Role(Use.PREDICTING, OnResume.FIXED, inherited=True, tied=True)
CLASS_COUNT = Role(Use.PREDICTING, OnResume.FIXED, inherited=True, tied=True)
STRUCTURE = Role(Use.PREDICTING, OnResume.FIXED, inherited=True)
LOSS = Role(Use.TRAINING, OnResume.FIXED, inherited=True)
TEST_TIME = Role(Use.PREDICTING, OnResume.REPORTED, inherited=True)
METRIC = Role(Use.SCORING, OnResume.REPORTED, inherited=True)
OPTIMIZER = Role(Use.TRAINING, OnResume.FIXED)
RECIPE = Role(Use.TRAINING, OnResume.REPORTED)
DATA = Role(Use.SCORING, OnResume.REPORTED)
SPLIT = Role(Use.SCORING, OnResume.FIXED)
SCORING = Role(Use.SCORING, OnResume.REPORTED)
PRECISION = Role(Use.PREDICTING, OnResume.REPORTED)
MIXED_PRECISION = Role(Use.TRAINING, OnResume.REPORTED)
MACHINE = Role(Use.PREDICTING, OnResume.FREE)
PLACE = Role(Use.SCORING, OnResume.FREE)
WORKERS = Role(Use.SCORING, OnResume.FREE)
FITTING = Role(Use.TRAINING, OnResume.FREE)
UNREAD = Role(Use.TRAINING, OnResume.FREE)

# The first pattern that matches holds. Every key of ours must match one.
TABLE = {
    MACHINE: ["MODEL.DEVICE", "MODEL.COMPILE", "MODEL.SPEED_UPS"],
    PRECISION: ["MODEL.PRECISION"],
    MIXED_PRECISION: ["SOLVER.AMP.ENABLED"],
    PLACE: ["OUTPUT_DIR", "MODEL.WEIGHTS"],
    WORKERS: ["DATALOADER.NUM_WORKERS"],
    FITTING: ["SOLVER.RECIPE_GPUS", "DATASETS.FIT_*", "SOLVER.MINUTES", "SOLVER.SET_BY_BUDGET"],
    CONVENTION: ["INPUT.FORMAT", "MODEL.PIXEL_*", "MODEL.RESNETS.STRIDE_IN_1X1"],
    LOSS: [
        "MODEL.ACFPN.CEM.DROPOUT",
        "MODEL.BACKBONE.FREEZE_AT",
        "MODEL.*_TRAIN",
        "MODEL.*LOSS*",
        "MODEL.*.SMOOTH_L1_BETA",
        "MODEL.*.IOU*",
        "MODEL.*.BATCH_SIZE_PER_IMAGE",
        "MODEL.*.POSITIVE_FRACTION",
    ],
    BACKBONE: [
        "MODEL.ACFPN.*",
        "MODEL.TIMM.NAME",
        "MODEL.RESNETS.DEPTH",
        "MODEL.RESNETS.RES5_DILATION",
        "MODEL.FPN.FUSE_TYPE",
    ],
    CLASS_COUNT: ["MODEL.*.NUM_CLASSES"],
    STRUCTURE: ["MODEL.CLASS_NAMES", "MODEL.KEYPOINT_NAMES", "INPUT.KEEP_CONTRAST"],
    TEST_TIME: [
        "MODEL.*_TEST",
        "INPUT.*_TEST",
        "INPUT.TILE",
        "INPUT.TRAINED_ON",
        "TEST.DETECTIONS_PER_IMAGE",
        "TEST.FIXED_LIMITS",
    ],
    METRIC: ["TEST.KEYPOINT_OKS_SIGMAS"],
    OPTIMIZER: [
        "SOLVER.OPTIMIZER",
        "SOLVER.*_MULTIPLIER",
        "SOLVER.IMS_PER_BATCH",
        "SOLVER.WEIGHT_DECAY*",
        "SOLVER.BIAS_LR_FACTOR",
        "SOLVER.REFERENCE_WORLD_SIZE",
    ],
    DATA: ["DATASETS.TRAIN_IMAGES", "DATASETS.TEST_IMAGES", "TEST.EXPECTED_RESULTS"],
    SPLIT: ["DATASETS.VAL_SPLIT"],
    SCORING: ["TEST.AUG.*", "SEED", "FLOAT32_PRECISION"],
    RECIPE: [
        "INPUT.ZOOM",
        "TEST.EVAL_PERIOD",
        "TEST.PRECISE_BN.*",
        "VIS_PERIOD",
        "CUDNN_BENCHMARK",
    ],
    UNREAD: ["VERSION", "GLOBAL.HACK"],
}
# For the rest of detectron2's keys, and for other people's. In a section of their own, these may
# bear on anything, and count as TEST_TIME's do.
_BY_SECTION = {
    "MODEL": STRUCTURE,
    "DATASETS": DATA,
    "SOLVER": RECIPE,
    "INPUT": RECIPE,
    "DATALOADER": RECIPE,
}


def listed_role(key: str) -> Role | None:
    for role, patterns in TABLE.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns):
            return role
    return None


@cache
def role_of(key: str) -> Role:
    return listed_role(key) or _BY_SECTION.get(key.partition(".")[0], TEST_TIME)


def having(values: Mapping[str, Any], *roles: Role) -> dict[str, Any]:
    return {key: value for key, value in values.items() if role_of(key) in roles}
