"""The operator's settings, read from MISTUDIO_* variables."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal

from platformdirs import user_data_path
from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

Category = Literal["core", "circuits", "genetics"]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="MISTUDIO_", env_ignore_empty=True)

    home: Path = Field(default_factory=lambda: user_data_path("mistudio-mcp", appauthor=False))
    """Holds the catalog and the stores."""
    device: str = "auto"
    """`auto` (CUDA, then MPS, then CPU) or a torch device."""
    cache_gb: float | None = Field(default=None, ge=0)
    """For models and SAEs that stay loaded between jobs. Default: half of a CUDA card, or a quarter of the RAM."""
    allow_dirs: Annotated[list[Path] | None, NoDecode] = None
    """Folders that tools may read, beside the home's inbox."""
    allow_hosts: Annotated[list[str], NoDecode] = []
    """Host names by which HTTP clients reach the server, beside loopback and the bound address."""
    token: SecretStr | None = None
    """The bearer token for HTTP."""
    categories: Annotated[set[Category], NoDecode] = {"circuits", "genetics"}
    """The groups of tools to list, beside `core`."""

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().resolve()

    @field_validator("allow_dirs", mode="before")
    @classmethod
    def _split_folders(cls, value: object) -> object:
        return [part for part in value.split(os.pathsep) if part] if isinstance(value, str) else value

    @field_validator("allow_hosts", "categories", mode="before")
    @classmethod
    def _split_names(cls, value: object) -> object:
        return re.findall(r"[^,\s]+", value) if isinstance(value, str) else value

    def readable_folders(self, transport: Literal["stdio", "http"]) -> list[Path]:
        """The folders that tools may read, in the order in which relative paths are looked up."""
        folders = self.allow_dirs
        if folders is None:
            working = Path.cwd().resolve()
            too_wide = Path.home().resolve().is_relative_to(working) or working == working.parent
            folders = [working] if transport == "stdio" and not too_wide else []
        return [folder.expanduser().resolve() for folder in [*folders, self.home / "inbox"]]
