import gc
import logging
import re

import pytest
import torch
from hypothesis import settings

from acfpn_cli import train_main

from .support import CocoFile, tiny_args

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would search all of torch's modules


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report leaks


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def coco(tmp_path):
    return CocoFile(tmp_path / "set")


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The folder and the data of a short run. Tests that write to the folder copy it first."""
    root = tmp_path_factory.mktemp("finished")
    data = CocoFile(root / "set").save()
    train_main(tiny_args(root / "run", data, "SOLVER.CHECKPOINT_PERIOD", 2))
    return root / "run", data


@pytest.fixture
def warnings_logged(caplog):
    """A search through this package's warnings."""
    logger = logging.getLogger("acfpn_d2")  # a Trainer may have stopped it from propagating
    logger.addHandler(caplog.handler)
    yield lambda pattern: any(
        re.search(pattern, record.getMessage())
        for record in caplog.records
        if record.name.startswith("acfpn_d2") and record.levelno == logging.WARNING
    )
    logger.removeHandler(caplog.handler)
