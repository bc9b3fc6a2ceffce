"""Several gloo processes on the CPU, through the code that several GPUs use."""

import os

import pytest
import torch
from detectron2.utils import comm

from acfpn_d2 import Trainer
from acfpn_d2.training.launch import Cluster, _loopback_url, launch

from .support import config_for, detections, load, start, tiny_args
from .test_backbone import SWITCHES


def train_each_switch(data, folder):
    torch.manual_seed(comm.get_rank())
    for number, switch in enumerate(SWITCHES):
        pairs = [item for pair in switch.items() for item in pair]
        steps = ("SOLVER.MAX_ITER", 2, "SOLVER.STEPS", (), "DATASETS.TEST", ())
        trainer = Trainer(config_for(data, folder / str(number), *pairs, *steps))
        trainer.train()  # DDP raises in the second step if the first left a parameter unused
        flat = torch.cat([p.detach().flatten() for p in trainer.model.parameters()])
        (folder / f"{number}.rank{comm.get_rank()}").write_bytes(flat.numpy().tobytes())


@pytest.mark.slow
def test_the_ranks_weights_stay_equal_under_every_switch(coco, tmp_path):
    launch(Cluster(processes=2), "cpu", train_each_switch, coco.save(), tmp_path)
    for number in range(len(SWITCHES)):
        first, second = ((tmp_path / f"{number}.rank{rank}").read_bytes() for rank in (0, 1))
        assert first == second, SWITCHES[number]


def finish(*processes):
    outputs = [process.communicate(timeout=240)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs[0]


@pytest.mark.slow
def test_two_processes_train_two_machines_resume_and_one_process_agrees(coco, tmp_path):
    data, folder = coco.save(), tmp_path / "run"
    output = finish(start(tiny_args(folder, data, flags=["--num-gpus", 2])))
    assert output.count("Results on") == 1

    flags = ["--resume", "--num-machines", 2, "--dist-url", _loopback_url(), "--machine-rank"]
    longer = [
        tiny_args(folder, data, "SOLVER.MAX_ITER", 6, flags=[*flags, rank]) for rank in (0, 1)
    ]
    assert "after step 4 of 6" in finish(*map(start, longer))
    assert load(folder / "model_final.pth")["iteration"] == 5

    weights = ("MODEL.WEIGHTS", folder / "model_final.pth")
    one_thread = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
    }  # for equal rounding
    for count in (1, 2):
        flags = ["--eval-only", "--num-gpus", count]
        finish(start(tiny_args(tmp_path / str(count), data, *weights, flags=flags), env=one_thread))
    assert len(detections(tmp_path / "1")) == 60
    assert detections(tmp_path / "1") == detections(tmp_path / "2")
