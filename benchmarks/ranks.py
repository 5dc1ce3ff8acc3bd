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
from trl_ext.training import AtTrainBegin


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
    for ranks, batch in ((2, 4), (2, 16), (8, 32), (64, 256)):
        before, after, start = [], [], time.perf_counter()
        for seed in range(50):
            drawn = [rows[index] for index in np.random.default_rng(seed).permutation(len(rows))[:batch]]
            order, shared = map(np.array, shared_prefixes(drawn))
            lengths, given = np.array([len(drawn[index]) for index in order]), order % ranks
            before.append(loads_of(lengths, shared, given, ranks))
            after.append(loads_of(lengths, shared, deal(lengths, shared, given, ranks), ranks))
        seconds, loads = (time.perf_counter() - start) / 50, np.array([before, after])
        speed_up = float(loads[0].max(1).sum() / loads[1].max(1).sum())
        figures = {"as_drawn": _share(loads[0]), "dealt": _share(loads[1]), "speed_up": speed_up, "dealing": seconds}
        show(f"busy, {ranks} ranks at a batch of {batch}", **figures)
    loads = np.array(_on_ranks(2, "count_tokens", data)).T
    show("busy, 2 real ranks at a batch of 16", steps=len(loads), dealt=_share(loads))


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

    trainer.add_callback(AtTrainBegin(lambda: trainer.model.get_input_embeddings().register_forward_pre_hook(count)))
    trainer.train()
    return list(tokens.values())


def time_a_stream(data: Path) -> float:
    """Return the CPU seconds in which this rank draws its batches of 20,000 chats."""
    rows = list(chats(data, 21_000))
    trainer = _trainer(IterableDataset.from_generator(lambda: iter(rows)), max_steps=1)
    batches, start = iter(trainer.get_train_dataloader()), time.process_time()
    for _ in range(0, 20_000, 5 * trainer.args.train_batch_size * trainer.args.world_size):
        trainer.get_batch_samples(batches, 5, trainer.args.device)
    return time.process_time() - start


if __name__ == "__main__":
    result = globals()[sys.argv[1]](Path(sys.argv[2]))
    Path(sys.argv[3], f"{os.environ['RANK']}.json").write_text(json.dumps(result))
