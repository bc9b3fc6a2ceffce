"""Starting one process for each GPU, or several on the CPU."""

import multiprocessing
import socket
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from detectron2.engine import launch as launch_on_gpus
from torch.multiprocessing import ProcessExitedException, spawn

from ..errors import InputError
from ..signals import handling_stop_signals


@dataclass(frozen=True)
class Cluster:
    """detectron2's ``--num-gpus``, ``--num-machines``, ``--machine-rank`` and ``--dist-url``."""

    processes: int = 1
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"

    @property
    def world_size(self) -> int:
        return self.processes * self.machines

    def check(self, device: str) -> None:
        if self.processes < 1 or not 0 <= self.machine_rank < self.machines:
            raise InputError(
                "--num-gpus and --num-machines must be at least 1, and --machine-rank less than "
                "--num-machines. To run on the CPU, add MODEL.DEVICE cpu."
            )
        if self.machines > 1 and self.url == "auto":
            raise InputError("Several machines need --dist-url tcp://FIRST_MACHINE:PORT.")
        if self.world_size == 1 or device == "cpu":
            return
        if (found := torch.cuda.device_count()) < self.processes:
            way_out = f"Use --num-gpus {found}" if found else "Leave it out to run on the CPU"
            raise InputError(
                f"--num-gpus is {self.processes}, but this machine has {found} GPUs. {way_out}."
            )
        if device != "cuda":
            raise InputError(f"MODEL.DEVICE is {device}, but must be cuda for several GPUs.")


def launch(cluster: Cluster, device: str, function: Callable[..., Any], *args: Any) -> None:
    """Run ``function(*args)`` in each of this machine's processes, as one process group."""
    received: list[int] = []

    def pass_on(number: int, _: FrameType | None) -> None:
        received.append(number)
        for child in multiprocessing.active_children():
            child.terminate()  # SIGTERM, on which a training process saves

    with handling_stop_signals(pass_on):
        try:
            if device == "cpu":
                url = _loopback_url() if cluster.url == "auto" else cluster.url
                spawn(_cpu_process, (cluster, url, function, args), cluster.processes)
            else:
                layout = (cluster.processes, cluster.machines, cluster.machine_rank, cluster.url)
                launch_on_gpus(function, *layout, args=args)
        except ProcessExitedException as stopped:
            if stopped.exit_code > 0:  # the process has said why
                raise SystemExit(stopped.exit_code) from None
            if not received:
                raise
    if received:
        raise SystemExit(128 + received[0])


def _loopback_url() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def _cpu_process(
    local_rank: int, cluster: Cluster, url: str, function: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    """detectron2's launcher insists on NCCL: always in 0.6, and later wherever there is a GPU."""
    rank = cluster.machine_rank * cluster.processes + local_rank
    torch.set_num_threads(max(torch.get_num_threads() // cluster.processes, 1))
    dist.init_process_group("gloo", init_method=url, world_size=cluster.world_size, rank=rank)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()
