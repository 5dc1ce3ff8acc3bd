"""Which split a name stands for: a file's, a sheet's, or a value of the `split` column."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from trl_ext.files.paths import FORMATS

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
}
HELD_OUT = ("test", "validation")
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "of", "v", "gz", *(suffix[1:] for suffix in FORMATS)}
_HASH = re.compile(r"(?<![^\W_])[0-9a-f]{8,}(?![^\W_])")
_RUN_TOGETHER = re.compile(rf"({'|'.join(SPLIT_WORDS)})(?=set|data)")


class NamedSplit(NamedTuple):
    split: str
    is_certain: bool = True


def standard_split(name: str) -> str:
    """
    >>> [standard_split(name) for name in ("Dev", "train_sft")]
    ['validation', 'train_sft']
    """
    return SPLIT_WORDS.get(name.strip().lower(), name)


def splits_by_name(names: Sequence[str]) -> list[NamedSplit]:
    """A word such as "test" may be a name's subject. It is a split if it stands alone, or the other names show that.

    >>> [tuple(split) for split in splits_by_name(["faq.csv", "faq_test.csv", "dev/0.csv", "test_drives.csv"])]
    [('train', True), ('test', True), ('validation', True), ('test', False)]
    """
    paths = [[words for part in name.split("/") if (words := _words(part))] for name in names]
    splits = list(map(_split_of, paths))
    training = [path for path, split in zip(paths, splits, strict=True) if split.split == "train"]
    subjects = set(map(_subject, training))
    has_train = any(words[-1] == "train" for path in training for words in path)
    return [
        NamedSplit(split, True)
        if _subject(path) in subjects or (has_train and any(split in (words[0], words[-1]) for words in path))
        else NamedSplit(split, is_certain)
        for path, (split, is_certain) in zip(paths, splits, strict=True)
    ]


def _words(name: str) -> list[str]:
    text = re.sub(r"h[eo]ld[-_ ]?out", "holdout", _RUN_TOGETHER.sub(r"\1 ", _HASH.sub("", name.lower())))
    return [SPLIT_WORDS.get(word, word) for word in re.findall(r"[^\W\d_]+", text) if word not in _FILLERS]


def _split_of(path: list[list[str]]) -> NamedSplit:
    if alone := next((split for split in (*HELD_OUT, "train") if [split] in path), None):
        return NamedSplit(alone)
    held_out = [word for words in path if "train" not in words for word in words if word in HELD_OUT]
    return NamedSplit(held_out[0], is_certain=False) if held_out else NamedSplit("train")


def _subject(path: list[list[str]]) -> tuple[str, ...]:
    return tuple(word for words in path for word in words if word not in SPLIT_WORDS)


def splits_of_keys(keys: Sequence[str]) -> dict[str, str]:
    """Of a dict of splits. A lone one stands for the training data, unless its name says otherwise."""
    if len(keys) == 1 and standard_split(keys[0]) not in HELD_OUT:
        return {keys[0]: "train"}
    return {key: key if standard_split(key) in keys else standard_split(key) for key in keys}


def mentions(name: str, split: str) -> bool:
    return bool(re.search(rf"(?<![^\W\d_]){re.escape(split.lower())}(?![^\W\d_])", name.lower()))
