"""detectron2's checkpointer, on our format and our run folder."""

from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from torch import nn

from ..checkpoint import load_for_training, read_weights
from ..checkpoint.weights import checkpoint_content
from .plan import Plan
from .run_folder import BEST, RunFolder


class Checkpointer(DetectionCheckpointer):
    """Saves atomically, with the config and the classes. Loading runs no code from the file."""

    def __init__(self, model: nn.Module, plan: Plan, **checkpointables: Any) -> None:
        super().__init__(model, plan.cfg.OUTPUT_DIR, **checkpointables)
        self.cfg, self.classes, self.datasets = plan.cfg, plan.classes, plan.datasets
        self.folder = RunFolder(plan.cfg.OUTPUT_DIR)

    def save(self, name: str, **extras: Any) -> Path | None:
        if not self.save_to_disk:
            return None
        content = checkpoint_content(self.model, self.cfg, self.classes)
        content.update(datasets=self.datasets, **extras)
        if name != BEST:  # nobody resumes from it, and the optimizer would double its size
            content.update({key: part.state_dict() for key, part in self.checkpointables.items()})
        self.logger.info(f"Saving {self.folder.checkpoint(name)}")
        self.folder.create()
        return self.folder.save(name, content)

    def load(self, path: str, checkpointables: list[str] | None = None) -> dict[str, Any]:
        if not path:
            return {}
        weights = read_weights(str(path))
        load_for_training(self.model, weights, self.classes)
        for key in self.checkpointables if checkpointables is None else checkpointables:
            if key in weights.extras:
                self.checkpointables[key].load_state_dict(weights.extras.pop(key))
        return weights.extras
