"""Sizes in bytes, as people write them."""

import re

_PREFIXES = "KMGT"


def as_size(name: str, size: str | int) -> int:
    """Read an option's size.

    >>> as_size("memory_limit", "1.5GiB"), as_size("memory_limit", "24 GB"), as_size("memory_limit", 2**30)
    (1610612736, 24000000000, 1073741824)
    """
    found = re.fullmatch(r"(\d+(?:\.\d*)?) ?(?:([KMGT])(I?)B?|B)?", str(size).strip().upper())
    power = _PREFIXES.index(found[2]) + 1 if found and found[2] else 0
    # A bare 24 means gigabytes to its writer, and no run fits in so few bytes.
    if not found or (value := int(float(found[1]) * (1024 if found[3] else 1000) ** power)) < 1 << 20:
        raise ValueError(f"{name}={size!r} is not valid. Give a size with its unit, such as '24GiB' or '512MiB'.")
    return value


def in_units(size: float) -> str:
    """Write a size.

    >>> in_units(3 << 29), in_units(300 << 20)
    ('1.5 GiB', '300 MiB')
    """
    return f"{size / 2**30:,.1f} GiB" if size >= 1 << 30 else f"{size / 2**20:,.0f} MiB"
