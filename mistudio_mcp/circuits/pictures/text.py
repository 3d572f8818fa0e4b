"""Figures and users' text, as every picture writes them."""

import unicodedata

Facts = list[tuple[str, str]]


def visible(text: str) -> str:
    """On one line, with control characters spelled out."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Zl", "Zp") else c for c in text)


def quoted(tokens: list[str]) -> str:
    return " ".join(f"\u201c{visible(token)}\u201d" for token in tokens)


def figure(value: float | None, style: str = ".3g") -> str:
    return "n/a" if value is None else format(value, style)
