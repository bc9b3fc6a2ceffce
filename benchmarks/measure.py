"""The time and the memory of a call, on the CPU or on CUDA."""

import statistics
import time
from itertools import accumulate

import torch


def seconds(call, device):
    wait = getattr(torch, device).synchronize
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def median_seconds(calls, device, rounds):
    """The calls alternate, so that a change in the machine's load hits them all."""
    times = [[seconds(call, device) for call in calls] for _ in range(rounds)]
    return [statistics.median(own) for own in zip(*times, strict=True)]


def peak_bytes(call, device):
    """The most that torch's allocator hands out during a call, beyond what it had before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
