"""Turning the parts that a caller gives into the parts of a definition."""

from collections.abc import Mapping, Sequence
from functools import cache

from mistudio_mcp.capture.view import SHOWN_TOKENS
from mistudio_mcp.circuits.formats.mistudio import CircuitDefinition, Member
from mistudio_mcp.circuits.schemas import EdgeInput, MemberInput, SaeInput
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.clusters import complete_member
from mistudio_mcp.features.interchange import SaeRef, parse
from mistudio_mcp.features.lookup import capture_of_sae
from mistudio_mcp.schema import Json
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.labels import labels_of
from mistudio_mcp.store.records import ClusterRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace


def one_model(saes: Sequence[SaeRecord], model_id: str | None = None) -> dict[int, SaeRecord]:
    """The SAEs by layer."""
    if len(models := {sae.model_id for sae in saes} | ({model_id} if model_id else set())) > 1:
        raise Refusal(f"`saes` must belong to one model, and {' and '.join(sorted(models))} are named.")
    return {sae.layer: sae for sae in saes}


def draft_saes(
    catalog: Catalog, given: Sequence[SaeInput], before: CircuitDefinition | None = None
) -> tuple[list[SaeRef], list[SaeRecord]]:
    """The references, and the registered SAEs among them. An imported reference that is passed back stays."""
    refs, records, unclaimed = [], [], list(before.saes if before else [])
    for number, entry in enumerate(given):
        stated = parse(SaeRef, entry.model_dump(exclude_none=True))
        earlier = [ref for ref in unclaimed if (ref.layer, ref.mistudio_sae_id) == (entry.layer, entry.mistudio_sae_id)]
        if earlier and not entry.sae_id and not catalog.get_if_present(SaeRecord, entry.mistudio_sae_id):
            refs.append(earlier[0])
            unclaimed.remove(earlier[0])
            continue
        if not stated.mistudio_sae_id:
            raise Refusal(f'`saes.{number}` needs a `sae_id`. Call list_assets(kind="sae") for the ids.')
        records.append(catalog.get(SaeRecord, stated.mistudio_sae_id))
        refs.append(SaeRef.of(catalog, records[-1]))
        stated.require_shape_of(refs[-1], f"saes.{number}")
    return refs, records


class MemberDrafter:
    """Fills in what a member leaves out: from the same member before, its cluster profile, or a capture."""

    def __init__(
        self, workspace: Workspace, saes: Mapping[int, SaeRecord], capture_id: str | None, before: Sequence[Member] = ()
    ) -> None:
        self._catalog = workspace.catalog
        self._saes = saes
        self._before: dict[object, Member] = {member.key: member for member in before}
        self._capture = cache(lambda layer: capture_of_sae(workspace, saes[layer], capture_id))
        self._labels = cache(lambda layer: labels_of(workspace.catalog, saes[layer].fingerprint))

    def draft(self, given: MemberInput, number: int) -> Json:
        member = given.model_dump(exclude_none=True, exclude={"feature_idx"})
        if given.feature_idx is not None:
            member.setdefault("feature", {"feature_idx": given.feature_idx})
        index = member.get("feature", {}).get("feature_idx")
        if index is not None and (given.cluster_profile_id or given.feature_idx not in (None, index)):
            raise Refusal(f"`members.{number}` names more than one unit. Give one feature or one cluster.")
        earlier = self._before.get((given.layer, given.cluster_profile_id or given.cluster_name or index))
        known = {f.feature_idx: f.model_dump(exclude_none=True) for f in (earlier.features if earlier else [])}
        member = (earlier.model_dump(exclude_none=True) if earlier else {}) | member
        if index is not None:
            member["feature"] = self._feature(given.layer, member["feature"], known)
            if "strength" not in member["feature"]:
                raise Refusal(f"`members.{number}.layer` is {given.layer}, and `saes` has no registered SAE there.")
            return member
        if given.cluster_profile_id and not earlier and not member.get("expanded_members"):
            profile = self._catalog.get(ClusterRecord, given.cluster_profile_id)
            member |= from_profile(profile, member, self._saes)
        if features := member.get("expanded_members"):
            member["expanded_members"] = [self._feature(given.layer, feature, known) for feature in features]
        return member

    def _feature(self, layer: int, given: Json, known: Mapping[int, Json]) -> Json:
        index = given.get("feature_idx")
        if type(index) is not int or index < 0 or not isinstance(given.get("meta") or {}, dict):
            return given  # The definition's own check words the refusal.
        earlier = known.get(index, {})
        feature = earlier | {key: value for key, value in given.items() if value is not None}
        meta = earlier.get("meta", {})
        feature["meta"] = meta | (given.get("meta") or {})
        if meta.get("top_tokens") and feature["meta"]["top_tokens"] == meta["top_tokens"][:SHOWN_TOKENS]:
            feature["meta"]["top_tokens"] = meta["top_tokens"]  # get_circuit shows only the first few.
        if layer not in self._saes:
            return feature
        if feature.get("label") in ("", self._labels(layer).get(index)):
            feature["label"] = None  # So that it follows the catalog's label.
        return complete_member(feature, self._saes[layer], self._capture(layer))


def from_profile(profile: ClusterRecord, member: Json, saes: Mapping[int, SaeRecord]) -> Json:
    """A circuit keeps its own copy of a cluster's features."""
    sae = saes.get(member["layer"])
    if sae and profile.sae_fingerprint not in (None, sae.fingerprint):
        raise Refusal(f"Cluster {profile.id} belongs to SAE {profile.sae_id}, and layer {sae.layer} has SAE {sae.id}.")
    name = member.get("cluster_name") or profile.definition["name"]
    return {"cluster_name": name, "expanded_members": profile.definition["members"]}


def draft_edge(given: EdgeInput, before: CircuitDefinition | None = None) -> Json:
    """An edge that get_circuit showed holds measurements, which must not come back as claims."""
    key = (given.up.layer, given.up.name), (given.down.layer, given.down.name)
    same = [edge for edge in (before.edges if before else []) if edge.key == key]
    same.sort(key=lambda edge: (edge.type == "attention_mediated") != (given.type == "attention_mediated"))
    earlier = same[0].model_dump(exclude_none=True) if same else {}
    if given.rung_language:
        named = (given.type_signals or {}).get("mediating_heads")
        earlier = ({"type_signals": {"mediating_heads": named}} if named else {}) | earlier
        return earlier | given.model_dump(include={"up", "down", "type", "position", "weight_prior"}, exclude_none=True)
    # Exports keep a claimed `rung`, so a hand-made one is also marked as a claim.
    return earlier | ({"claimed_rung": given.rung} if given.rung else {}) | given.model_dump(exclude_none=True)
