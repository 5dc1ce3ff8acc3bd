"""The folders and Hub repositories that a run came from."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, RepoFile, hf_hub_download, try_to_load_from_cache

from trl_ext.model import RECORD_FILE
from trl_ext.runs import STATE_FILE, Run


class UnreachableError(Exception):
    """A base, or one of its files, can't be had from here."""


@dataclass(frozen=True)
class Ancestor:
    """A model's files, in a folder or on the Hub."""

    name: str
    revision: str | None
    sizes: dict[str, int]  # of each file, by its path in the model
    folder: Path | None  # None if the files are fetched as they are needed

    @property
    def is_run(self) -> bool:
        """Whether it is an `output_dir`, a checkpoint or a push of ours. An export has the state, but no arguments."""
        with suppress(UnreachableError):
            return STATE_FILE in self.sizes and (
                "training_args.bin" in self.sizes or "is_pushed" in Run(self.fetch(STATE_FILE).parent).state
            )
        return False

    def fetch(self, file: str) -> Path:
        if self.folder:
            return self.folder / file
        with _asking_the_hub():
            return Path(hf_hub_download(self.name, file, revision=self.revision))

    def is_at_hand(self, file: str) -> bool:
        return bool(self.folder) or _cached(self.name, file, self.revision) is not None

    def tensor_names_on_hub(self, file: str) -> list[str]:
        """Read the header of a file of weights, without downloading the rest."""
        with _asking_the_hub():
            return list(HfApi().parse_safetensors_file_metadata(self.name, file, revision=self.revision).tensors)


def ancestors_of(run: str, base_model: str | None) -> tuple[list[Ancestor], list[str]]:
    """Return the run, its base, and that one's base for as long as they are runs. Also return remarks on any gap."""
    ancestors = [_in_folder(run, None, Path(run))]
    while ancestors[-1].is_run or Run(ancestors[-1].name).is_adapter:
        try:
            name, revision = (base_model, None) if base_model and len(ancestors) == 1 else _base_of(ancestors[-1])
        except UnreachableError as error:
            return ancestors, [f"The export has none of the base's other files, as {error}"]
        if not name or any(Path(name).resolve() == Path(ancestor.name).resolve() for ancestor in ancestors):
            break
        if Path(name).is_dir():
            ancestors.append(_in_folder(name, None, Path(name)))
            continue
        try:
            ancestors.append(_on_hub(name, revision))
        except UnreachableError as error:
            problem = f"The base {name} can't be reached: {error}"
            if config := _cached(name, "config.json", revision):
                remark = f"{problem} Of its other files and tensors, the export has only those in the cache."
                return [*ancestors, _in_folder(name, revision, config.parent)], [remark]
            return ancestors, [f"{problem} The export lacks its other files and tensors. Name it with --base_model."]
    return ancestors, []


def _base_of(run: Ancestor) -> tuple[str | None, str | None]:
    """Return the name and revision of what the run started from. A model that was built in memory has none."""
    saved = Run(run.fetch(RECORD_FILE).parent if RECORD_FILE in run.sizes else run.name)
    record = saved.record
    if record and record.own_base:  # which has only the weights
        return record.base and saved.located(record.base), record.revision
    if saved.is_adapter:
        return saved.base, saved.base_options({})["revision"]
    if record is None:
        raise UnreachableError(f"{run.name} has no record of its base. Name it with --base_model.")
    return record.base and saved.located(record.base), record.revision


def _in_folder(name: str, revision: str | None, folder: Path) -> Ancestor:
    sizes: dict[str, int] = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [each for each in folders if not each.startswith(".")]
        paths = (Path(parent, file) for file in files)
        sizes |= {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths if path.is_file()}
    return Ancestor(name, revision, sizes, folder)


def _on_hub(name: str, revision: str | None) -> Ancestor:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _cached(name, "config.json", revision):
        raise UnreachableError("there is no such folder.")
    with _asking_the_hub():
        entries = HfApi().list_repo_tree(name, revision=revision, recursive=True)
        return Ancestor(name, revision, {each.path: each.size for each in entries if isinstance(each, RepoFile)}, None)


def _cached(name: str, file: str, revision: str | None) -> Path | None:
    try:
        found = try_to_load_from_cache(name, file, revision=revision)
    except ValueError:  # not a repository's name
        return None
    return Path(found) if isinstance(found, str) else None


@contextmanager
def _asking_the_hub() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the errors of the Hub and of its HTTP client have no other base in common
        raise UnreachableError(str(error).strip().partition("\n")[0].rstrip(".") + ".") from error
