"""A number as a spreadsheet shows it. Excel stores 007 or $12.50 as a number, and its spelling as a format."""

import re
from decimal import ROUND_HALF_UP, Decimal, localcontext

_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|general|e[+-]0+|.', re.IGNORECASE)
_DIGITS = ("0", "#", "?")


def as_shown(value: float, number_format: str) -> str | None:
    """None for a fraction or a format with conditions.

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


def _filled(number: Decimal, tokens: list[str]) -> str:
    """`tokens` with the number's digits in their places."""
    places = [at for at, token in enumerate(tokens) if token in _DIGITS]
    point = tokens.index(".") if "." in tokens else len(tokens)
    whole, decimals = [at for at in places if at < point], [at for at in places if at > point]
    commas = [at for at, token in enumerate(tokens) if token == "," and at > places[0]]
    # A comma among the digits groups them. One behind them divides by a thousand.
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
