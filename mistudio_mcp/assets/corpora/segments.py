"""Deciding what the documents of a plain text file are."""

import re
from collections.abc import Iterator
from itertools import pairwise

from mistudio_mcp.assets.corpora.schemas import SplitOn

LONGEST_DOCUMENT = 20_000
PASSAGE_CHARACTERS = 500
WRAP_WIDTH = 130

_ENDS_SENTENCE = re.compile(r"""[.!?\u2026\u3002\uff01\uff1f]["'\u201d\u2019)\]]*$""")
_BREAKS = (r"""[.!?]["'\u201d\u2019]?\s+|[\u3002\uff01\uff1f]""", r"\s+")


def segment(text: str, split_on: SplitOn, markdown: bool = False) -> tuple[list[str], str]:
    """The documents, and a note that says how they were found."""
    blocks = [block.strip().split("\n") for block in re.split(r"\n\s*\n", text) if block.strip()]
    blocks = [[line.strip() for line in block] for block in blocks]
    unit = split_on if split_on != "auto" else "paragraph" if markdown or _is_wrapped(blocks) else "line"
    if unit == "file":
        return [text], "Each text file is one document."
    if unit == "line":
        documents = [line for block in blocks for line in block]
    else:
        documents = [("\n" if markdown else " ").join(block) for block in blocks]
    note = f"Each {unit} of a text file is one document; `split_on` changes that."
    if any(len(document) > LONGEST_DOCUMENT for document in documents):
        note += f" Those over {LONGEST_DOCUMENT:,} characters were divided into passages."
    return [passage for document in documents for passage in _passages(document)], note


def _is_wrapped(blocks: list[list[str]]) -> bool:
    """Wrapped lines end in mid-sentence, where the next word would not have fitted."""
    breaks = [(line, below) for block in blocks for line, below in pairwise(block)]
    if not breaks:
        return False
    width = sorted(len(line) for line, _ in breaks)[len(breaks) * 9 // 10]
    wrapped = sum(
        not _ENDS_SENTENCE.search(line) and len(line) + 1 + len(below.split()[0]) > 0.85 * width
        for line, below in breaks
    )
    has_sentences = 2 * sum(bool(_ENDS_SENTENCE.search(block[-1])) for block in blocks) >= len(blocks)
    return width <= WRAP_WIDTH and has_sentences and 2 * wrapped > len(breaks)


def _passages(document: str) -> Iterator[str]:
    start = 0
    while len(document) > LONGEST_DOCUMENT and len(document) - start > PASSAGE_CHARACTERS:
        stretch = document[start : start + PASSAGE_CHARACTERS]
        ends = ([match.end() for match in re.finditer(pattern, stretch)] for pattern in _BREAKS)
        length = next((found[-1] for found in ends if found), PASSAGE_CHARACTERS)
        yield stretch[:length]
        start += length
    yield document[start:]
