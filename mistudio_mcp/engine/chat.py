"""Writing a user's text as a model's prompt."""

from datetime import date
from typing import Any

_PLACE = "\ue000"
_TODAY = date(2025, 1, 1)
"""Some templates write the date into the prompt, and no text would reproduce on another day."""


def plain_tokens(tokenizer: Any, text: str) -> list[int]:
    """The name of a special token in the text stays text."""
    ids: list[int] = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]
    return ids


def chat_tokens(tokenizer: Any, text: str) -> list[int] | None:
    """One user turn and the start of the reply, or None if the model has no chat template."""
    if not tokenizer.chat_template:
        return None

    def rendered(content: str) -> str:
        turns = [{"role": "user", "content": content}]
        return str(
            tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=False, strftime_now=_TODAY.strftime
            )
        )

    def marked_up(part: str) -> list[int]:
        return list(tokenizer(part, add_special_tokens=False, verbose=False)["input_ids"])

    if marked_up(text) == (plain := plain_tokens(tokenizer, text)):
        return marked_up(rendered(text))
    before, _, after = rendered(_PLACE).partition(_PLACE)
    return [*marked_up(before), *plain, *marked_up(after)]
