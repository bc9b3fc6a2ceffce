"""The settings of a keypoint head that follow the data."""

from ..config import Draft, Origin
from ..data.catalog import registered_dataset

_SIGMAS, _FLIP = "TEST.KEYPOINT_OKS_SIGMAS", "INPUT.RANDOM_FLIP"
_LEAST = "MODEL.ROI_KEYPOINT_HEAD.MIN_KEYPOINTS_PER_IMAGE"


def fit_keypoints(draft: Draft) -> None:
    cfg = draft.cfg
    datasets = filter(None, map(registered_dataset, cfg.DATASETS.TRAIN))
    points = next(filter(None, (dataset.keypoints for dataset in datasets)), None)
    if not (cfg.MODEL.KEYPOINT_ON and points):
        return
    renamed = list(cfg.MODEL.KEYPOINT_NAMES) not in ([], list(points.names))
    needed = {
        "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": len(points.names),
        "MODEL.KEYPOINT_NAMES": list(points.names),
    }
    draft.require(needed, "The data needs")
    if not cfg.TEST.KEYPOINT_OKS_SIGMAS or renamed or draft.origin(_SIGMAS) < Origin.FILE:
        sigmas = [round(sigma, 6) for sigma in points.sigmas]
        draft.suggest({_SIGMAS: sigmas}, "For the keypoints", up_to=Origin.RUN)
    if points.flip_pairs is None and not draft.is_chosen(_FLIP):
        why = "Nothing says which keypoints change places in a mirror"
        draft.suggest({_FLIP: "none"}, why, up_to=Origin.RUN)
    if cfg.DATASETS.FIT_DEFAULTS and not draft.is_chosen(_LEAST):
        draft.suggest({_LEAST: 0}, "Images without keypoints teach the boxes", up_to=Origin.RUN)
