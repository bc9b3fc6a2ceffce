"""``--minutes``, on a clock that only steps and evaluations move."""

import json
import signal
from time import monotonic
from types import SimpleNamespace

import pytest

from acfpn_cli import train_main
from acfpn_d2 import Trainer
from acfpn_d2.config import Draft
from acfpn_d2.evaluation.evaluator import Evaluator
from acfpn_d2.training import budget

from .support import load, refusal, start, tiny_args
from .test_processes import finish

COSINE = ["SOLVER.LR_SCHEDULER_NAME", "WarmupCosineLR"]


@pytest.fixture
def clock(monkeypatch):
    """A step takes ``step(number)`` seconds, and scoring an image 5."""
    clock = SimpleNamespace(start=monotonic(), spent=0, step=lambda _: 30, stop_at=None, rates=[])
    run_step, process = Trainer.run_step, Evaluator.process

    def timed_step(trainer):
        clock.spent += clock.step(trainer.iter)
        clock.rates.append(trainer.optimizer.param_groups[0]["lr"])
        if trainer.iter == clock.stop_at:
            signal.raise_signal(signal.SIGTERM)
        run_step(trainer)

    def timed_process(*args):
        clock.spent += 5
        process(*args)

    def now():
        return clock.start + clock.spent

    monkeypatch.setattr(Trainer, "run_step", timed_step)
    monkeypatch.setattr(Evaluator, "process", timed_process)
    monkeypatch.setattr(budget, "monotonic", now)
    monkeypatch.setattr("acfpn_cli.time", SimpleNamespace(monotonic=now))
    return clock


@pytest.mark.parametrize("step", [lambda _: 30, lambda number: 15 if number < 10 else 45])
def test_the_run_ends_on_time_with_its_whole_schedule(coco, tmp_path, clock, step):
    clock.step = step
    train_main(tiny_args(tmp_path, coco.save(), *COSINE, flags=["--minutes", 15]))
    assert clock.spent == pytest.approx(900, rel=0.05)
    assert max(clock.rates) > 0.009 and clock.rates[-1] < 0.0003
    stored = Draft(tmp_path / "config.yaml").cfg.SOLVER
    assert (len(clock.rates), 0) == (stored.MAX_ITER, stored.MINUTES)
    assert load(tmp_path / "model_final.pth")["iteration"] == len(clock.rates) - 1


def test_a_stepped_schedule_gets_its_drops(coco, tmp_path, clock):
    train_main(tiny_args(tmp_path, coco.save(), flags=["--minutes", 12]))
    assert clock.rates[len(clock.rates) // 2] == pytest.approx(0.01)
    assert clock.rates[-1] == pytest.approx(0.0001)


@pytest.mark.parametrize("again", ["bare", "with the config", "with the whole command"])
def test_a_resumed_run_has_the_rest_of_its_budget(coco, tmp_path, clock, again):
    clock.stop_at, data = 9, coco.save()
    with pytest.raises(SystemExit, match="143"):
        train_main(tiny_args(tmp_path, data, *COSINE, flags=["--minutes", 15]))
    clock.start += 5000
    clock.step = lambda _: 40
    flags = ["--resume", *(["--minutes", 15] if "whole" in again else [])]
    bare = ["--resume", "OUTPUT_DIR", str(tmp_path)]
    train_main(bare if again == "bare" else tiny_args(tmp_path, data, *COSINE, flags=flags))
    assert clock.spent == pytest.approx(900, rel=0.05)
    assert clock.rates[10] > 0.005 and clock.rates[-1] < 0.0003


def test_a_finished_run_goes_on_only_with_a_larger_budget(coco, tmp_path, clock):
    def resume(minutes):
        train_main(tiny_args(tmp_path, coco.save(), flags=["--resume", "--minutes", minutes]))
        return len(clock.rates)

    steps = resume(6)
    assert resume(6) == steps
    before = clock.spent
    assert resume(12) > steps
    assert clock.spent - before == pytest.approx(360, rel=0.15)


def test_two_lengths_are_refused(coco, tmp_path, capsys):
    flags = ["--minutes", 1]
    for args in (
        tiny_args(tmp_path, coco.save(), flags=[*flags, "--epochs", 2]),
        tiny_args(tmp_path, coco.save(), "SOLVER.MAX_ITER", 9, flags=flags),
    ):
        assert "both set the run's length" in refusal(capsys, args)


def test_several_processes_end_at_the_same_step(coco, tmp_path):
    finish(start(tiny_args(tmp_path, coco.save(), flags=["--minutes", 0.05, "--num-gpus", 2])))
    last = json.loads((tmp_path / "inference/scores.json").read_text())["scored"]["steps"]
    assert last == Draft(tmp_path / "config.yaml").cfg.SOLVER.MAX_ITER
