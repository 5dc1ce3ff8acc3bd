"""Export a run as GGUF with llama.cpp's own converter, and with a Modelfile for Ollama."""

import shutil
import subprocess
import sys
from pathlib import Path

from trl_ext.core import new_folder, require_unused, tokenizer_of
from trl_ext.errors import ModelError
from trl_ext.model.exporting import export
from trl_ext.model.loading import load_processing_class
from trl_ext.model.ollama import modelfile
from trl_ext.model.record import ModelRecord
from trl_ext.model.run_files import stored_run

_CONVERTER, _WEIGHTS = "convert_hf_to_gguf.py", "model.gguf"
_TYPES = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}


def export_gguf(
    run: str, output_dir: str, llama_cpp: str, *, dtype: str | None, base_model: str | None, trust_remote_code: bool
) -> str:
    """Convert a checked export of the run, in the same precision. Return what was measured on the way."""
    converter, target = Path(llama_cpp, _CONVERTER), Path(output_dir)
    if not converter.is_file():
        raise ValueError(f"{llama_cpp} has no {_CONVERTER}. Name the root of a checkout of llama.cpp.")
    require_unused(target)
    with new_folder(target.resolve()) as partial:
        plain = partial / target.resolve().name  # the converter names the model after it
        measured = export(run, plain, dtype=dtype, base_model=base_model, trust_remote_code=trust_remote_code)
        record = ModelRecord.read(str(plain))
        kind = _TYPES[record.dtype] if record else "auto"
        command = [sys.executable, str(converter), str(plain), "--outfile", str(partial / _WEIGHTS), "--outtype", kind]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode or not (partial / _WEIGHTS).is_file():
            needs = Path(llama_cpp, "requirements", "requirements-convert_hf_to_gguf.txt")
            fix = (
                f"It runs in this Python, and {needs} lists what it imports." if "ModuleNotFound" in done.stderr else ""
            )
            last = "\n".join(done.stderr.strip().splitlines()[-6:])
            raise ModelError(f"llama.cpp's converter failed, so nothing was written. {fix}\n{last}")
        tokenizer = tokenizer_of(load_processing_class(str(plain), trust_remote_code=trust_remote_code))
        text, remark = modelfile(_WEIGHTS, tokenizer, stored_run(plain).get("stop_tokens") or [tokenizer.eos_token])
        (partial / "Modelfile").write_text(text, encoding="utf-8", newline="\n")
        shutil.rmtree(plain)
    return f"Before the conversion: {measured}\n{remark}"
