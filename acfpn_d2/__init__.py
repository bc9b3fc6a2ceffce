"""AC-FPN (arXiv 2005.11475) for detectron2. Importing this package registers its builders."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if find_spec("detectron2") is None:
    raise ModuleNotFoundError(
        "acfpn_d2 needs detectron2, which is not on PyPI. Install it with\n"
        "    conda install -c conda-forge detectron2\n"
        "or build it: https://detectron2.readthedocs.io/en/latest/tutorials/install.html",
        name="detectron2",
    )

from . import limits, logs  # each sets up a library as it is imported
from .config import add_acfpn_config, get_config
from .errors import InputError
from .modeling.acfpn import ACFPN
from .modeling.am import AttentionGuidedModule
from .modeling.build import build_resnet_acfpn_backbone
from .modeling.cem import ContextExtractionModule
from .modeling.detectors import ACFPNRCNN, ACFPNRetinaNet
from .modeling.fast import speed_up
from .modeling.roi_heads import LeanCascadeROIHeads

if TYPE_CHECKING:
    from .data import register_coco, register_dataset
    from .inference import Predictor
    from .training import Trainer

__version__ = "0.8.0"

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
    "register_dataset",
    "speed_up",
]

# Registration needs none of these, so each is imported when it is first used.
_PACKAGE_OF = {
    "register_coco": "data",
    "register_dataset": "data",
    "Predictor": "inference",
    "Trainer": "training",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGE_OF:
        return getattr(import_module(f".{_PACKAGE_OF[name]}", __name__), name)
    if name in ("data", "export"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
