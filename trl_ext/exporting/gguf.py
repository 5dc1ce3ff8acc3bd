"""Convert an export to GGUF with llama.cpp's own converter, and add a Modelfile for Ollama."""

import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trl_ext.core import new_folder, tokenizer_of
from trl_ext.errors import ModelError
from trl_ext.exporting.ollama import modelfile
from trl_ext.runs import Run

_CONVERTER, _WEIGHTS, _VISION = "convert_hf_to_gguf.py", "model.gguf", "mmproj-model.gguf"
_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def write_gguf(write_plain: Callable[[Path], str], target: Path, llama_cpp: Path, *, trust_remote_code: bool) -> str:
    """Convert the checked export that `write_plain` makes, in its precision. Return what was measured on the way."""
    converter = llama_cpp / _CONVERTER
    if not converter.is_file():
        raise ValueError(f"{llama_cpp} has no {_CONVERTER}. Name the root of a checkout of llama.cpp.")
    with new_folder(target.resolve()) as partial:
        plain = Run(partial / target.resolve().name)  # the converter names the model after it
        measured = write_plain(plain.folder)
        serving = ["llama-server", "-m", str(target / _WEIGHTS), "--jinja"]
        if sees_images := "vision_config" in json.loads((plain.folder / "config.json").read_bytes()):
            _convert(converter, plain, partial / _VISION, "--mmproj")  # first, as it is small and may well fail
            serving += ["--mmproj", str(target / _VISION)]
        _convert(converter, plain, partial / _WEIGHTS)
        if options := plain.chat_template_kwargs:  # the server has its own default for thinking
            serving += ["--chat-template-kwargs", json.dumps(options)]
        tokenizer = tokenizer_of(plain.load_processing_class(trust_remote_code=trust_remote_code))
        text, remark = modelfile(_WEIGHTS, tokenizer, plain.state.get("stop_tokens") or [tokenizer.eos_token])
        (partial / "Modelfile").write_text(text, encoding="utf-8", newline="\n")
        shutil.rmtree(plain.folder)
    remark += " It names no vision part." if sees_images else ""
    return f"Before the conversion: {measured}\n{remark}\nTo serve it as it was scored: {shlex.join(serving)} --temp 0"


def _convert(converter: Path, plain: Run, file: Path, *flags: str) -> None:
    kind = _TYPES[plain.record.dtype] if plain.record else "auto"
    command = [sys.executable, str(converter), plain.name, "--outfile", str(file), "--outtype", kind, *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if flags and (prefixed := file.with_name(f"mmproj-{file.name}")).is_file():  # as older converters name it
        prefixed.rename(file)
    if done.returncode or not _has_tensors(file):
        needs = converter.parent / "requirements" / "requirements-convert_hf_to_gguf.txt"
        last = "\n".join(done.stderr.strip().splitlines()[-6:])
        part = " on the model's vision part. Update llama.cpp, or serve a plain export" if flags else ""
        raise ModelError(
            f"Nothing was written, as llama.cpp's converter failed{part}. It runs in this Python, and {needs} lists "
            f"what it imports.\n{last}"
        )


def _has_tensors(file: Path) -> bool:
    """The converter reports success for a vision part in which it knew no tensor. The header has their count."""
    with suppress(OSError), file.open("rb") as written:
        return any(written.read(16)[8:])
    return False
