"""A run is never lost, overwritten or resumed differently."""

import os
import shutil
import signal
import time

import pytest
import torch
from detectron2.engine import AMPTrainer, hooks

from acfpn_cli import train_main
from acfpn_d2 import InputError, Trainer
from acfpn_d2.training.run_folder import RunFolder

from .support import config_for, load, refusal, start, tiny_args

RESUME = ["--resume"]


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run[0], tmp_path / "run"), finished_run[1]


def checkpoints(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.pth")}


def trainer_for(cfg, after_step=None, resume=False):
    """One whose every step has the same images and samples, so that runs can be compared."""
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume)
    trainer.model.register_forward_pre_hook(lambda *_: torch.manual_seed(trainer.iter) and None)
    trainer.register_hooks([hooks.CallbackHook(after_step=after_step)])
    return trainer


@pytest.fixture
def one_image(coco):
    del coco.images[1:], coco.annotations[2:]
    return coco.save()


def test_a_stopped_and_resumed_run_equals_an_unbroken_one(one_image, tmp_path):
    def make(folder, **options):
        steps = ("SOLVER.MAX_ITER", 6, "SOLVER.STEPS", (3,), "INPUT.RANDOM_FLIP", "none")
        torch.manual_seed(0)
        return trainer_for(config_for(one_image, tmp_path / folder, *steps), **options)

    unbroken = make("unbroken")
    unbroken.train()
    stopped = make(
        "broken", after_step=lambda t: t.iter == 2 and signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(SystemExit) as stop:
        stopped.train()
    assert stop.value.code == 143
    resumed = make("broken", resume=True)
    assert resumed.start_iter == 4
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(0.001)
    resumed.train()
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


def test_the_amp_scaler_is_restored(coco, tmp_path):
    def with_scaler(scale):
        trainer = Trainer(config_for(coco.save(), tmp_path))
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        trainer._trainer = AMPTrainer(trainer.model, [], trainer.optimizer, grad_scaler=scaler)
        return trainer

    saved = with_scaler(8.0)
    saved.checkpointer.save("model_0000000", iteration=0)
    resumed = with_scaler(512.0)
    resumed.resume_or_load()
    assert resumed._trainer.grad_scaler.get_scale() == 8


def test_a_finished_run_is_not_overwritten(run, capsys):
    folder, data = run
    before = checkpoints(folder), (folder / "config.yaml").read_bytes()
    assert "--resume" in refusal(capsys, tiny_args(folder, data, "SOLVER.BASE_LR", 0.1))
    with pytest.raises(InputError, match="already holds a run"):
        Trainer(config_for(data, folder)).train()
    train_main(["--resume", "OUTPUT_DIR", str(folder)])
    assert (checkpoints(folder), (folder / "config.yaml").read_bytes()) == before


def test_an_extended_run_takes_the_new_rate_and_keeps_its_first_end(run, capsys):
    folder, _ = run
    first_end = (folder / "model_final.pth").read_bytes()
    changes = ["SOLVER.MAX_ITER", "14", "SOLVER.BASE_LR", "0.003"]
    train_main(["--resume", "OUTPUT_DIR", str(folder), *changes])
    assert "SOLVER.BASE_LR 0.003 (was 0.01)" in capsys.readouterr().out
    state = load(folder / "model_final.pth")["trainer"]
    assert state["_trainer"]["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.0003)
    saved = checkpoints(folder)
    assert saved.pop("model_final_0000003.pth") == first_end
    periodic = {f"model_{step:07}.pth" for step in (7, 9, 11)}
    assert set(saved) == {*periodic, "model_best.pth", "model_final.pth"}


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ((), "SOLVER.CHECKPOINT_PERIOD was 2"),  # an override that was forgotten
        (("MODEL.ACFPN.AM.POOLING", "max"), "POOLING was avg"),
        (("MODEL.WEIGHTS", "other.pth"), "MODEL.WEIGHTS was"),
        (("SOLVER.IMS_PER_BATCH", 1), "IMS_PER_BATCH was 2"),
        (("SOLVER.MAX_ITER", 3), "4 steps are done"),
    ],
)
def test_a_change_that_resuming_would_ignore_is_refused(run, capsys, pairs, message):
    assert message in refusal(capsys, tiny_args(*run, *pairs, flags=RESUME))


def test_a_run_of_the_stock_trainer_is_not_resumed_without_its_optimizer(run, capsys):
    folder, data = run
    torch.save(
        {"model": load(folder / "model_final.pth")["model"], "iteration": 3}, folder / "stock"
    )
    (folder / "stock").replace(folder / "model_final.pth")
    assert "MODEL.WEIGHTS" in refusal(capsys, tiny_args(folder, data, flags=RESUME))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    folder = RunFolder(str(tmp_path))
    folder.save("model_best", {"score": 1})
    with pytest.raises(Exception, match="pickle|local"):  # noqa: RUF043
        folder.save("model_best", {"score": lambda: 2})
    assert os.listdir(tmp_path) == ["model_best.pth"]
    assert load(tmp_path / "model_best.pth") == {"score": 1}


def test_the_best_weights_are_kept_across_a_resume(coco, tmp_path, monkeypatch):
    scores = iter([10.0, 30.0, float("nan"), 20.0, 25.0])
    monkeypatch.setattr(Trainer, "test", lambda *_: {"segm": {"AP": next(scores)}})
    for steps in (4, 5):
        cfg = config_for(coco.save(), tmp_path, "TEST.EVAL_PERIOD", 1, "SOLVER.MAX_ITER", steps)
        trainer_for(cfg, resume=True).train()
    best = load(tmp_path / "model_best.pth")
    assert (best["score"], best["iteration"]) == (30, 1)


@pytest.mark.parametrize("period", [1, 2])
def test_divergence_gives_advice_and_leaves_the_last_good_checkpoint(coco, tmp_path, period):
    def poison(trainer):
        if trainer.iter == 1:
            trainer.model.roi_heads.mask_head.predictor.bias.data.fill_(float("inf"))

    cfg = config_for(coco.save(), tmp_path, "SOLVER.CHECKPOINT_PERIOD", period)
    with pytest.raises(InputError, match=r"(?s)diverged at step 3.*BASE_LR.*model_0000001"):
        trainer_for(cfg, poison).train()
    trainer_for(cfg, resume=True).train()
    assert load(tmp_path / "model_final.pth")["iteration"] == 3


def test_non_finite_weights_are_never_saved(coco, tmp_path):
    trainer = Trainer(config_for(coco.save(), tmp_path))
    trainer.model.backbone.am.value.bias.data[0] = float("nan")
    with pytest.raises(FloatingPointError):
        trainer.checkpointer.save("model_final")
    assert not checkpoints(tmp_path)


def test_an_image_damaged_during_the_run_is_named_and_the_run_saved(one_image, tmp_path):
    def damage(trainer):
        if trainer.iter == 1:
            (one_image.parent / "images/img1.png").write_bytes(b"")

    with pytest.raises(InputError, match=r"img1\.png"):
        trainer_for(config_for(one_image, tmp_path), damage).train()
    assert load(tmp_path / "model_0000001.pth")["trainer"]["iteration"] == 1


def wait_for(path, process):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("number", "send", "processes"),
    [
        (signal.SIGINT, os.killpg, 1),  # Ctrl-C reaches the loader's workers too
        (signal.SIGTERM, os.killpg, 1),  # so does a cluster's scheduler
        (signal.SIGHUP, os.killpg, 1),
        pytest.param(signal.SIGTERM, os.kill, 2, marks=pytest.mark.slow),
        (signal.SIGTERM, os.killpg, 2),
    ],
)
def test_a_signal_saves_a_running_run_that_nobody_else_may_enter(
    coco, tmp_path, capsys, number, send, processes
):
    folder = tmp_path / "run"
    pairs = ("SOLVER.MAX_ITER", 9999, "SOLVER.CHECKPOINT_PERIOD", 3, "DATALOADER.NUM_WORKERS", 1)
    args = tiny_args(folder, coco.save(), *pairs, flags=["--num-gpus", processes, *RESUME])
    with start(args) as process:
        try:
            wait_for(folder / "last_checkpoint", process)
            assert "Another run" in refusal(capsys, args)
            send(process.pid, number)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 128 + number, output
    latest = RunFolder(folder).latest().source
    assert f"Stopped after step {load(latest)['iteration'] + 1}, saved as {latest}" in output
