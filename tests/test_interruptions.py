"""Whatever stops a job, its finished work stays, and it says how to go on."""

import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from detectron2.utils import comm

from acfpn_cli import main, train_main
from acfpn_d2 import InputError, Predictor, Trainer
from acfpn_d2.training import plan
from acfpn_d2.training.launch import Cluster, launch

from .support import ROOT, config_for, load, refusal, scores, start, tiny_args
from .test_predict import STORED, predict
from .test_runs import trainer_for, wait_for


def fail_at(monkeypatch, count, fail):
    calls, detect = [], Predictor.detect
    monkeypatch.setattr(
        Predictor,
        "detect",
        lambda *args: fail() if calls.append(0) or len(calls) == count else detect(*args),
    )
    return calls


def test_predict_goes_on_after_an_exception_and_only_with_the_same_job(
    coco, tmp_path, monkeypatch, capsys
):
    inputs, out = [coco.folder, "--threshold", 0], coco.folder / "out"
    expected = predict(*inputs, output=tmp_path / "whole")
    first_three = [row for row in expected if row["image_id"] <= 3]
    calls = fail_at(monkeypatch, 4, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        predict(*inputs, output=out)
    assert json.loads((out / "predictions.json").read_text()) == first_three
    other = ["predict", STORED, coco.folder, "--threshold", 0.1, "--output", out]
    assert "unfinished job" in refusal(capsys, other, main)
    assert predict(*inputs, output=out) == expected
    assert len(calls) == 4 + 3
    assert "is in use" in refusal(capsys, ["predict", STORED, *inputs, "--output", out], main)


def test_a_second_ctrl_c_loses_no_finished_image(coco, tmp_path, monkeypatch):
    fail_at(monkeypatch, 4, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(SystemExit, match="130"):
        predict(coco.folder, "--threshold", 0, output=tmp_path / "out")
    rows = json.loads((tmp_path / "out/predictions.json").read_text())
    assert {row["image_id"] for row in rows} == {1, 2, 3}


@pytest.mark.parametrize("stop", ["SIGKILL", "SIGHUP", "a full disk"])
def test_predicts_results_outlive_it(coco, tmp_path, stop):
    for number in range(7, 60):
        shutil.copy(coco.image(1 + number % 6), coco.image(number))
    inputs, out = [coco.folder, "--threshold", "0", "--no-pictures"], tmp_path / "out"
    expected = predict(*inputs, output=tmp_path / "whole")

    def limit():
        if stop == "a full disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    command = [sys.executable, "-B", "-m", "acfpn_d2", "predict", STORED, *inputs, "--output", out]
    with subprocess.Popen(command, cwd=ROOT, preexec_fn=limit, stderr=subprocess.PIPE) as job:
        while stop.startswith("SIG") and job.poll() is None:
            if (out / ".unfinished").exists() and "\n" in (out / ".unfinished").read_text():
                job.send_signal(getattr(signal, stop))
                break
        assert b"Traceback" not in job.communicate()[1]
    assert job.returncode == {"SIGKILL": -9, "SIGHUP": 129, "a full disk": 1}[stop]
    so_far = json.loads((out / "predictions.json").read_text())
    assert 0 < len(so_far) < len(expected)
    assert predict(*inputs, output=out) == expected
    for name in ("labels.json", "counts.csv"):
        assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def children(pid):
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


@pytest.mark.skipif(sys.platform != "linux", reason="finds the worker in /proc")
def test_a_killed_worker_saves_the_run_and_is_named(coco, tmp_path):
    pairs = ("SOLVER.MAX_ITER", 9999, "SOLVER.CHECKPOINT_PERIOD", 3, "DATALOADER.NUM_WORKERS", 1)
    with start(tiny_args(tmp_path / "run", coco.save(), *pairs)) as process:
        try:
            wait_for(tmp_path / "run/last_checkpoint", process)
            os.kill(children(process.pid)[-1], signal.SIGKILL)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 1 and "Traceback" not in output, output
    assert "loader stopped" in output and "Go on with --resume" in output


def fail_in_the_second_process(data, folder, where):
    cfg = config_for(data, folder, "SOLVER.MAX_ITER", 9, "DATASETS.TEST", ())

    def fail(*_):
        if comm.get_rank() == 1 and trainer.iter == 3:
            raise InputError("It broke.")

    class Failing(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            for batch in super().build_train_loader(cfg):
                yield (where == "loader" and fail()) or batch

    trainer = Failing(cfg)
    trainer.model.register_forward_pre_hook(lambda *_: fail() if where == "model" else None)
    try:
        trainer.train()
    except Exception as error:
        (folder / f"error{comm.get_rank()}").write_text(str(error))
    os._exit(0)  # the group may be broken


@pytest.mark.parametrize("where", ["loader", "model"])
def test_a_failure_in_another_process_loses_no_step(coco, tmp_path, where):
    launch(Cluster(processes=2), "cpu", fail_in_the_second_process, coco.save(), tmp_path, where)
    assert load(tmp_path / "model_0000002.pth")["iteration"] == 2
    assert where == "model" or (tmp_path / "error0").read_text() == "It broke."


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_folder_that_takes_no_more_gets_one_message(coco, tmp_path, monkeypatch, code):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    def fill(trainer):
        if trainer.iter == 1:
            monkeypatch.setattr(os, "fsync", refuse)

    cfg = config_for(coco.save(), tmp_path / "run", "SOLVER.CHECKPOINT_PERIOD", 2)
    message = rf"can't be written: {os.strerror(code)}\.\nThe last good .*model_0000001"
    with pytest.raises(InputError, match=message):
        trainer_for(cfg, fill).train()


def test_a_read_only_folder_is_refused_in_words(finished_run, capsys, monkeypatch):
    def refuse(path, *_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    monkeypatch.setattr("acfpn_d2.training.run_folder.locked", refuse)
    message = refusal(capsys, ["--resume", "OUTPUT_DIR", finished_run[0]])
    assert "Read-only" in message and "model_final.pth" in message


def test_a_run_outlives_the_deletion_of_its_folder(coco, tmp_path):
    def delete(trainer):
        if trainer.iter == 1:
            shutil.rmtree(tmp_path / "run")

    trainer = trainer_for(config_for(coco.save(), tmp_path / "run"), delete)
    with pytest.raises(InputError, match=r"(?s)was deleted.*last good.*model_0000002"):
        trainer.train()
    train_main(["--resume", "OUTPUT_DIR", str(tmp_path / "run")])
    assert load(tmp_path / "run/model_final.pth")["iteration"] == 3


@pytest.mark.parametrize("during", [(plan.schedule, "check"), (Trainer, "resume_or_load")])
def test_a_stop_during_start_up_can_be_resumed(coco, tmp_path, monkeypatch, capsys, during):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(*during, lambda *_: signal.raise_signal(signal.SIGTERM))
        train_main(tiny_args(tmp_path / "run", coco.save()))
    assert stop.value.code == 143 and "--resume" in capsys.readouterr().out
    train_main(["--resume", "OUTPUT_DIR", str(tmp_path / "run")])
    assert scores(tmp_path / "run")["scored"]["steps"] == 4


def test_a_stop_during_the_last_evaluation_tells_of_the_save(coco, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "test", lambda *_: signal.raise_signal(signal.SIGHUP))
        train_main(tiny_args(tmp_path / "run", coco.save()))
    assert "SIGHUP: Stopped after step 4, saved as" in capsys.readouterr().out
    train_main(["--resume", "OUTPUT_DIR", str(tmp_path / "run")])
    assert scores(tmp_path / "run")["scored"]["steps"] == 4
