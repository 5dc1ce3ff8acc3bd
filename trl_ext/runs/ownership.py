"""A run's `output_dir`: one run at a time uses it, and an earlier run's files are moved aside, never replaced."""

import math
import re
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout
from torch import nn

from trl_ext.core import failing_together, from_every_rank, is_main_process, is_peft_model, main_first, write_text
from trl_ext.errors import ModelError, warn
from trl_ext.model import ADAPTER_FILE, point_adapter_at, writing_weights
from trl_ext.report import Report
from trl_ext.runs.folder import CHECKPOINT_NAME
from trl_ext.runs.run import BASE_FOLDER, Run

# A stock `push_to_hub` leaves out what starts with an underscore.
_OWNER_FILE, _LOCK_FILE, _ASIDE = "_trl_ext_run", "_trl_ext.lock", "_earlier-run-{}"
_MODEL_FILES = re.compile(
    rf"{CHECKPOINT_NAME}|{BASE_FOLDER}|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|(adapter_|generation_|tokenizer_|processor_|preprocessor_|video_preprocessor_)?config\.json|global_step\d+"
    r"|tokenizer\.(json|model)|training_args\.bin|trainer_state\.json|trl_ext_(state|model|held_out)\.json"
)
# These go with those, and alone show no run.
_COMPANIONS = re.compile(
    r"data_report\.json|trl_ext_config\.yaml|chat_template\.(jinja|json)|additional_chat_templates|latest|merges\.txt"
    r"|vocab\.(json|txt)|(special_tokens_map|added_tokens|(all|train|eval|test|predict)_results)\.json|zero_to_fp32\.py"
    r"|_report\.html|_trl_ext_(unfinished|losses|(trained|replay)_\w+)"
)


def is_model_card(path: Path) -> bool:
    """Whether this is the README that TRL or PEFT writes."""
    text = path.read_bytes() if path.name == "README.md" and path.is_file() else b""
    return b"- generated_from_trainer" in text or b"library_name: peft" in text


def _entries(folder: Path) -> list[Path]:
    return sorted(folder.iterdir()) if folder.is_dir() else []


@contextmanager
def locked(folder: Path, base: str | None) -> Iterator[None]:
    """Keep other processes' runs out of the folder for the block, which may nest. Every rank must enter it.

    `base` is where the model's weights were loaded from, which no run may write to.
    """
    _require_apart(base, folder, [folder])
    with ExitStack() as stack:
        with failing_together():
            if is_main_process():
                try:
                    stack.enter_context(_lock(folder))
                except Timeout:
                    raise ModelError(
                        f"Another run is still going in {folder}. Wait for it, or choose another output_dir."
                    ) from None
                except (OSError, NotImplementedError):
                    pass  # the folder can't be written, which `SaveCheck` says, or its file system has no locks
        yield


def _lock(folder: Path) -> FileLock:
    return FileLock(folder.resolve() / _LOCK_FILE, timeout=0, is_singleton=True)


class Owner:
    """One run, as the owner of the folders that it writes to. It marks each before it writes a model there."""

    def __init__(self) -> None:
        self.start_a_run()

    def start_a_run(self) -> None:
        self._id = from_every_rank(uuid.uuid4().hex)[0]

    def take_over(self, folder: Path) -> None:
        """Become the owner of a saved run, to finish it."""
        main_first(lambda: write_text(folder / _OWNER_FILE, self._id))

    def owns(self, folder: Path) -> bool:
        return (folder / _OWNER_FILE).is_file() and (folder / _OWNER_FILE).read_text() == self._id

    def write_reports(self, run: Run, reports: Mapping[str, Report]) -> None:
        """Write `data_report.json`, unless that would replace another run's."""
        if self._may_write_in(run.folder):
            run.write_reports(reports)

    def _may_write_in(self, folder: Path) -> bool:
        if self.owns(folder) or not folder.is_dir():
            return True
        if any(_MODEL_FILES.fullmatch(path.name) for path in _entries(folder)):
            return False
        with suppress(Timeout), _lock(folder) if (folder / _LOCK_FILE).exists() else nullcontext():
            return True
        return False

    def claim(self, folder: Path, model: nn.Module, resumed_step: int | None = None) -> None:
        """Move other runs' files aside. A run that resumes here keeps its checkpoints up to `resumed_step`.

        Every rank must call this. One rank on each disk does the work.
        """

        def work() -> None:
            base, is_own = model.config.name_or_path, self.owns(folder)
            # After `merge_and_unload`, an adapter that stayed beside the weights would be applied to them again.
            if is_own and not (folder / ("config.json" if is_peft_model(model) else ADAPTER_FILE)).exists():
                return
            files = _earlier_files(folder, sys.maxsize if is_own else resumed_step)
            if is_peft_model(model):  # a full run may start from a checkpoint that is moved, as it needs it no more
                _require_apart(base, folder, files)
            is_base_moved = _is_among(base, files)
            with writing_weights(folder):
                aside = _move_aside(folder, files)
                write_text(folder / _OWNER_FILE, self._id)
            if aside and is_base_moved:
                model.config.name_or_path = str(aside / Path(base).name)

        main_first(work)


def _earlier_files(folder: Path, resumed_step: int | None) -> list[Path]:
    """Return what an earlier run wrote, with the checkpoints last and the earliest of those at the end."""

    def is_kept(path: Path) -> bool:
        return resumed_step is not None and (path.name == BASE_FOLDER or (Run(path).step or math.inf) <= resumed_step)

    def is_companion(path: Path) -> bool:
        has_logs = path.name == "runs" and resumed_step is None and any(path.rglob("events.out.tfevents*"))
        return bool(_COMPANIONS.fullmatch(path.name)) or has_logs or is_model_card(path)

    files = [path for path in _entries(folder) if _MODEL_FILES.fullmatch(path.name) and not is_kept(path)]
    if files or _unfinished_move(folder):
        files += filter(is_companion, _entries(folder))
    return sorted(files, key=lambda path: -(Run(path).step or math.inf))


def _is_among(base: str | None, places: list[Path]) -> bool:
    return bool(base and Path(base).is_dir() and any(Path(base).resolve() == place.resolve() for place in places))


def _require_apart(base: str | None, folder: Path, places: list[Path]) -> None:
    if _is_among(base, places):
        raise ModelError(
            f"The model was loaded from {base}, which a run in {folder} would replace. Choose another output_dir."
        )


def _unfinished_move(folder: Path) -> Path | None:
    return next(iter(sorted(folder.glob(_ASIDE.format("*.partial")))), None)


def _move_aside(folder: Path, files: list[Path]) -> Path | None:
    """Gather the files in a folder that gets its name last, so that a move which was killed is taken up again."""
    if not files and not _unfinished_move(folder):
        return None
    target = next(path for number in count(1) if not (path := folder / _ASIDE.format(number)).exists())
    partial = _unfinished_move(folder) or target.with_name(f"{target.name}.partial")
    partial.mkdir(exist_ok=True)
    for file in files:
        file.rename(partial / file.name)
    if (partial / BASE_FOLDER).is_dir():
        for adapter in partial.rglob(ADAPTER_FILE):
            point_adapter_at(target / BASE_FOLDER, adapter.parent)
    partial.rename(target)
    warn(f"{folder} contained the files of an earlier run. They are now in {target}, until you delete it.")
    return target
