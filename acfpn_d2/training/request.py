"""What was asked for, and where its config and its weights come from."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils import comm

from ..checkpoint import Weights, read_weights
from ..checkpoint.adoption import declare_stored_keys
from ..checkpoint.timm_weights import is_timms
from ..config import Config, Draft, Origin, roles
from ..config.values import parse
from ..errors import InputError
from ..paths import absolute
from .choice import asked_for, choose_model
from .launch import Cluster
from .run_folder import CONFIG, RunFolder

logger = logging.getLogger(__name__)

# A new run that starts from a checkpoint's config has its own place and machine.
_NOT_PASSED_ON = (roles.PLACE, roles.MACHINE, roles.PRECISION, roles.MIXED_PRECISION, roles.FITTING)


@dataclass(frozen=True)
class Request:
    """A run, as the command line or a program asks for it.

    Attributes:
        typed: the settings that the pairs and the flags give, as text or as values.
        cluster: the processes to start. None: this is one of them.
        started: when it was asked for, by ``time.monotonic``. A budget counts from here.
    """

    config: Config = ""
    typed: Mapping[str, Any] = field(default_factory=dict)
    imports: Sequence[str] = ()
    eval_only: bool = False
    resume: bool = False
    epochs: float | None = None
    cluster: Cluster | None = None
    started: float = field(default_factory=monotonic)

    @property
    def world_size(self) -> int:
        return self.cluster.world_size if self.cluster else comm.get_world_size()


def open_config(request: Request) -> Draft:
    """The given config or, to resume without one, the run's own. Nothing typed is applied yet."""
    if not request.config and request.resume:
        folder = absolute(_setting(Draft(), request, "OUTPUT_DIR"))
        if (folder / CONFIG).is_file():
            draft = Draft(folder / CONFIG, request.imports, Origin.RUN)
            draft.put({"OUTPUT_DIR": str(folder)}, Origin.RUN)  # it may have been moved
            return draft
    return Draft(request.config, request.imports)


def find_missing_config(draft: Draft, request: Request) -> Weights | None:
    """To train with no config: that of the checkpoint in ``MODEL.WEIGHTS``, or a shipped one.

    Returns:
        The checkpoint, if its config was taken.
    """
    source = _setting(draft, request, "MODEL.WEIGHTS")
    weights = read_weights(source) if source and not is_timms(source) else None
    if weights is None or not weights.is_ours:
        if "DATASETS.TRAIN" not in request.typed:
            nothing = f"{_setting(draft, request, 'OUTPUT_DIR')} has no run to resume. "
            raise InputError(
                f"{nothing if request.resume else ''}Give --train-data your labels, or give "
                "--config-file, such as mask_rcnn_acfpn_R50."
            )
        if weights and not asked_for(request.typed):
            raise InputError(
                f"{source} holds no config, as our own checkpoints do. Give its network with "
                "--config-file, such as mask_rcnn_acfpn_R50, or with MODEL.TIMM.NAME."
            )
        choose_model(draft, request.typed)
        return None
    declare_stored_keys(draft, weights)
    own = roles.having(weights.settings, *_NOT_PASSED_ON)
    draft.put({k: v for k, v in weights.settings.items() if k not in own}, Origin.CHECKPOINT)
    logger.info(f"The config is that of {source}")
    return weights


def weights_to_score(draft: Draft, request: Request) -> Weights:
    """The typed weights, or else the end of the config's run. Its MODEL.WEIGHTS is the start."""
    source = _setting(draft, request, "MODEL.WEIGHTS")
    if "MODEL.WEIGHTS" not in request.typed:
        folder = _setting(draft, request, "OUTPUT_DIR")
        if request.resume:
            if (latest := RunFolder(folder).latest()) is None:
                raise InputError(f"{folder} has no checkpoint. Give MODEL.WEIGHTS one.")
            return latest
        for run in _runs_of_config(draft, request):
            if (latest := run.latest()) and _started_from(latest, source, run):
                draft.put({"OUTPUT_DIR": str(run.path)}, Origin.RUN)
                return latest
        if source and draft.origin("MODEL.WEIGHTS") == Origin.SHIPPED:
            raise InputError(
                f"MODEL.WEIGHTS is {source}, which is where training starts, and no trained "
                "detector. Give it a checkpoint, such as a run's model_final.pth."
            )
    if not source:
        raise InputError("There are no weights to evaluate. Give MODEL.WEIGHTS a checkpoint.")
    return read_weights(source)


def _runs_of_config(draft: Draft, request: Request) -> list[RunFolder]:
    if isinstance(request.config, CfgNode) or not request.config:
        return []
    file = absolute(request.config)
    folders = [file.parent] if file.name == CONFIG else []
    folders += [absolute(_setting(draft, request, "OUTPUT_DIR")), absolute(draft.cfg.OUTPUT_DIR)]
    return [RunFolder(folder) for folder in dict.fromkeys(folders)]


def _started_from(latest: Weights, source: str, run: RunFolder) -> bool:
    if latest.is_ours:
        return latest.settings["MODEL.WEIGHTS"] == source
    # Another trainer's checkpoint doesn't say, but its folder has the config too.
    saved = run.path / CONFIG
    in_run = Path(source).is_file() and absolute(source).parent == run.path
    return saved.is_file() and not in_run and source == Draft(saved).cfg.MODEL.WEIGHTS


def _setting(draft: Draft, request: Request, key: str) -> str:
    """Needed before the weights are read, and so before all the keys are known."""
    known = draft.values()
    return parse(key, request.typed.get(key, known[key]), known)
