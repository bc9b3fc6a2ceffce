import shutil
import subprocess
import sys
import zipfile

import pytest

from benchmarks import context_block, detector, scoring

from .support import ROOT, TINY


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
    detector.main(list(map(str, [coco.save(), *flags, "--set", *narrow])))
    assert capsys.readouterr().out.count("ours") == 2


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
        files = [file for kind in ("*.py", "*.yaml") for file in (ROOT / folder).rglob(kind)]
        assert {f"{place}/{file.relative_to(ROOT / folder)}" for file in files} <= packed
