"""How busy the ranks are, and what a stream costs each. Two ranks are real processes, on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from datasets import IterableDataset
from torch.distributed.elastic.utils.distributed import get_free_port

import trl_ext
from benchmarks.common import build_trainer, chats, show, vocabularies
from trl_ext.core import shared_prefixes
from trl_ext.fold import deal, loads_of
from trl_ext.prepare.tokens import engine
from trl_ext.training import AtTrainBegin

_STEPS = 200


def _trainer(rows: object, **options: object) -> trl_ext.SFTTrainer:
    tokenizer = vocabularies.tokenizer()
    model = vocabularies.tiny_model(
        tokenizer, "llama", hidden_size=16, num_hidden_layers=1, max_position_embeddings=32768
    )
    return build_trainer("ours", model, tokenizer, rows, **options)


def _tool_chats(data: Path) -> object:
    return trl_ext.load_data(data / "glaive_toolcall_en_demo.json")


def _share(loads: np.ndarray) -> float:
    """`loads` has a row for each step, which takes as long as its busiest rank."""
    return float(loads.mean(1).sum() / loads.max(1).sum())


def busy(data: Path, scale: float) -> None:
    examples = _trainer(_tool_chats(data)).train_dataset
    through_the_last_label = (np.flatnonzero(np.array(labels) != -100)[-1] for labels in examples["labels"])
    rows = [np.array(ids[:end]) for ids, end in zip(examples["input_ids"], through_the_last_label, strict=True)]
    for name, kept in (("all rows", rows), ("without the longest", sorted(rows, key=len)[:-1])):
        for ranks, batch in ((2, 4), (2, 16), (8, 32), (64, 256)):
            show(f"busy, {ranks} ranks at {batch}, {name}", **_dealt(kept, ranks, batch))
    loads = np.array(_on_ranks(2, "count_tokens", data)).T
    uneven = loads[loads.max(1).argmax()].tolist()
    others = _share(np.delete(loads, loads.max(1).argmax(), 0))
    show("busy, 2 real ranks at 16", steps=len(loads), dealt=_share(loads), longest_step=uneven, other_steps=others)


def _dealt(rows: list[np.ndarray], ranks: int, batch: int) -> dict[str, float]:
    """No rank can be less busy than the longest row makes it, which gives what is `possible`."""
    before, after, least, start = [], [], 0.0, time.perf_counter()
    for seed in range(_STEPS):
        drawn = [rows[index] for index in np.random.default_rng(seed).permutation(len(rows))[:batch]]
        order, shared = map(np.array, shared_prefixes(drawn))
        lengths, given = np.array([len(drawn[index]) for index in order]), order % ranks
        before.append(loads_of(lengths, shared, given, ranks))
        after.append(loads_of(lengths, shared, deal(lengths, shared, given, ranks), ranks))
        least += max(lengths.max(), after[-1].mean())
    seconds, (drawn, dealt) = (time.perf_counter() - start) / _STEPS, np.array([before, after])
    shares = {"as_drawn": _share(drawn), "dealt": _share(dealt), "possible": float(dealt.mean(1).sum() / least)}
    return shares | {"speed_up": float(drawn.max(1).sum() / dealt.max(1).sum()), "seconds_to_deal": seconds}


def stream(data: Path, scale: float) -> None:
    seconds = {ranks: max(_on_ranks(ranks, "time_a_stream", data)) for ranks in (1, 2, 4)}
    for ranks, took in seconds.items():
        show(f"a stream on {ranks} ranks", cpu_seconds_of_a_rank=took, ratio=took / seconds[1])


def _on_ranks(count: int, work: str, data: Path) -> list:
    with tempfile.TemporaryDirectory() as folder:
        launch = ["-m", "torch.distributed.run", f"--nproc-per-node={count}", "--master-addr=127.0.0.1"]
        command = [sys.executable, *launch, f"--master-port={get_free_port()}", "-m", __name__, work, str(data), folder]
        variables = {"GLOO_SOCKET_IFNAME": "lo", "HF_DATASETS_CACHE": folder, "RAYON_NUM_THREADS": "1"}
        subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(count)]


def count_tokens(data: Path) -> list[int]:
    """Return the tokens that reach this rank's embedding in each step of an epoch."""
    trainer = _trainer(_tool_chats(data), per_device_train_batch_size=8, num_train_epochs=1, dataloader_drop_last=True)
    tokens: dict[int, int] = {}

    def count(_: object, inputs: tuple) -> None:
        tokens[trainer.state.global_step] = tokens.get(trainer.state.global_step, 0) + inputs[0].numel()

    embedding = trainer.model.get_input_embeddings()
    trainer.callback_handler.callbacks.append(AtTrainBegin(lambda: embedding.register_forward_pre_hook(count)))
    trainer.train()
    return list(tokens.values())


def time_a_stream(data: Path) -> float:
    """Return the CPU seconds in which this rank draws its batches of 20,000 chats."""
    rows = list(chats(data, 22_000))
    engine.CHARACTERS_TO_REPAY_LOADING = 0  # as in a long run, which has loaded the fast tokenizer
    trainer = _trainer(IterableDataset.from_generator(lambda: iter(rows)), max_steps=1)
    trainer.get_batch_samples(batches := iter(trainer.get_train_dataloader()), 1, trainer.args.device)
    start = time.process_time()
    for _ in range(0, 20_000, 5 * trainer.args.train_batch_size * trainer.args.world_size):
        trainer.get_batch_samples(batches, 5, trainer.args.device)
    return time.process_time() - start


if __name__ == "__main__":
    result = globals()[sys.argv[1]](Path(sys.argv[2]))
    Path(sys.argv[3], f"{os.environ['RANK']}.json").write_text(json.dumps(result))
