"""AC-FPN (arXiv 2005.11475) for detectron2. Importing this package registers its builders."""

from importlib.util import find_spec

if find_spec("detectron2") is None:
    raise ModuleNotFoundError(
        "acfpn_d2 needs detectron2, which is not on PyPI. Install it with\n"
        "    conda install -c conda-forge detectron2\n"
        "or build it: https://detectron2.readthedocs.io/en/latest/tutorials/install.html",
        name="detectron2",
    )

from .config import add_acfpn_config, get_config
from .data import register_coco
from .engine import Predictor, Trainer
from .errors import InputError
from .modeling import (
    ACFPN,
    ACFPNRCNN,
    ACFPNRetinaNet,
    AttentionGuidedModule,
    ContextExtractionModule,
    build_resnet_acfpn_backbone,
)

__version__ = "0.2.0"

__all__ = [
    "ACFPN",
    "ACFPNRCNN",
    "ACFPNRetinaNet",
    "AttentionGuidedModule",
    "ContextExtractionModule",
    "InputError",
    "Predictor",
    "Trainer",
    "add_acfpn_config",
    "build_resnet_acfpn_backbone",
    "get_config",
    "register_coco",
]
