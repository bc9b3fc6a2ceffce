"""The keys that this package adds to detectron2's config, and access to keys by dotted name."""

import difflib
import os
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, get_cfg

from .errors import InputError

_PACKAGE = Path(__file__).parent
# An installed package holds the configs; a checkout keeps them at its top level.
CONFIG_DIR = next(d for d in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if d.is_dir())


def add_acfpn_config(cfg: CfgNode) -> None:
    """Add AC-FPN's keys, at the paper's values. Call it before ``cfg.merge_from_file``."""
    cfg.MODEL.ACFPN = CfgNode()

    cem = cfg.MODEL.ACFPN.CEM = CfgNode()
    cem.DILATIONS = [3, 6, 12, 18, 24]  # one path for each rate (Table XII)
    cem.DEFORMABLE = True  # the paths learn where to sample (Table VI)
    cem.DENSE = True  # a path reads the earlier paths too, not C5 alone (Table VII)
    cem.GLOBAL_CONTEXT = True  # the branch on C5's mean
    cem.MID_CHANNELS = 512  # a path's width after its 1x1 reduction; a multiple of 32
    cem.PATH_CHANNELS = 256  # the output width of each path and of the global branch
    cem.DROPOUT = 0.0  # on each path's output, in training only

    am = cfg.MODEL.ACFPN.AM = CfgNode()
    am.CXAM = True  # context attention: a gate from CEM's output (Table VIII)
    am.CNAM = True  # content attention: a gate from C5 (Table VIII)
    am.CXAM_CHANNELS = 128  # the width of CxAM's queries and keys
    am.CNAM_CHANNELS = 256  # the width of CnAM's queries and keys
    am.POOLING = "avg"  # "avg" or "max" over the affinities (Table IX)

    # "float32"; "reduced", the fastest 16-bit type that the device has; or "bfloat16".
    cfg.MODEL.PRECISION = "float32"
    cfg.MODEL.COMPILE = False  # run the backbone through torch.compile
    # The name of each class that the model predicts. Empty: those of DATASETS.TRAIN.
    cfg.MODEL.CLASS_NAMES = []
    # Where a dataset is named by its JSON file: its image folder. Empty: found from the file.
    cfg.DATASETS.TRAIN_IMAGES = ""
    cfg.DATASETS.TEST_IMAGES = ""
    # The number of GPUs that SOLVER.IMS_PER_BATCH is meant for. With fewer, train_net.py keeps the
    # images per GPU and scales the rate and the schedule. 0: the batch is used as it is.
    cfg.SOLVER.RECIPE_GPUS = 0


def default_config() -> CfgNode:
    """detectron2's defaults with AC-FPN's keys."""
    cfg = get_cfg()
    add_acfpn_config(cfg)
    return cfg


def get_config(name: str) -> CfgNode:
    """A shipped config by its name, such as ``mask_rcnn_acfpn_R50`` or ``ablations/cem_only``."""
    cfg = default_config()
    cfg.merge_from_file(str(find_config(name)))
    return cfg


def find_config(name: str | os.PathLike[str]) -> Path:
    """The shipped config of that name. Its folder, ``configs/`` and ``.yaml`` are optional."""
    files = {
        f.relative_to(CONFIG_DIR).with_suffix("").as_posix(): f for f in CONFIG_DIR.rglob("*.yaml")
    }
    by_stem = {file.stem: file for file in files.values()}
    wanted = os.fspath(name).removeprefix("configs/").removesuffix(".yaml")
    if found := files.get(wanted) or by_stem.get(wanted):
        return found
    raise InputError(f"No file or shipped config is named {name}.{_hint(wanted, files)}")


def require_known(cfg: CfgNode, keys: Iterable[str], where: str = "") -> None:
    known = flatten(cfg)
    for key in keys:
        if key not in known:
            raise InputError(f"{where}{key} is not a setting.{_hint(key, known)}")


def _hint(wanted: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(wanted, list(known), n=1)
    return f" Did you mean {near[0]}?" if near else ""


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A config's values by dotted key. Tuples become lists, as they do in a saved config."""
    flat: dict[str, Any] = {}
    for name, value in node.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = _with_lists(value)
    return flat


def _with_lists(value: Any) -> Any:
    return [_with_lists(item) for item in value] if isinstance(value, list | tuple) else value


def assign(cfg: CfgNode, values: Mapping[str, Any]) -> None:
    """Set dotted keys, in a frozen config too. Text stays text: ``merge_from_list`` parses it."""
    for key, value in values.items():
        *sections, name = key.split(".")
        node = reduce(getattr, sections, cfg)
        node[name] = tuple(value) if isinstance(node.get(name), tuple) else value


def describe(values: Mapping[str, Any]) -> str:
    """``KEY value, KEY value``, for messages."""
    return ", ".join(f"{key} {value}" for key, value in values.items())
