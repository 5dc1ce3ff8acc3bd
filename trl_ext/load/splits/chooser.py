"""Choose the rows of a split by its name, for both Python and the command."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from datasets import Dataset, concatenate_datasets

from trl_ext.core import AnyDataset, plain_name
from trl_ext.errors import DataError, warn
from trl_ext.load.files.paths import some_of
from trl_ext.load.files.split_names import HELD_OUT, mentions, splits_of_keys, standard_split
from trl_ext.load.origin import origin_of, with_origin
from trl_ext.load.splits.parts import Part, PartKey
from trl_ext.load.splits.split_column import is_divided, rows_of_split, split_by_column, undivided

_UNIONS = ("all", "full", "complete", "combined", "merged")


class NoSuchSplit(DataError):
    """The data lacks the split that was asked for. The command reports this as a mistake in its options."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause} Name one of them as `split`."


@dataclass
class Splits:
    """The splits of some data, read on demand.

    The names of files, sheets and keys decide first, and then the `split` column of the rows that are read.
    """

    place: str
    parts: list[Part]
    read: Callable[[Sequence[Part]], AnyDataset]
    ignore_columns: Collection[str] = ()
    all_rows: Callable[[], Dataset] | None = None
    evaluated: set[PartKey] = field(default_factory=set)  # these are never given for training
    _datasets: dict[tuple[Part, ...], AnyDataset] = field(default_factory=dict)

    @classmethod
    def of_datasets(cls, place: str, by_name: Mapping[str, AnyDataset], ignore_columns: Collection[str]) -> "Splits":
        def read(parts: Sequence[Part]) -> AnyDataset:
            datasets = [by_name[str(part.member)] for part in parts]
            return datasets[0] if len(datasets) == 1 else concatenate_datasets(datasets)

        parts = [Part(Path(place), name, split) for name, split in splits_of_keys(list(by_name)).items()]
        return cls(place, parts, read, ignore_columns)

    def rows(self, split: str) -> AnyDataset:
        """Return the rows of a split, or of every split for "all".

        Raise if the data lacks it, since other rows in its place would leak.
        """
        if members := self._chosen_members(split):
            return split_by_column(self._read(self._not_evaluated(members)), self.ignore_columns).train
        if standard_split(split) == "train":
            return split_by_column(self._read(self._training_parts()), self.ignore_columns).train
        if split == "all":
            return undivided(self._read(self._not_evaluated(self.parts)), self.ignore_columns)
        if parts := self._named(split, self.parts):
            return self._of_parts(self._not_evaluated(parts), split)
        if (rows := self._by_column(split)) is None:
            raise self.absent(split)
        return rows

    def held_out(self, split: str | None) -> AnyDataset | None:
        """Return the evaluation rows: those of `split`, or else the test files, validation files, or `split` column."""
        for name in [split] if split else HELD_OUT:
            if chosen := self._held_out_parts(name, is_asked_for=bool(split)):
                self.evaluated |= {part.key for part in chosen}
                return self._of_parts(chosen, name)
        return self._by_column(split or None)

    def validation_beside_test(self) -> AnyDataset | None:
        """Return the validation rows, if `held_out` gives the test files and there are both."""
        if not self._held_out_parts("test", is_asked_for=False):
            return None
        if chosen := self._held_out_parts("validation", is_asked_for=False):
            self.evaluated |= {part.key for part in chosen}
            return self._of_parts(chosen, "validation")
        return None

    def _held_out_parts(self, split: str, *, is_asked_for: bool) -> list[Part]:
        """A file that was named as the training data is that, and a doubtful name counts only if it is asked for."""
        return self._named(
            split, [part for part in self.parts if not part.is_named and (part.is_certain or is_asked_for)]
        )

    def for_evaluation(self, split: str | None) -> AnyDataset:
        """Return the held-out rows of data that was named for evaluation, or all of it if it has only one split."""
        if len({"train" if part.is_named else part.split for part in self.parts}) == 1:
            whole = self._read(self.parts)
            if not is_divided(whole, self.ignore_columns):
                self.evaluated |= {part.key for part in self.parts}
                return undivided(whole, self.ignore_columns)
        if (rows := self.held_out(split)) is None:
            raise self.absent(split or "test")
        return rows

    def _of_parts(self, parts: list[Part], split: str) -> AnyDataset:
        whole = self._read(parts)
        rows = rows_of_split(whole, split, self.ignore_columns) if is_divided(whole, self.ignore_columns) else None
        return undivided(whole, self.ignore_columns) if rows is None else rows

    def _by_column(self, split: str | None) -> Dataset | None:
        """Return the rows that the column puts in `split`, or with None all that it holds out."""
        if not any(map(_is_training, self.parts)) or self._doubtful_members():  # the user has yet to choose the rows
            return None
        whole, ignored = self._read(self._training_parts()), self.ignore_columns
        return split_by_column(whole, ignored).held_out if split is None else rows_of_split(whole, split, ignored)

    def _named(self, split: str, parts: list[Part]) -> list[Part]:
        """Return the parts of a split. A name such as "dev" or "train_sft" picks the parts with that exact word."""
        if split not in ("train", *HELD_OUT) and (
            named := [part for part in parts if part.member == split or mentions(part.name, split)]
        ):
            return named
        alike = [part for part in parts if part.split == standard_split(split)]
        return [part for part in alike if part.is_certain] or alike

    def _doubtful_members(self) -> list[Part]:
        return [part for part in self.parts if part.is_doubtful_member and part.key not in self.evaluated]

    def _chosen_members(self, split: str) -> list[Part]:
        """Return the sheets or keys that `split` names, in answer to our question or as a list such as "May+June".

        Case doesn't count, so that "Train" can name a sheet "train": that spelling is the default, and no answer.
        """
        members = [part for part in self.parts if part.member is not None]
        present = {plain_name(str(part.member)) for part in members}
        names = [split] if plain_name(split) in present else split.split("+")
        if split in ("train", "all", *HELD_OUT) or not members or not (names[1:] or self._doubtful_members()):
            return []
        if names[1:] and (lacking := [name for name in names if plain_name(name) not in present]):
            raise self.absent(lacking[0])
        return [part for part in members if plain_name(str(part.member)) in map(plain_name, names)]

    def _training_parts(self) -> list[Part]:
        if members := self._doubtful_members():
            part = members[0]
            names = [str(other.member) for other in self.parts if other.file == part.file]
            alone = [_as_answer(part)] if part.split == "train" else [name for name in names if name != part.member]
            raise DataError(
                f"By its name, {part} may be the {part.split} split, or rows on that subject, and no other split is "
                "named beside it. Say what to train on with `split` (dataset_train_split in the command): 'all', or "
                f"those that you choose, such as {'+'.join(names)!r} or {'+'.join(alone)!r}."
            )
        if doubtful := [
            part for part in self.parts if not (part.is_certain or part.is_named or part.key in self.evaluated)
        ]:
            raise DataError(
                f"By its name, {some_of(list(map(str, doubtful)))} may be the {doubtful[0].split} split, or training "
                f"data on that subject. To hold it out, name it just {doubtful[0].split!r}, or move it to a folder of "
                "that name. To train on it, take the word out of its name, or choose the split 'all'."
            )
        parts = list(filter(_is_training, self.parts))
        unions = [part for part in parts if not part.is_named and Path(part.name).name.split(".")[0].lower() in _UNIONS]
        if unions and len(parts) > len(unions) and any(part.split in HELD_OUT for part in self.parts):
            raise DataError(
                f"By its name, {unions[0]} may contain the rows of all splits, the held-out ones too, or further "
                "training rows. Move it away, or put 'train' in its name."
            )
        if lacking := {part.location for part in self.parts} - {part.location for part in parts}:
            raise self.absent("train", [part for part in self.parts if part.location in lacking])
        return self._not_evaluated(parts)

    def _not_evaluated(self, parts: list[Part]) -> list[Part]:
        left = [part for part in parts if part.key not in self.evaluated]
        if left or all(part.is_named for part in parts):  # a smoke test may name one file for both
            return left or parts
        raise DataError(
            f"{some_of(list(map(str, parts)))} is chosen both for training and for evaluation. Evaluate on other data, "
            "or hold some of these rows out with eval_fraction."
        )

    def absent(self, split: str, parts: Sequence[Part] = ()) -> NoSuchSplit:
        names = list(dict.fromkeys("train" if part.is_named else part.split for part in parts or self.parts))
        if doubtful := [part for part in self._doubtful_members() if part.split == split]:
            part = doubtful[0]
            return NoSuchSplit(f"{part} is the {split} split only where you name it, as {_as_answer(part)!r}.")
        return NoSuchSplit(f"{self.place} has the splits {names[:20]} and no {split!r}.")

    def _read(self, parts: list[Part]) -> AnyDataset:
        if (key := tuple(parts)) not in self._datasets:
            self._datasets[key] = self._with_note_of_other_splits(self.read(parts), set(parts))
        return self._datasets[key]

    def _with_note_of_other_splits(self, dataset: AnyDataset, read: set[Part]) -> AnyDataset:
        """Add a note that names the files, sheets and keys that were left out. Saved splits need none."""
        origin, others = origin_of(dataset), [part for part in self.parts if part not in read]
        if not others or not origin.files:
            return dataset
        note = f"Left to other splits: {some_of(list(map(str, others)))}."
        if any(part.split not in ("train", *HELD_OUT) for part in others):
            warn(f"{note} The split 'all' reads everything.")
        return with_origin(dataset, replace(origin, notes=[*origin.notes, note], all_rows=self.all_rows))


def _as_answer(part: Part) -> str:
    """Spell a member's name so that it differs from the options' defaults."""
    return part.split.title() if part.member == part.split else str(part.member)


def _is_training(part: Part) -> bool:
    return part.split == "train" or part.is_named
