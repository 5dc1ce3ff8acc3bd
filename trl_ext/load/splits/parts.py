"""The smallest pieces of data that have a name, and the split that each name puts them in."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trl_ext.load.files.paths import Found, Location
from trl_ext.load.files.split_names import HELD_OUT, NamedSplit, splits_by_name, standard_split

PartKey = tuple[Path, str | None]


class Part(NamedTuple):
    """A file, or one `member` of it: a key of a JSON file, a sheet, or a saved split."""

    file: Path
    member: str | None = None
    split: str = "train"
    is_certain: bool = True  # else the split's word may be what the file is about, as in test_drives.csv
    is_named: bool = False  # by the user, so it is read as training data whatever its name says
    name: str = ""  # below the folder that it was found in
    location: int = 0  # which of the user's paths led to it
    is_doubtful_member: bool = False  # it is uncertain by its own name, and not by its file's

    def __str__(self) -> str:
        return str(self.file) if self.member is None else f"{self.member!r} of {self.file}"

    @property
    def key(self) -> PartKey:
        """An identity that is the same by whichever path the file is reached."""
        return self.file.resolve(), self.member

    def divided(self, members: Mapping[str, NamedSplit]) -> list["Part"]:
        """Return a part for each member. Those of a folder's held-out file are held out, whatever their own names."""
        if all(named.split == "train" for named in members.values()) or not (self.is_named or self.split == "train"):
            return [self._replace(member=member) for member in members] or [self]
        return [
            Part(self.file, member, *named, False, self.name, self.location, not named.is_certain)
            for member, named in members.items()
        ]


def parts_found(found: Found, location: Location, number: int) -> list[Part]:
    """Return a part for each file at the user's path of that `number`."""
    path = Path(location).expanduser()
    is_folder = found.is_search and path.is_dir()
    root = path if is_folder else Path(os.path.commonpath([file.parent for file in found.files]))
    names = [file.relative_to(root).as_posix() for file in found.files]
    splits = splits_by_name(names)
    is_named = not found.is_search
    if all(named.split != "train" for named in splits) and not is_folder:  # a glob such as *_test.csv
        is_named |= splits_by_name(["/".join(path.parts[len(root.parts) :])])[0].split != "train"
    # Whoever names the folder test/ means its files, unless it is only where all the splits are kept.
    own = standard_split(root.resolve().name if is_folder else root.name)
    if own in HELD_OUT and {named.split for named in splits} in ({"train"}, {own}):
        splits, is_named = [NamedSplit(own)] * len(names), True
    return [
        Part(file, None, split, is_certain, is_named, name, number)
        for file, name, (split, is_certain) in zip(found.files, names, splits, strict=True)
    ]
