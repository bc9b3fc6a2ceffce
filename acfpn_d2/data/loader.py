"""detectron2's loaders, with plain errors, and within a small shared memory."""

import multiprocessing
import os
import pickle
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from ..errors import InputError

_Sample = dict[str, Any]
_AMPLE_SHARED_MEMORY = 2**31  # bytes. Docker gives 64 MB, and a worker that runs out hangs


@dataclass
class _Packer:
    """Runs a mapper. The size of what it gives is for detectron2's grouping by aspect ratio."""

    mapper: Callable[[_Sample], _Sample]
    by_value: bool

    def __call__(self, record: _Sample) -> _Sample:
        try:
            sample = self.mapper(record)
        except InputError as error:
            # Raised in a worker, it would get that process's traceback for its message.
            return {"packed": error, "width": 1, "height": 1}
        packed = pickle.dumps(sample) if self.by_value and get_worker_info() else sample
        return {"packed": packed, "width": sample["width"], "height": sample["height"]}


class Loader:
    """``build(mapper=mapper)``, where ``build`` is one of detectron2's loader builders."""

    def __init__(
        self,
        build: Callable[..., Any],
        mapper: Callable[[_Sample], _Sample],
        by_value: bool = False,
    ) -> None:
        has_shm = os.path.isdir("/dev/shm")
        by_value |= has_shm and shutil.disk_usage("/dev/shm").free < _AMPLE_SHARED_MEMORY
        self.batches = build(mapper=_Packer(mapper, by_value))
        self.dataset = self.batches.dataset
        # Grouping by aspect ratio wraps torch's loader.
        _fork_workers(self.batches if isinstance(self.batches, DataLoader) else self.dataset)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[_Sample]]:
        try:
            for batch in self.batches:
                # torch would raise a worker's death from a signal handler, in the middle of a step.
                if threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                yield [_unpacked(sample["packed"]) for sample in batch]
        except (RuntimeError, OSError, EOFError) as error:
            cause = str(error).strip().rpartition("\n")[2] or type(error).__name__
            raise InputError(
                f"The data loader stopped: {cause}\n"
                "If the system killed a worker for its memory, lower DATALOADER.NUM_WORKERS."
            ) from error


def _fork_workers(loader: DataLoader[Any]) -> None:
    """With Python 3.14's default, each worker would import torch and run the user's script anew."""
    if loader.num_workers and multiprocessing.get_start_method() == "forkserver":
        loader.multiprocessing_context = "fork"


def _unpacked(packed: Any) -> _Sample:
    if isinstance(packed, InputError):
        raise packed
    return pickle.loads(packed) if isinstance(packed, bytes) else packed
