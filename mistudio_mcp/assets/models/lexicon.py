"""What registration stores about a model's tokens, so that features can be read without torch."""

import json
from functools import cached_property, lru_cache
from os.path import commonprefix
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tokenizers import Tokenizer

from mistudio_mcp.schema import Array
from mistudio_mcp.store.records import ModelRecord
from mistudio_mcp.store.workspace import Workspace

if TYPE_CHECKING:
    from mistudio_mcp.engine.model import LanguageModel

_VOCABULARY, _TOKENIZER, _UNEMBEDDING = "vocabulary.json", "tokenizer.json", "unembedding.npy"
_ROWS_AT_A_TIME = 1024


def save_lexicon(folder: Path, model: "LanguageModel") -> None:
    (folder / _VOCABULARY).write_text(json.dumps(model.vocabulary()), encoding="utf-8")
    model.tokenizer.backend_tokenizer.save(str(folder / _TOKENIZER))
    np.save(folder / _UNEMBEDDING, model.unembedding().half().cpu().numpy())


class Lexicon:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def vocabulary(self) -> list[str]:
        tokens: list[str] = json.loads((self._folder / _VOCABULARY).read_text(encoding="utf-8"))
        return tokens

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self._folder / _TOKENIZER))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    @cached_property
    def unknown_id(self) -> int | None:
        token = getattr(self._tokenizer.model, "unk_token", None)
        return self._tokenizer.token_to_id(token) if token else None

    def decode(self, tokens: Array, with_special: bool = False) -> str:
        text: str = self._tokenizer.decode(tokens.tolist(), skip_special_tokens=not with_special)
        return text

    def around(self, tokens: Array, position: int) -> tuple[str, str, str]:
        """The text before, of and after one token. A token that holds part of a character gets all of it."""
        whole, through = self.decode(tokens), self.decode(tokens[: position + 1])
        start = len(commonprefix([self.decode(tokens[:position]), whole]))
        end = len(commonprefix([through, whole])) + (not whole.startswith(through))
        return whole[:start].lstrip("\ufffd"), whole[start:end], whole[end:].rstrip("\ufffd")

    def promoted(self, direction: Array, n: int) -> list[str]:
        """The tokens whose logits a direction would raise most, if no later block changed it."""
        rows = np.load(self._folder / _UNEMBEDDING, mmap_mode="r")
        blocks = np.array_split(rows, 1 + len(rows) // _ROWS_AT_A_TIME)
        # A matrix product would wake BLAS's threads, which spin on the cores that a running job needs.
        logits = np.concatenate([np.vecdot(block.astype(np.float32), direction.astype(np.float32)) for block in blocks])
        return [self.vocabulary[token][:30] for token in np.argsort(-logits, kind="stable")[:n]]


_lexicon = lru_cache(maxsize=2)(Lexicon)


def lexicon_of(workspace: Workspace, model_id: str) -> Lexicon:
    return _lexicon(workspace.folder_of(ModelRecord.kind, model_id))
