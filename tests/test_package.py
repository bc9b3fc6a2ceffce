import subprocess
import sys

from benchmarks import context_block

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
