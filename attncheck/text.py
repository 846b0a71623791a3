"""Formats the figures in reports, and escapes text that comes from users and their kernels."""

import functools
import re

# Control characters, line separators, direction overrides, lone surrogates and the two non-characters that XML bans.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_NUMBER = re.compile(r"0x[0-9a-fA-F]+|[-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?")
_NUMBER_LIST = re.compile(r"#(?:[, x]+#)+")


def visible(text: str) -> str:
    """Returns the text with each control character spelled out, as in `\\x1b`. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str, limit: int | None = None) -> str:
    line = visible(text).replace("\n", " ").replace("\t", " ")
    return line if limit is None or len(line) <= limit else line[: limit - 3] + "..."


@functools.lru_cache(maxsize=4096)
def without_numbers(text: str) -> str:
    """Replaces numbers with `#`, so that messages which differ only in sizes, addresses and figures are equal."""
    return _NUMBER_LIST.sub("#", _NUMBER.sub("#", text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def figure(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(part: int, whole: int) -> str:
    """Formats a share as a percentage. Only an exact 0% or 100% is shown as such."""
    if part in (0, whole):
        return "100%" if part else "0%"
    return f"{min(99, round(100 * part / whole))}%" if 100 * part >= whole else "<1%"
