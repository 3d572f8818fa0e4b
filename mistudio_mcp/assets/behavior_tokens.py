"""Turning examples into tokens. An answer is tokenised after its prompt, as the model would meet it."""

import re
import unicodedata

from mistudio_mcp.assets.behavior_schemas import Example, Item
from mistudio_mcp.assets.lexicon import Lexicon
from mistudio_mcp.errors import Refusal

MAX_ANSWER_TOKENS = 32

_AWAITS_A_WORD = re.compile(r"(?:\w|[.,:;!?)\]%]|\S[\"'\u2019\u201d]|\s[=+*/<>|-]+)\Z")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "FULLWIDTH", "IDEOGRAPHIC")


def continuation(lexicon: Lexicon, prompt: str, answer: str) -> list[int] | None:
    """The answer's tokens, or None if it merges with the prompt's last token."""
    start, whole = lexicon.encode(prompt), lexicon.encode(prompt + answer)
    return whole[len(start) :] if whole[: len(start)] == start and len(whole) > len(start) else None


def tokenize_example(lexicon: Lexicon, example: Example, number: int, add_space: bool) -> Item:
    """Spaces that end a prompt move to its answer, since tokens carry the space before them."""
    prompt = example.prompt.rstrip(" ")
    ids = lexicon.encode(prompt)
    if not ids or not example.answer.strip(" "):
        raise Refusal(f"Example {number} has an empty prompt or answer.")

    def tokens(role: str, text: str) -> list[int]:
        text = text.rstrip(" ")
        if not text.startswith(" "):
            text = (example.prompt[len(prompt) :] or (_space(prompt, text, number) if add_space else "")) + text
        found = continuation(lexicon, prompt, text)
        if found is None:
            raise Refusal(
                f"In example {number}, the {role} merges with the prompt's last token. End the prompt earlier, or "
                f"start the {role} with a space."
            )
        if len(found) > MAX_ANSWER_TOKENS:
            raise Refusal(f"The {role} of example {number} has {len(found)} tokens; the most is {MAX_ANSWER_TOKENS}.")
        if lexicon.unknown_id in found:
            raise Refusal(f"The {role} of example {number} is not in the model's vocabulary.")
        return found

    answer = tokens("answer", example.answer)
    distractors = [tokens("distractor", text) for text in [example.distractor] if text and text.strip(" ")]
    if any(answer[: len(other)] == other[: len(answer)] for other in distractors):
        raise Refusal(f"In example {number}, the answer and the distractor are the same, or one begins the other.")
    counterfactual = lexicon.encode((example.counterfactual or "").rstrip(" ")) or None
    return Item(prompt=ids, answers=[answer], distractors=distractors, counterfactual=counterfactual)


def _space(prompt: str, answer: str, number: int) -> str:
    if re.search(r"\d[.,]?\Z", prompt) and answer[0].isdigit():
        raise Refusal(
            f"In example {number}, it is unclear whether the answer goes on with the prompt's last number. Start it "
            'with a space if it is a new one, or pass spacing="as_given".'
        )
    is_spaced = not any(unicodedata.name(letter, "").startswith(_UNSPACED_SCRIPTS) for letter in prompt[-1] + answer[0])
    starts_word = answer[0].isalnum() or unicodedata.category(answer[0]) == "Sc"
    return " " if is_spaced and starts_word and _AWAITS_A_WORD.search(prompt) else ""
