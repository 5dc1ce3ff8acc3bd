"""Find the split that a name stands for: a file's, a sheet's, or a value of the `split` column."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trl_ext.load.files.paths import FORMATS

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
# These are as often a subject, as in unit_tests.csv or web_development.csv.
_VAGUE_WORDS = {
    **dict.fromkeys(("tests", "evals", "evaluate", "evaluations", "holdouts"), "test"),
    **dict.fromkeys(("validate", "validating", "validations", "development"), "validation"),
}
HELD_OUT = ("test", "validation")
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "of", "v", "gz", *(suffix[1:] for suffix in FORMATS)}
_HASH = re.compile(r"(?<![^\W_])[0-9a-f]{8,}(?![^\W_])")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_RUN_TOGETHER = re.compile(rf"({'|'.join(SPLIT_WORDS)})(?=set|data)")
_Path = list[list[str]]  # the words of each folder, and of the file


class NamedSplit(NamedTuple):
    split: str
    is_certain: bool = True


def standard_split(name: str) -> str:
    """Return the standard name of a split, or `name` if it has none.

    >>> [standard_split(name) for name in ("Dev", "train_sft")]
    ['validation', 'train_sft']
    """
    return SPLIT_WORDS.get(name.strip().lower(), name)


def is_split_name(name: str) -> bool:
    """Return whether `name` says nothing but a split.

    >>> [is_split_name(name) for name in ("Test set", "dev", "staff training")]
    [True, True, False]
    """
    return _words(name) in (["train"], ["test"], ["validation"])


def splits_by_name(names: Sequence[str]) -> list[NamedSplit]:
    """Return the split of each name.

    A word such as "test" may be a name's subject. It is a split if it stands alone, or the other names show that.

    >>> [tuple(split) for split in splits_by_name(["faq.csv", "faq_test.csv", "dev/0.csv", "test_drives.csv"])]
    [('train', True), ('test', True), ('validation', True), ('test', False)]
    """
    paths = list(map(_path, names))
    splits = _with_namesakes(paths)
    camel_paths = [_path(_CAMEL_CASE.sub(" ", name)) for name in names]
    has_train = any(
        words[-1] == "train"
        for path, named in zip(paths, splits, strict=True)
        if named.split == "train"
        for words in path
    )

    def decided(path: _Path, camel_path: _Path, named: NamedSplit, by_camel_case: NamedSplit) -> NamedSplit:
        if named.split != "train":
            is_at_an_end = any(named.split in (words[0], words[-1]) for words in path)
            return NamedSplit(named.split, named.is_certain or (has_train and is_at_an_end))
        if by_camel_case.split != "train":  # beside train.csv, DevOps.csv is still doubtful
            return by_camel_case
        for words in camel_path if ["train"] not in path else ():
            if "train" not in words and (vague := [_VAGUE_WORDS[word] for word in words if word in _VAGUE_WORDS]):
                return NamedSplit(vague[0], has_train and len(words) == 1)
        return named

    return list(map(decided, paths, camel_paths, splits, _with_namesakes(camel_paths)))


def _with_namesakes(paths: list[_Path]) -> list[NamedSplit]:
    """Return each path's split, which is certain if training data has the same name otherwise."""
    splits = list(map(_split_of, paths))
    subjects = {_subject(path) for path, named in zip(paths, splits, strict=True) if named.split == "train"}
    return [
        NamedSplit(split, is_certain or _subject(path) in subjects)
        for path, (split, is_certain) in zip(paths, splits, strict=True)
    ]


def _path(name: str) -> _Path:
    return [words for part in name.split("/") if (words := _words(part))]


def _words(name: str) -> list[str]:
    text = re.sub(r"h[eo]ld[-_ ]?out", "holdout", _RUN_TOGETHER.sub(r"\1 ", _HASH.sub("", name.lower())))
    return [SPLIT_WORDS.get(word, word) for word in re.findall(r"[^\W\d_]+", text) if word not in _FILLERS]


def _split_of(path: _Path) -> NamedSplit:
    if alone := next((split for split in (*HELD_OUT, "train") if [split] in path), None):
        return NamedSplit(alone)
    held_out = [word for words in path if "train" not in words for word in words if word in HELD_OUT]
    return NamedSplit(held_out[0], is_certain=False) if held_out else NamedSplit("train")


def _subject(path: _Path) -> tuple[str, ...]:
    return tuple(word for words in path for word in words if word not in SPLIT_WORDS)


def splits_of_keys(keys: Sequence[str]) -> dict[str, str]:
    """Return the split of each key in a dict of splits.

    A lone one stands for the training data, unless its name says otherwise.
    """
    if len(keys) == 1 and standard_split(keys[0]) not in HELD_OUT:
        return {keys[0]: "train"}
    return {key: key if standard_split(key) in keys else standard_split(key) for key in keys}


def with_doubts(members: Mapping[str, NamedSplit]) -> dict[str, NamedSplit]:
    """Mark a sheet or key as doubtful if its name keeps rows out of training, and no other split is named beside it.

    >>> members = {"Payroll": NamedSplit("Payroll"), "Training": NamedSplit("train")}
    >>> [with_doubts(members | more)["Training"].is_certain for more in ({}, {"Test": NamedSplit("test")})]
    [False, True]
    """
    if len({named.split for named in members.values()}) < 2:
        return dict(members)
    paths = {name: _path(name) for name in members}
    subjects = {_subject(paths[name]) for name, named in members.items() if named.split in HELD_OUT}
    splits = {}
    for name, (split, is_certain) in zip(members, splits_by_name(list(members)), strict=True):
        # Beside "FAQ test", "FAQ" names the training split, as "Data" does beside "Test".
        is_train = any("train" in words for words in paths[name]) or _subject(paths[name]) in subjects
        if is_certain if split in HELD_OUT else is_train:
            splits[name] = split
    is_doubtful = len(set(splits.values())) == 1
    return {
        name: named._replace(is_certain=False) if is_doubtful and splits.get(name) == named.split else named
        for name, named in members.items()
    }


def mentions(name: str, split: str) -> bool:
    return bool(re.search(rf"(?<![^\W\d_]){re.escape(split.lower())}(?![^\W\d_])", name.lower()))
