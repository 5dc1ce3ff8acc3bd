"""What a piece of work really allocates, by the allocator's own count."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch


def peak_bytes(work, on_gpu=False):
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before, _ = torch.cuda.memory_allocated(), work()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return int(max(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())])))


@contextmanager
def room_of(trainer, size):
    """Limit a trainer to `size` bytes beside its weights. What else the process holds varies by more than a test takes."""
    weights = sum(tensor.nbytes for tensor in [*trainer.model.parameters(), *trainer.model.buffers()])
    trainer.args.memory_limit = str(weights + size)
    with (
        patch("trl_ext.memory.estimate.used_and_free", lambda _: (weights, 1 << 40)),
        patch("trl_ext.memory.evaluating.used_and_free", lambda _: (weights, 1 << 40)),
    ):
        yield
