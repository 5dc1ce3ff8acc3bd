"""Keep processes in step: what fails on one rank fails on all, so none is left waiting."""

import atexit
import gc
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import accumulate, pairwise
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object, reduce

T = TypeVar("T")
_MOST_SILENCE = 300  # seconds
_is_alone = ContextVar("is_alone", default=False)


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized() and PartialState().num_processes > 1


def is_distributed() -> bool:
    return _has_ranks() and not _is_alone.get()


def is_main_process() -> bool:
    return not _has_ranks() or PartialState().is_main_process


def rank_and_ranks() -> tuple[int, int]:
    return (PartialState().process_index, PartialState().num_processes) if is_distributed() else (0, 1)


@contextmanager
def acting_alone() -> Iterator[None]:
    """Let no function of this module wait for the other ranks in the block."""
    token = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(token)


def from_every_rank(value: T) -> list[T]:
    return gather_object([value]) if is_distributed() else [value]


def exchanged(values: Sequence[T]) -> list[T]:
    """Send each rank the value that has its number, and return what each rank sent to this one."""
    own, device = PartialState().process_index, PartialState().device
    sent = [pickle.dumps(None if rank == own else value) for rank, value in enumerate(values)]
    sizes = torch.tensor(list(map(len, sent)), device=device)
    torch.distributed.all_to_all_single(coming := torch.empty_like(sizes), sizes)
    ends = list(accumulate(received_sizes := coming.tolist(), initial=0))
    received = torch.empty(ends[-1], dtype=torch.uint8, device=device)
    joined = torch.frombuffer(bytearray().join(sent), dtype=torch.uint8).to(device)
    torch.distributed.all_to_all_single(received, joined, received_sizes, list(map(len, sent)))
    data = received.cpu().numpy().data
    return [values[own] if rank == own else pickle.loads(data[a:b]) for rank, (a, b) in enumerate(pairwise(ends))]


def on_any_rank(condition: bool) -> bool:
    if not is_distributed():
        return condition
    return bool(reduce(torch.tensor(int(condition), device=PartialState().device), "sum"))


@contextmanager
def failing_together() -> Iterator[None]:
    """Raise on every rank the exception of the first rank that had one. Every rank must enter the block."""
    if not is_distributed():
        yield
        return
    failure = None
    try:
        yield
    except Exception as error:
        if getattr(error, "is_on_every_rank", False):  # by a block inside this one, which another rank may have missed
            raise
        failure = error
    if on_any_rank(failure is not None):
        rank, first = next((rank, error) for rank, error in enumerate(from_every_rank(_portable(failure))) if error)
        failure = failure if failure and rank == PartialState().process_index else first
        vars(failure)["is_on_every_rank"] = True
        raise failure


@contextmanager
def group_kept_alive() -> Iterator[None]:
    """Keep the process group alive until any DDP model created in the block is gone, and destroy it only at exit.

    A script may train again, and a group can't be made twice from one rendezvous. If DDP drops the last reference to
    a Gloo group, it holds the GIL while it waits for a thread that needs the GIL.
    """
    group = torch.distributed.group.WORLD if is_distributed() else None
    yield
    if group:
        atexit.register(lambda: torch.distributed.is_initialized() and torch.distributed.destroy_process_group())
        gc.collect()  # a trainer is part of cycles, and a thread that outlives the interpreter aborts the process
    del group


def _portable(error: Exception | None) -> Exception | None:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def main_first(work: Callable[[], T]) -> T:
    """Run `work` on the main process, then on each node's first, then on the rest, which find a warm cache."""
    if not is_distributed():
        return work()
    state = PartialState()
    my_turn = 0 if state.is_main_process else 1 if state.is_local_main_process else 2
    for turn in range(3):
        with failing_together(), however_long(is_working=turn == my_turn):
            if turn == my_turn:
                result = work()
    return result


@contextmanager
def however_long(*, is_working: bool = True) -> Iterator[None]:
    """Leave the block together, without waiting in a collective, which `ddp_timeout` would end.

    The ranks that work show in the rendezvous store that they are alive. If none does, the next collective waits.
    """
    if not is_distributed():
        yield
        return
    store, key = torch.distributed.group.WORLD.get_group_store(), from_every_rank(uuid.uuid4().hex)[0]
    is_done = threading.Event()

    def beat() -> None:
        while is_working and not is_done.wait(1):
            store.add(f"{key}/beats", 1)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
        store.add(f"{key}/done", 1)
        beats, heard, pause = 0, time.monotonic(), 0.001
        while store.add(f"{key}/done", 0) < PartialState().num_processes and time.monotonic() - heard < _MOST_SILENCE:
            time.sleep(pause := min(2 * pause, 0.5))
            if (now := store.add(f"{key}/beats", 0)) != beats:
                beats, heard = now, time.monotonic()


def nodes_and_disks(folder: Path) -> tuple[int, int]:
    """Count the nodes, and the disks on which they have this folder. Each leaves a mark, and looks for the others'."""
    if not is_distributed() or sum(from_every_rank(is_first := PartialState().is_local_main_process)) == 1:
        return 1, 1
    mark = folder / f".node-{uuid.uuid4().hex}"
    with suppress(OSError):  # whoever must write there says so
        folder.mkdir(parents=True, exist_ok=True)
        mark.touch()
    marks = [name for name in from_every_rank(mark.name if is_first and mark.exists() else None) if name]
    seen = from_every_rank(frozenset(name for name in marks if (folder / name).exists()))
    with suppress(OSError):
        mark.unlink()
    return len(marks), max(len(set(filter(None, seen))), 1)
