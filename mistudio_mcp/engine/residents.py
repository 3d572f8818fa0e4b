"""What is loaded on the device: one model, and the SAEs used most recently."""

import gc
from pathlib import Path

from mistudio_mcp.engine.devices import release_cached_memory, require_memory, resolve_device
from mistudio_mcp.engine.model import LanguageModel
from mistudio_mcp.engine.sae import SaeAdapter

KEPT_SAES = 6


class Residents:
    def __init__(self, device: str) -> None:
        self.device = resolve_device(device)
        self._models: dict[tuple[str, str], LanguageModel] = {}
        self._saes: dict[tuple[str, bool], SaeAdapter] = {}

    def model(self, fingerprint: str, folder: Path, dtype: str) -> LanguageModel:
        if (fingerprint, dtype) not in self._models:
            self.unload()
            self._models[fingerprint, dtype] = LanguageModel(folder, dtype, self.device)
        return self._models[fingerprint, dtype]

    def sae(self, fingerprint: str, folder: Path, centered: bool) -> SaeAdapter:
        adapter = self._saes.pop((fingerprint, centered), None)
        if adapter is None:
            self._saes = dict(list(self._saes.items())[1 - KEPT_SAES :])
            size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
            require_memory(self.device, size, "An SAE", "Use fewer layers or narrower SAEs.")
            adapter = SaeAdapter.load(folder, centered, self.device)
        self._saes[fingerprint, centered] = adapter
        return adapter

    def unload(self) -> None:
        if self._models or self._saes:
            self._models.clear()
            self._saes.clear()
            gc.collect()
            release_cached_memory(self.device)
