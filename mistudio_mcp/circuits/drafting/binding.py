"""The SAEs and the model of a circuit that is being made or edited."""

from collections.abc import Sequence
from dataclasses import replace

from mistudio_mcp.assets.nodes import require_in_model, sae_of_model
from mistudio_mcp.circuits.schemas import SaeInput
from mistudio_mcp.circuits.structure import UNBOUND, SaeEntry, Structure, unbound
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.interchange import ModelRef, SaeRef, parse
from mistudio_mcp.graph.nodes import Dictionary
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.records import ModelRecord, SaeRecord


class Binding:
    def __init__(self, catalog: Catalog, before: Structure, model: ModelRecord | None) -> None:
        self._catalog, self._before, self._model_before = catalog, before, model
        self.structure = before.model_copy(deep=True)
        self.replaced: set[Dictionary] = set()
        """The new SAEs under whose weights the old numbers mean other features."""
        self._successors: dict[str, Dictionary] = {}
        self._listed: dict[int, list[Dictionary]] = {}

    def registered(self, sae: Dictionary) -> SaeRecord:
        return self._catalog.get(SaeRecord, sae.id)

    def replace_saes(self, given: Sequence[SaeInput]) -> None:
        """Members follow to the SAE that takes their layer. Giving an import the one it lacked replaces nothing."""
        unclaimed = list(self._before.saes)
        self.structure.saes = [self._entry(one, unclaimed, f"saes.{number}") for number, one in enumerate(given)]
        layers = {entry.stated.layer or 0 for entry in self.structure.saes}
        self._listed = {layer: self.structure.dictionaries_on(layer) for layer in layers}
        for old in {member.node.dictionary for member in self._before.members if member.node.dictionary}:
            options = self.structure.dictionaries_on(old.site.layer)
            newcomers = [sae for sae in options if sae not in self._before.dictionaries_on(old.site.layer)]
            heirs = [sae for sae in options if sae == old] or [s for s in newcomers if s.site == old.site] or newcomers
            new = self._successors[old.id] = heirs[0] if len(heirs) == 1 else old
            weights = old.fingerprint or (self._before.stated(old) or SaeRef()).fingerprint
            if new.fingerprint and not self._continues(weights, self.registered(new)):
                self.replaced.add(new)
        for member in (member for member in self.structure.members if member.node.dictionary):
            member.node = replace(member.node, dictionary=self._successors[member.node.sae.id])

    def _continues(self, weights: str | None, sae: SaeRecord) -> bool:
        """Whether nothing known of the earlier weights and model tells them from this SAE's."""
        model = (self._model_before or self._before.about.model).fingerprint
        return weights in (None, sae.fingerprint) and model in (
            None,
            self._catalog.get(ModelRecord, sae.model_id).fingerprint,
        )

    def _entry(self, given: SaeInput, unclaimed: list[SaeEntry], field: str) -> SaeEntry:
        """An imported entry that is passed back stays as it is."""
        stated, named = parse(SaeRef, given.model_dump(exclude_none=True)), (given.layer, given.mistudio_sae_id)
        same = [n for n, entry in enumerate(unclaimed) if (entry.stated.layer, entry.stated.mistudio_sae_id) == named]
        if same and not given.sae_id and not self._catalog.get_if_present(SaeRecord, given.mistudio_sae_id):
            return unclaimed.pop(same[0])
        if not stated.mistudio_sae_id:
            raise Refusal(f'`{field}` needs a `sae_id`. Call list_assets(kind="sae") for the ids.')
        record = self._catalog.get(SaeRecord, stated.mistudio_sae_id)
        entry = SaeEntry.of(self._catalog, record)
        stated.require_shape_of(entry.stated, field)
        earlier = self._before.stated(record.dictionary) or self._before.stated(unbound(record.layer))
        if earlier and self._continues(earlier.fingerprint, record):
            entry.stated = earlier.bound_to(entry.stated, field)
        return entry

    def dictionary(self, sae_id: str) -> Dictionary:
        """The one that a node's name means. An SAE that only a node names joins `saes`."""
        if sae_id not in self._successors:
            if (layer := sae_id.removeprefix(UNBOUND)).isdecimal():
                return self.structure.dictionary_on(int(layer), "members")
            record = self._catalog.get(SaeRecord, sae_id)
            same = [entry.bound for entry in self.structure.saes if entry.bound and entry.bound == record.dictionary]
            self.structure.saes += [] if same else [SaeEntry.of(self._catalog, record)]
            self._successors[sae_id] = same[0] if same else record.dictionary
        return self._successors[sae_id]

    def follow(self, sae_id: str, layer: int) -> None:
        """A member copied from another circuit goes to the one SAE that `saes` gives its layer."""
        if len(options := self._listed.get(layer, [])) == 1:
            self._successors.setdefault(sae_id, options[0])

    def settle_model(self, model_id: str | None) -> ModelRecord | None:
        """The one that is named, or else that of the SAEs, the one it had, or the only one that is registered."""
        bound = [self.registered(entry.bound) for entry in self.structure.saes if entry.bound]
        others = [member.node for member in self.structure.members if not member.node.dictionary]
        model_id = model_id or next((sae.model_id for sae in bound), None)
        model = self._catalog.get(ModelRecord, model_id) if model_id else self._model_before
        if model is None and others:
            if len(models := self._catalog.find(ModelRecord)) != 1 or self.structure.saes:
                raise Refusal(f"Of which model is {others[0].name}? Give `model_id`, `behavior_id` or a known SAE.")
            (model,) = models
        if model:
            for sae in bound:
                sae_of_model(self._catalog, sae.id, model)
            for node in others:
                require_in_model(self._catalog, node, model)
        if model and model != self._model_before:
            self.structure.about.model = self.structure.about.model.bound_to(ModelRef.of(model))
        return model
