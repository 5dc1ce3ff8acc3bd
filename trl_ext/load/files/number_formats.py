"""Format a number as a spreadsheet shows it. Excel stores 007 or $12.50 as a number, and its spelling as a format."""

import re
from datetime import timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import takewhile

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|e[+-]0+|.', re.IGNORECASE)
_TIME_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|am/pm|a/p|h+|m+|s+|\.0+|.', re.IGNORECASE)
_DIGITS = ("0", "#", "?")
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def as_shown(value: float, number_format: str) -> str | None:
    """Format a number, or return None for a fraction or a format with conditions.

    >>> [as_shown(*cell) for cell in [(12.5, '"$"0.00'), (-1234, "#,##0;(#,##0)"), (5550123, "000-0000")]]
    ['$12.50', '(1,234)', '555-0123']
    """
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token.startswith(("[<", "[>", "[=")):
            return None
        if token == ";":
            sections.append([])
        else:
            sections[-1].append("General" if token == "@" or token.lower() == "general" else token)
    index = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    tokens, sign = sections[index], "-" if value < 0 and index == 0 else ""
    plain = str(abs(value)) if isinstance(value, int) else f"{abs(value):.15g}"
    if "General" in tokens or not any(token in _DIGITS for token in tokens):
        return sign + "".join(plain if token == "General" else _literal(token) for token in tokens).strip()
    if "/" in tokens and "?" in tokens:
        return None
    with localcontext(rounding=ROUND_HALF_UP):
        return sign + _filled(Decimal(plain), tokens).strip()


def time_as_shown(value: timedelta, number_format: str) -> str:
    """Format a duration, or a time of day given as the duration since midnight.

    >>> [time_as_shown(timedelta(hours=hours), shape) for hours, shape in [(26, "[h]:mm"), (18.5, "h:mm AM/PM")]]
    ['26:00', '6:30 PM']
    """
    tokens = list(takewhile(lambda token: token != ";", _TIME_TOKEN.findall(number_format)))
    places = max((len(token) - 1 for token in tokens if token.startswith(".0")), default=0)
    seconds, fraction = divmod(int(abs(value).total_seconds() * 10**places + 0.5), 10**places)
    has_halves = any(token.lower() in ("am/pm", "a/p") for token in tokens)

    def shown(token: str) -> str:
        if token.lower() in ("am/pm", "a/p"):
            return token.split("/")[seconds // (12 * 3600) % 2]
        if token.startswith(".0"):
            return f".{fraction:0{places}}"
        if not re.fullmatch(r"h+|m+|s+|\[(h+|m+|s+)\]", token, re.IGNORECASE):
            return _literal(token)
        unit = token.strip("[]").lower()
        count = seconds // _SECONDS[unit[0]]
        if not token.startswith("["):  # in brackets it is all that has elapsed
            count = count % 60 if unit[0] != "h" else (count % 12 or 12) if has_halves else count % 24
        return f"{count:0{len(unit)}}"

    return ("-" if value < timedelta() else "") + "".join(map(shown, tokens)).strip()


def _filled(number: Decimal, tokens: list[str]) -> str:
    """Return `tokens` as text, with the number's digits in their places."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole, decimals = [at for at in places if at < point], [at for at in places if at > point]
    commas = [at for at, token in enumerate(tokens) if token == "," and at > places[0]]
    # A comma among the digits groups them. One after them divides by a thousand.
    number = number.scaleb(2 * tokens.count("%") - 3 * sum(at > places[-1] for at in commas))
    shown = ["" if at in places or at in commas else _literal(token) for at, token in enumerate(tokens)]
    for at, token in enumerate(tokens):
        if token.lower().startswith(("e+", "e-")):
            exponent = Decimal(f"{number:.{len(decimals)}e}").adjusted() if number else 0
            exponent -= exponent % max(len(whole), 1)
            sign = "-" if exponent < 0 else token[1].strip("-")
            number, shown[at] = number.scaleb(-exponent), f"{token[0]}{sign}{abs(exponent):0{len(token) - 2}}"
    before, _, after = f"{number:.{len(decimals)}f}".partition(".")
    before = before.lstrip("0").zfill(sum(tokens[at] == "0" for at in whole))
    after = after.rstrip("0").ljust(sum(tokens[at] == "0" for at in decimals), "0")
    for at, digit in zip(decimals, after, strict=False):
        shown[at] = digit
    if before and any(at < places[-1] for at in commas):
        before = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", before)
    for at in reversed(whole[1:]):
        before, shown[at] = before[:-1], before[-1:]
    first = whole[0] if whole else point
    shown[first] = before + shown[first]
    return "".join(shown)


def _literal(token: str) -> str:
    if token.startswith("["):  # a currency such as [$€-407], or a colour
        return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    if len(token) > 1 and token[0] in "_*":  # padding
        return ""
    return token[1:-1] if token.startswith('"') else token[-1]
