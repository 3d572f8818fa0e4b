"""Cluster profiles: features of one SAE that act as one unit."""

from mistudio_mcp.assets.interchange import ClusterDefinition, ModelRef, SaeRef
from mistudio_mcp.assets.labels import require_feature
from mistudio_mcp.errors import Refusal
from mistudio_mcp.schema import Json
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.records import ClusterRecord, ModelRecord, SaeRecord, new_id


def store_cluster(
    catalog: Catalog, definition: ClusterDefinition, sae: SaeRecord | None, arguments: Json, field: str = "sae"
) -> ClusterRecord:
    """A profile that differs only in when it was exported keeps its id."""
    if sae:
        if definition.sae.fingerprint not in (None, sae.fingerprint):
            raise Refusal(
                f"`{field}.fingerprint` names other weights than those of SAE {sae.id}, where the same numbers mean "
                "other features. Register the SAE that the document names."
            )
        for member in definition.members:
            require_feature(sae, member.feature_idx)
        model = definition.model.bound_to(ModelRef.of(catalog.get(ModelRecord, sae.model_id)))
        bound = definition.sae.bound_to(SaeRef.of(catalog, sae), field)
        definition = definition.model_copy(update={"sae": bound, "model": model})
    record = ClusterRecord(
        id=new_id("cluster"),
        arguments=arguments,
        sae_id=sae.id if sae else None,
        sae_fingerprint=sae.fingerprint if sae else None,
        definition=definition.model_dump(mode="json"),
    )
    with catalog.transaction():
        for known in catalog.find(ClusterRecord, sae_id=record.sae_id):
            if known.definition | {"provenance": None} == record.definition | {"provenance": None}:
                return known
        catalog.put(record)
    return record
