"""How large an image may be, and how memory is used."""

import gc
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image

from .errors import InputError

MAX_PIXELS = 256_000_000  # phones give up to 200 million
MAX_INPUT_PIXELS = 32_000_000  # 30 times COCO's. The gates' time grows with the square

# Pillow's default would refuse those photos. A limit that the program has chosen stands.
if Image.MAX_IMAGE_PIXELS == 2**30 // 4 // 3:
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS


def check_input_size(height: int, width: int) -> None:
    if height * width > MAX_INPUT_PIXELS:
        raise InputError(
            f"The model would be given {width}x{height} pixels, but takes {MAX_INPUT_PIXELS:,} at "
            "most. Lower INPUT.MIN_SIZE_* and MAX_SIZE_*, or work in tiles with --tile."
        )


def memory_bytes() -> int:
    """The machine's memory, or this process's or its container's share of it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


@contextmanager
def without_cycle_collection() -> Iterator[None]:
    """The collector would scan millions of fresh, acyclic objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
