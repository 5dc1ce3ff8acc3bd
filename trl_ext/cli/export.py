"""`trl-ext export`."""

import shlex
from pathlib import Path

from trl_ext.cli.flags import own_parser
from trl_ext.cli.status import PASSED, UsageError, usage_errors
from trl_ext.model import export, export_gguf
from trl_ext.report import printable


def run(arguments: list[str]) -> int:
    asked = own_parser("export").parse_args(arguments)
    is_gguf = asked.format == "gguf"
    if is_gguf != bool(asked.llama_cpp):
        raise UsageError("--format gguf and --llama_cpp FOLDER go together: a checkout of llama.cpp has the converter.")
    source = Path(asked.run) if Path(asked.run).name not in ("", "..") else Path(asked.run).resolve()
    source = source.parent.with_name(f"{source.parent.name}-{source.name}") if _is_checkpoint(source) else source
    folder = asked.output_dir or f"{source}-{'gguf' if is_gguf else 'export'}"
    options = {name: getattr(asked, name) for name in ("dtype", "base_model", "trust_remote_code")}
    with usage_errors():
        if is_gguf:
            said = [
                f"Wrote {folder}, for llama.cpp and Ollama.",
                export_gguf(asked.run, folder, asked.llama_cpp, **options),
            ]
        else:
            said = [f"Wrote {folder}, a plain transformers model.", export(asked.run, folder, **options)]
    said.append(f"Once it is served, check it: {shlex.join(['trl-ext', 'evaluate', asked.run])} --server URL")
    print(printable("\n".join(said)))
    return PASSED


def _is_checkpoint(folder: Path) -> bool:
    """Its export goes beside the run, where it can't be taken for a checkpoint."""
    return folder.name.startswith("checkpoint-") and bool(folder.parent.name)
