"""What a checkpoint holds."""

from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from .datasets import model_class_ids
from .loading import load_for_training, non_finite
from .run_folder import BEST, RunFolder
from .weights import FORMAT_VERSION, read_weights


class Checkpointer(DetectionCheckpointer):
    """Saves atomically, with the config and class names. Loading runs no code from the file."""

    def __init__(self, model: nn.Module, cfg: CfgNode, **checkpointables: Any) -> None:
        super().__init__(model, cfg.OUTPUT_DIR, **checkpointables)
        self.cfg = cfg
        self.folder = RunFolder(cfg.OUTPUT_DIR)

    def save(self, name: str, **extras: Any) -> Path | None:
        if not self.save_to_disk:
            return None
        state = self.model.state_dict()
        if broken := non_finite(state):
            raise FloatingPointError(f"{broken[0]} is not finite")
        content = {
            "acfpn_format": FORMAT_VERSION,
            "model": state,
            "config": self.cfg.dump(),
            "class_names": list(self.cfg.MODEL.CLASS_NAMES),
            "class_ids": model_class_ids(self.cfg),
            **extras,
        }
        if name != BEST:  # nobody resumes from it, and the optimizer would double its size
            content.update({key: part.state_dict() for key, part in self.checkpointables.items()})
        self.logger.info(f"Saving {self.folder.checkpoint(name)}")
        return self.folder.save(name, content)

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        if not path:
            return {}
        weights = read_weights(str(path))
        load_for_training(self.model, weights)
        for key in self.checkpointables if checkpointables is None else checkpointables:
            if key in weights.extras:
                self.checkpointables[key].load_state_dict(weights.extras.pop(key))
        return weights.extras
