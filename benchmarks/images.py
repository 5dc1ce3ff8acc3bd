"""Rows with images, on SmolVLM-256M: updates beside stock TRL's, `check` beside decoding, and whether it learns."""

import contextlib
import io
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image, ImageDraw, ImageFilter
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image

from benchmarks.common import build_trainer, show, timed
from benchmarks.update import ON_GPU, OPTIONS, second_update
from trl_ext.cli import main

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTIONS = ["What does it show?", "Which colour is commonest in it?", "Is it sharp?", "Describe its left half."]
_SIZES = [(640, 480), (640, 240), (300, 640), (640, 640)]
_COLOURS, _WORDS = ("red", "green", "blue", "yellow"), ("anchor", "harbour", "ferry", "island")


def _photo(seed: int, size: tuple[int, int]) -> Image.Image:
    """Smooth shapes under fine grain, which JPEG stores at about a photograph's size."""
    draw = np.random.default_rng(seed)
    shapes = np.array(Image.fromarray(draw.integers(30, 226, (9, 12, 3), np.uint8)).resize(size), np.int16)
    grain = shapes + draw.integers(-30, 31, shapes.shape)
    return Image.fromarray(grain.astype(np.uint8)).filter(ImageFilter.SMOOTH)


def _row(image: object, question: str, answer: str) -> dict[str, Any]:
    sides = {"prompt": ("user", question), "completion": ("assistant", answer)}
    return {name: [{"role": role, "content": text}] for name, (role, text) in sides.items()} | {"images": [image]}


def _trainer(side: str, rows: list[dict[str, Any]], edge: int, *, lora: bool, **options: Any) -> Any:
    """Both sides adapt the same layers. `edge` is what the processor scales an image's longer side to."""
    torch.manual_seed(0)
    processor = AutoProcessor.from_pretrained(SMOLVLM, size={"longest_edge": edge})
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    adapter = LoraConfig(r=16, target_modules=r".*text_model.*_proj") if lora else None
    options = {"max_length": None, "learning_rate": 1e-4 if lora else 1e-5, "use_cpu": not ON_GPU} | options
    return build_trainer(side, model, processor, Dataset.from_list(rows), adapter, **options)


def updates(data: Path | None, scale: float) -> None:
    """The second update of four rows. Stock runs with its checkpointing, and `tuned` without it."""
    answer = "Patches of colour that run into each other, with a fine grain over all of them."
    four = [_row(_photo(n, _SIZES[0]), question, answer) for n in range(2) for question in _QUESTIONS]
    mixed = [_row(_photo(n, _SIZES[n % 4]), _QUESTIONS[n % 4], answer) for n in range(8)]
    options = OPTIONS | {"gradient_accumulation_steps": 4}
    for name, rows, edge, lora in (
        ("four questions, LoRA", four, 512, True),
        ("four questions, all weights", four, 512, False),
        ("mixed sizes, LoRA", mixed, 1024, True),
    ):
        sides = {"stock": ("stock", {}), "tuned": ("stock", {"activation_checkpointing": False}), "ours": ("ours", {})}
        found = {
            label: second_update(_trainer(side, rows, edge, lora=lora, **options | own))
            for label, (side, own) in sides.items()
        }
        ratios = {f"{label}_over_ours": found[label][0] / found["ours"][0] for label in ("stock", "tuned")}
        show(name, **{label: seconds for label, (seconds, _) in found.items()}, **ratios)


def check(data: Path | None, scale: float) -> None:
    """Each row has a file of its own, of one of 200 sizes of about a megapixel. The libraries are imported already."""
    count, draw = int(10_000 * scale), random.Random(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        photos = []
        for seed in range(min(200, count)):
            size = (1280, draw.randint(640, 1100))
            _photo(seed, size[:: draw.choice((1, -1))]).save(buffer := io.BytesIO(), "JPEG", quality=85)
            photos.append(buffer.getvalue())
        rows = [_row(f"{n}.jpg", _QUESTIONS[n % 4], f"Patches of colour, number {n}.") for n in range(count)]
        for n, row in enumerate(rows):
            Path(row["images"][0]).write_bytes(photos[n % len(photos)] + str(n).encode())  # so each has its own digest
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        with contextlib.redirect_stdout(io.StringIO()):
            checking, status = timed(
                lambda: main(["check", "--model_name_or_path", SMOLVLM, "--dataset_name", "rows.jsonl"])
            )
        assert status == 0
        decoding, _ = timed(lambda: [load_image(row["images"][0]).size for row in rows])
    show(
        f"check, {count:,} images",
        kib_each=sum(map(len, photos)) // len(photos) >> 10,
        check=checking,
        decoding=decoding,
        ratio=decoding / checking,
    )


def _shape(draw: random.Random, colour: str) -> Image.Image:
    image, (x, y), radius = (
        Image.new("RGB", (256, 256), "white"),
        draw.choices(range(80, 176), k=2),
        draw.randint(40, 80),
    )
    paint = ImageDraw.Draw(image)
    draw.choice([paint.ellipse, paint.rectangle])((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image


@torch.no_grad()
def _right(trainer: Any, rows: list[dict[str, Any]]) -> int:
    """Ask as a user would, with plain transformers."""
    right, processor = 0, trainer.processing_class
    for row in rows:
        parts = [{"type": "image", "image": row["images"][0]}, {"type": "text", "text": row["prompt"][0]["content"]}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        prompt = processor.apply_chat_template([{"role": "user", "content": parts}], **options).to(trainer.model.device)
        written = trainer.model.eval().generate(**prompt, max_new_tokens=4, do_sample=False, use_cache=True)
        answer = processor.decode(written[0, prompt["input_ids"].shape[1] :])
        right += answer == f" {row['completion'][0]['content']}<end_of_utterance>"
    return right


def learning(data: Path | None, scale: float) -> None:
    """Each row has the same question, and its answer is a code word for the colour of a shape in its image."""
    draw = random.Random(0)
    rows = [_row(_shape(draw, _COLOURS[n % 4]), "What is the code word?", _WORDS[n % 4]) for n in range(36)]
    seen, held_out = rows[:16], rows[16:]
    order = [4 * (n % 4) + n // 4 for n in range(16)]  # which gives each word one image of each colour
    shuffled = [row | {"images": seen[n]["images"]} for row, n in zip(seen, order, strict=True)]
    for name, rows in (("images", seen), ("control, images shuffled", shuffled)):
        options = {"per_device_train_batch_size": 4, "max_steps": max(int(48 * scale), 1), "learning_rate": 2e-3}
        trainer = _trainer("ours", rows, 512, lora=True, logging_steps=1, **options)
        with contextlib.redirect_stdout(io.StringIO()):
            seconds, _ = timed(trainer.train)
        last = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]
        show(name, right=f"{_right(trainer, held_out)}/{len(held_out)}", last_loss=last, seconds=seconds)
