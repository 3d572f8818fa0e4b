"""Real English that needs no download: the language reference that ships with Python."""

import re
from pydoc_data.topics import topics

PASSAGE_CHARACTERS = 400


def python_reference() -> list[str]:
    """Its distinct prose paragraphs, joined into passages of about a hundred tokens."""
    paragraphs = (" ".join(block.split()) for topic in topics.values() for block in re.split(r"\n\s*\n", topic))
    prose = dict.fromkeys(text for text in paragraphs if len(re.findall(r"\b[a-z]{2,} ", text)) >= 6)
    passages = [""]
    for paragraph in prose:
        if len(passages[-1]) + len(paragraph) > PASSAGE_CHARACTERS:
            passages.append("")
        passages[-1] = f"{passages[-1]} {paragraph}".strip()
    return [passage for passage in passages if passage]
