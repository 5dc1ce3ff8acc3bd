"""`export`: check what is asked for, and write that format."""

import os
from pathlib import Path

from trl_ext.core import require_unused
from trl_ext.errors import require_choice
from trl_ext.exporting.gguf import write_gguf
from trl_ext.exporting.merging import write_plain_model
from trl_ext.runs import Run


def export(
    run: str | os.PathLike[str],
    output_dir: str | os.PathLike[str] | None = None,
    *,
    format: str = "transformers",
    llama_cpp: str | os.PathLike[str] | None = None,
    dtype: str | None = None,
    base_model: str | None = None,
    trust_remote_code: bool = False,
) -> str:
    """Write a run, or one of its checkpoints, as a model that any server loads. Return what the command prints.

    Args:
        output_dir: A folder that is new or empty. Unset, RUN-export or RUN-gguf.
        format: "transformers" or "gguf".
        llama_cpp: For GGUF, a checkout of llama.cpp, whose converter is run.
        dtype: "float32", "bfloat16" or "float16". Unset, that of the run's weights.
        base_model: The base to merge into, and to take other files from, if not the one that the run names.
    """
    require_choice("format", format, ("transformers", "gguf"))
    if (format == "gguf") != bool(llama_cpp):
        raise ValueError("--format gguf and --llama_cpp FOLDER go together: a checkout of llama.cpp has the converter.")
    source = Run.of_model(run)
    if not source.has_model:
        fix = "Name the output_dir of a finished run."
        if source.checkpoints:
            fix = f"Its last checkpoint is {source.checkpoints[-1]}."
        raise ValueError(f"{source} contains neither an adapter nor a model. {fix}")
    target = Path(output_dir or _default_folder(source, format))
    require_unused(target)
    if dtype:
        require_choice("dtype", dtype, ("float32", "bfloat16", "float16"))

    def write_plain(folder: Path) -> str:
        return write_plain_model(source, folder, dtype, base_model, trust_remote_code=trust_remote_code)

    if llama_cpp:
        measured = write_gguf(write_plain, target, Path(llama_cpp), trust_remote_code=trust_remote_code)
        return f"Wrote {target}, for llama.cpp and Ollama.\n{measured}"
    return f"Wrote {target}, a plain transformers model.\n{write_plain(target)}"


def _default_folder(run: str | os.PathLike[str], format: str) -> str:
    """A checkpoint's export goes beside its run, where it can't be taken for a checkpoint."""
    if not Path(run).exists():  # a Hub name
        run = Path(run).name
    folder = Path(run).resolve() if Path(run).name in ("", "..") else Path(run)
    if Run(folder).step is not None and folder.parent.name:
        folder = folder.parent.with_name(f"{folder.parent.name}-{folder.name}")
    return f"{folder}-{'gguf' if format == 'gguf' else 'export'}"
