import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch

from benchmarks import context_block, detector, scoring
from scripts import gpu_check

from .support import ROOT, TINY

ROOMS = [
    "config",
    "ops",
    "modeling",
    "data",
    "checkpoint",
    "inference",
    "evaluation",
    "training",
    "export",
]


def python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)


def test_importing_without_detectron2_says_how_to_get_it():
    result = python("import sys; sys.modules['detectron2'] = None; import acfpn_d2")
    assert "conda install -c conda-forge detectron2" in result.stderr


def test_a_users_program_builds_the_model_in_silence():
    result = python(
        "import acfpn_d2, detectron2.config as c, detectron2.modeling as m\n"
        "cfg = c.get_cfg(); acfpn_d2.add_acfpn_config(cfg)\n"
        f"cfg.merge_from_file({str(TINY)!r}); print(type(m.build_model(cfg).backbone).__name__)"
    )
    assert result.stdout == "ACFPN\n"
    assert "Traceback" not in result.stderr


def test_a_script_with_no_main_guard_trains_with_workers(coco, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import multiprocessing, sys\n"
        "multiprocessing.set_start_method('forkserver', force=True)  # the default since 3.14\n"
        f"sys.path.append({str(ROOT)!r}); from tests.support import config_for\n"
        "import acfpn_d2; print('started', flush=True)\n"
        "acfpn_d2.Trainer(config_for(*sys.argv[1:], 'DATALOADER.NUM_WORKERS', 1)).train()"
    )
    command = [sys.executable, script, coco.save(), tmp_path / "run"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines().count("started") == 1


def test_registering_imports_nothing_that_only_a_job_needs():
    code = "import sys, detectron2.modeling; theirs = set(sys.modules); import acfpn_d2\n"
    loaded = set(python(code + "print(*sys.modules.keys() - theirs)").stdout.split())
    assert "acfpn_d2.modeling" in loaded
    libraries = {"faster_coco_eval", "pycocotools.cocoeval", "onnx", "onnxruntime", "matplotlib"}
    libraries |= {"safetensors", "huggingface_hub", "detectron2.evaluation", "detectron2.engine"}
    assert not loaded & {*libraries, *(f"acfpn_d2.{room}" for room in ROOMS[ROOMS.index("data") :])}


def test_imports_point_one_way():
    package = ROOT / "acfpn_d2"
    assert {path.parent.name for path in package.glob("*/__init__.py")} == set(ROOMS)
    for number, room in enumerate(ROOMS):
        for file in (package / room).rglob("*.py"):
            up = "." * len(file.relative_to(package).parts)
            used = set(re.findall(rf"(?m)^ *from {re.escape(up)}(\w+)", file.read_text()))
            assert not used & set(ROOMS[number:]), file


def test_the_benchmark_runs(capsys, device):
    context_block.main(["--device", device, "--size", "2", "3", "--rounds", "1"])
    assert "kept for backward" in capsys.readouterr().out


def test_the_detector_benchmark_runs(coco, capsys, device):
    narrow = ["MODEL.RESNETS.WIDTH_PER_GROUP", 4, "MODEL.RESNETS.RES2_OUT_CHANNELS", 8]
    narrow += ["MODEL.FPN.OUT_CHANNELS", 32, "MODEL.ROI_BOX_HEAD.FC_DIM", 16]
    narrow += ["MODEL.ACFPN.CEM.DILATIONS", [1], "MODEL.ACFPN.CEM.MID_CHANNELS", 32]
    narrow += ["MODEL.ROI_MASK_HEAD.CONV_DIM", 8, "MODEL.RESNETS.NORM", "BN"]
    flags = [
        "--sizes",
        "64x96",
        "--rounds",
        1,
        "--weights",
        "",
        "--device",
        device,
        "--detections",
        2,
    ]
    switches = ["--switches", "blocked_gate"]
    detector.main(list(map(str, [coco.save(), *flags, *switches, "--set", *narrow])))
    output = capsys.readouterr().out
    assert output.count("ours, -blocked_gate") == output.count("plain AC-FPN") == 2


def test_the_scoring_benchmark_finds_no_difference(capsys):
    scoring.main(["--images", "10"])
    lines = capsys.readouterr().out.splitlines()
    assert [float(line.split()[-1]) for line in lines] == pytest.approx([0, 0], abs=1e-10)


def test_help_imports_no_torch():
    result = python(
        "import atexit, sys, acfpn_cli; atexit.register(lambda: print('torch' in sys.modules))\n"
        "acfpn_cli.main(['predict', '--help'])"
    )
    assert "--attention" in result.stdout and result.stdout.endswith("False\n")


def test_the_wheel_has_every_module_and_config(tmp_path):
    sources = {"acfpn_cli": "acfpn_cli", "acfpn_d2": "acfpn_d2", "configs": "acfpn_d2/configs"}
    for name in (*sources, "pyproject.toml", "README.md"):
        (shutil.copytree if name in sources else shutil.copy)(ROOT / name, tmp_path / name)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))).namelist())
    for folder, place in sources.items():
        files = [
            file
            for kind in ("*.py", "*.yaml", "*.txt", "*.html", "*.css")
            for file in (ROOT / folder).rglob(kind)
        ]
        assert {f"{place}/{file.relative_to(ROOT / folder)}" for file in files} <= packed


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_gpu_check_fails_without_a_gpu():
    with pytest.raises(SystemExit, match="no GPU"):
        gpu_check.main([])


@pytest.mark.parametrize(
    ("driver", "solver", "torch_has_cuda", "status"),
    [(True, 0, True, 0), (True, 0, False, 1), (True, 1, True, 1), (False, 0, False, 0)],
)
def test_with_a_driver_the_environment_has_cuda_or_fails(
    tmp_path, driver, solver, torch_has_cuda, status
):
    """On stand-ins for the driver's tool, the solver and the new environment's Python."""
    if not driver and os.path.exists("/proc/driver/nvidia/version"):
        pytest.skip("this machine has a driver")
    (tools := tmp_path / "bin").mkdir()
    bodies = {
        "nvidia-smi": f"exit {int(not driver)}",
        "micromamba": f'cp "$6" asked.yml; exit {solver}',
        "python": f"exit {int(not torch_has_cuda)}",
    }
    for name, body in bodies.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    shutil.copy(ROOT / "environment.yml", tmp_path)
    command, path = ["sh", ROOT / "scripts/create_env.sh", tmp_path], f"{tools}:{os.defpath}"
    run = subprocess.run(command, cwd=tmp_path, env={"PATH": path}, capture_output=True, text=True)
    assert (run.returncode, "CUDA" in run.stderr) == (status, bool(status))
    assert (tmp_path / "asked.yml").read_text().count("cuda*") == (2 if driver else 0)
