"""Turning examples into tokens. An answer is tokenised after its prompt, as the model would meet it."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from mistudio_mcp.assets.models.lexicon import Lexicon
from mistudio_mcp.behaviors.cases import Case
from mistudio_mcp.behaviors.roles import locate
from mistudio_mcp.behaviors.schemas import Item, Message
from mistudio_mcp.errors import Refusal

MAX_ANSWER_TOKENS = 32

_SPACES = " \t\u00a0"
_AWAITS_A_WORD = re.compile(r"(?:\w|[.,:;!?)\]%]|\S[\"'\u2019\u201d]|\s[=+*/<>|-]+)\Z")
_BEFORE_A_WORD = re.compile(r"[(\[\"\u201c\u2018\u00ab]*(?:[-+\u2212#](?=\d))?")
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "FULLWIDTH", "IDEOGRAPHIC")
_TOKEN_ID = re.compile(r"(\d{1,9})(?:\.0+)?", re.ASCII)


class ChatFormat(Protocol):
    def render(self, turns: list[dict[str, str]]) -> str:
        """Up to where the assistant's words start, or go on if the last turn is its own."""

    def quoted(self, text: str) -> str:
        """A user's text, ready to follow a rendering."""

    def encode(self, rendered: str) -> list[int]: ...


def continuation(encode: Callable[[str], list[int]], prompt: str, answer: str) -> list[int] | None:
    """The answer's tokens, or None if it merges with the prompt's last token."""
    start, whole = encode(prompt), encode(prompt + answer)
    return whole[len(start) :] if whole[: len(start)] == start and len(whole) > len(start) else None


def token_id(text: str, lexicon: Lexicon) -> int | None:
    match = _TOKEN_ID.fullmatch(text.strip())
    return int(match[1]) if match and int(match[1]) < len(lexicon.vocabulary) else None


@dataclass(frozen=True)
class Speller:
    lexicon: Lexicon
    mends_spaces: bool = True
    answers_are_ids: bool = False
    chat: ChatFormat | None = None
    """Without one, a chat's turns are joined as paragraphs."""

    def item(self, case: Case, number: int) -> Item:
        """Spaces that end a prompt move to its answer, since tokens carry the space before them."""
        text = self._text(case.prompt)
        ids = self._encode(case, self._trimmed(text))
        if not ids or not case.prompt or not all(answer.strip(_SPACES) for answer in case.answers):
            raise Refusal(f"Example {number} has an empty prompt or answer.")

        def tokens(role: str, options: list[str]) -> list[list[int]]:
            found = (self._answer(case, text, o, role, number) for o in options if o.strip(_SPACES))
            return [list(ids) for ids in dict.fromkeys(map(tuple, found))]

        answers, distractors = tokens("answer", case.answers), tokens("distractor", case.distractors)
        if any(one[: len(other)] == other[: len(one)] for one in answers for other in distractors):
            raise Refusal(f"In example {number}, the answer and the distractor are the same, or one begins the other.")
        counterfactual = None
        if other := case.counterfactual_prompt:
            other = self._trimmed(self._text(other))
            is_padded = self.mends_spaces and not text.startswith(" ")
            counterfactual = self._encode(case, other.lstrip(" ") if is_padded else other) or None
        spans = locate(case.spans, ids, self.lexicon, number) if case.spans else {}
        return Item(prompt=ids, answers=answers, distractors=distractors, counterfactual=counterfactual, spans=spans)

    def template_for(self, case: Case) -> ChatFormat | None:
        return None if isinstance(case.prompt, str) else self.chat

    def _encode(self, case: Case, text: str) -> list[int]:
        return (self.template_for(case) or self.lexicon).encode(text)

    def _text(self, prompt: str | list[Message]) -> str:
        if isinstance(prompt, str):
            # One space can be meant, and so can the indent of several lines.
            is_stray = self.mends_spaces and "\n" not in prompt and prompt.startswith("  ")
            return prompt.lstrip(" ") if is_stray else prompt
        if self.chat and prompt:
            return self.chat.render([dict(turn) for turn in prompt])
        return "\n\n".join(turn.content for turn in prompt if turn.content)

    def _trimmed(self, text: str) -> str:
        return text.rstrip(_SPACES if self.mends_spaces else " ")

    def _answer(self, case: Case, text: str, answer: str, role: str, number: int) -> list[int]:
        if self.answers_are_ids:
            if (token := token_id(answer, self.lexicon)) is None:
                raise Refusal(
                    f"The {role} of example {number}, {answer[:40]!r}, is none of the model's token ids, 0 to "
                    f'{len(self.lexicon.vocabulary) - 1}. If it is text, pass answers_as="text".'
                )
            return [token]
        prompt, template = self._trimmed(text), self.template_for(case)
        words = self._trimmed(answer).lstrip(_SPACES if self.mends_spaces else " ")
        gap = self._trimmed(answer).removesuffix(words) or text[len(prompt) :]
        if template and isinstance(case.prompt, list) and case.prompt[-1].role != "assistant":
            gap = text[len(prompt) :] if self.mends_spaces else gap
        elif self.mends_spaces and not prompt.endswith("\n"):  # After a line break, spaces are an indent.
            gap = " " if gap else _space(prompt, words, number)
        written = gap + (template.quoted(words) if template else words)
        found = continuation(lambda whole: self._encode(case, whole), prompt, written)
        if found is None:
            raise Refusal(
                f"In example {number}, the {role} merges with the prompt's last token. End the prompt earlier, or "
                f"start the {role} with a space."
            )
        if len(found) > MAX_ANSWER_TOKENS:
            raise Refusal(f"The {role} of example {number} has {len(found)} tokens; the most is {MAX_ANSWER_TOKENS}.")
        if self.lexicon.unknown_id in found:
            raise Refusal(f"The {role} of example {number} is not in the model's vocabulary.")
        return found


def _space(prompt: str, answer: str, number: int) -> str:
    if re.search(r"\d[.,]?\Z", prompt) and re.match(r"-?\d", answer):
        raise Refusal(
            f"In example {number}, it is unclear whether the answer goes on with the prompt's last number. Start it "
            'with a space if it is a new one, or pass spacing="as_given".'
        )
    first = (_BEFORE_A_WORD.sub("", answer, count=1) or answer)[0]
    is_spaced = not any(unicodedata.name(letter, "").startswith(_UNSPACED_SCRIPTS) for letter in prompt[-1] + first)
    starts_word = first.isalnum() or unicodedata.category(first) == "Sc"
    return " " if is_spaced and starts_word and _AWAITS_A_WORD.search(prompt) else ""
