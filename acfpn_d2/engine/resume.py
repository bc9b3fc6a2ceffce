"""Which settings may differ when a run is resumed."""

import re
from collections.abc import Collection
from typing import Any

from detectron2.config import CfgNode

from ..config import flatten
from ..errors import InputError
from .weights import Weights

# Where and how a run is carried out; they don't bear on what it learns.
_FREE = re.compile(
    r"OUTPUT_DIR|MODEL\.(DEVICE|WEIGHTS|COMPILE)|DATALOADER\.NUM_WORKERS|SOLVER\.RECIPE_GPUS"
)
# The weights, the optimizer's state or the meaning of a step depend on these.
_FIXED = re.compile(
    r"MODEL\.(?!.*_TEST$|PRECISION)|INPUT\.FORMAT"
    r"|SOLVER\.(IMS_PER_BATCH|WEIGHT_DECAY|BIAS_LR_FACTOR|REFERENCE_WORLD_SIZE)"
)


def check_resumable(
    cfg: CfgNode, checkpoint: Weights, pinned: Collection[str] | None = None
) -> list[str]:
    """Refuse changes that the run can't take, and describe the others.

    Args:
        pinned: if given, the only keys that were changed on purpose. A forgotten override would
            otherwise put the run back on the config's value.
    """
    if not checkpoint.is_ours or "trainer" not in checkpoint.extras:
        raise InputError(
            f"{checkpoint.source} was not saved by this trainer, so its run can't be resumed "
            "exactly. Give it as MODEL.WEIGHTS to a run in another OUTPUT_DIR."
        )
    done = checkpoint.extras["iteration"] + 1
    if done > cfg.SOLVER.MAX_ITER:
        raise InputError(f"SOLVER.MAX_ITER is {cfg.SOLVER.MAX_ITER}, but {done} steps are done.")

    before, now = checkpoint.settings, flatten(cfg)
    changed = [key for key in now if key in before and now[key] != before[key]]
    changed = [
        key
        for key in changed
        if not _FREE.fullmatch(key) or (key == "MODEL.WEIGHTS" and key in (pinned or ()))
    ]

    def lines(keys: list[Any]) -> str:
        return "".join(f"\n  {key} was {before[key]}, and is now {now[key]}" for key in keys)

    if fixed := [key for key in changed if _FIXED.match(key)]:
        raise InputError(
            f"The run in {cfg.OUTPUT_DIR} can't go on with these changes:{lines(fixed)}\n"
            f"Use the run's values, or start a new run from MODEL.WEIGHTS {checkpoint.source}."
        )
    if pinned is not None and (stray := [key for key in changed if key not in pinned]):
        raise InputError(
            f"The config differs from that of the run in {cfg.OUTPUT_DIR}:{lines(stray)}\n"
            "To change a value, give it on the command line. To keep the run's, leave out "
            "--config-file."
        )
    return [f"{key} {now[key]} (was {before[key]})" for key in changed]
