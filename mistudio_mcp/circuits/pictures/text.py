"""Figures and users' text, as every picture writes them."""

from mistudio_mcp.drawing import visible

Facts = list[tuple[str, str]]


def quoted(tokens: list[str]) -> str:
    return " ".join(f"\u201c{visible(token)}\u201d" for token in tokens)


def figure(value: float | None, style: str = ".3g") -> str:
    return "n/a" if value is None else format(value, style)
