"""Writing a user's text as a model's prompt."""

from datetime import date
from typing import Any

from jinja2 import TemplateError

from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.evidence import describe_failure

_QUOTE, _PLACE = "\ue000", "\ue001"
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
    template = ChatTemplate(tokenizer)
    return template.encode(template.written([{"role": "user", "content": text}], open_reply=True))


class ChatTemplate:
    """A turn that names a special token is set between private characters, so that `encode` keeps it text."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def render(self, turns: list[dict[str, str]]) -> str:
        """Up to where the assistant's words start, with any space before them, or to the end of its last turn."""
        *earlier, last = turns
        asked, begun = (earlier, self.quoted(last["content"])) if last["role"] == "assistant" else (turns, "")
        start = self.written(asked, open_reply=True)
        answered = self.written([*asked, {"role": "assistant", "content": _PLACE}], open_reply=False)
        return start + " " * answered.startswith(f"{start} {_PLACE}") + begun

    def written(self, turns: list[dict[str, str]], open_reply: bool) -> str:
        quoted = [turn | {"content": self.quoted(turn["content"])} for turn in turns]
        options = {"add_generation_prompt": open_reply, "enable_thinking": False, "strftime_now": _TODAY.strftime}
        try:
            return str(self._tokenizer.apply_chat_template(quoted, tokenize=False, **options))
        except (TemplateError, ValueError) as error:
            raise Refusal(f"The model's chat template refuses these turns. {describe_failure(error)}") from error

    def quoted(self, text: str) -> str:
        text = text.replace(_QUOTE, "\ufffd")
        return text if self._marked_up(text) == plain_tokens(self._tokenizer, text) else f"{_QUOTE}{text}{_QUOTE}"

    def encode(self, rendered: str) -> list[int]:
        ids = []
        for number, part in enumerate(rendered.split(_QUOTE)):
            ids += plain_tokens(self._tokenizer, part) if number % 2 else self._marked_up(part)
        return ids

    def _marked_up(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
