"""Aliases for paths and file names. A published file gets the alias, and only this machine's cache knows the name."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from trl_ext.core import in_the_cache

_ALIAS = re.compile(r"local-[0-9a-f]{16}")


def alias_of(name: str) -> str:
    """It is the same on any machine, so a name can be compared with a published one."""
    return name if _ALIAS.fullmatch(name) else f"local-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"


def hidden(name: str) -> str:
    """Return the alias, and remember what it stands for."""
    if (alias := alias_of(name)) != name and not (file := _file_of(alias)).exists():
        with suppress(OSError):  # `evaluate` then asks for the name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(os.fsencode(name))
    return alias


def revealed(name: str) -> str | None:
    """Return what an alias stands for, or None if it is another machine's. Any other name stands for itself."""
    if not _ALIAS.fullmatch(name):
        return name
    with suppress(OSError):
        return os.fsdecode(_file_of(name).read_bytes())
    return None


def _file_of(alias: str) -> Path:
    return in_the_cache(alias)
