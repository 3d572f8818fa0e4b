"""Cluster profiles: features of one SAE that act as one unit."""

from mistudio_mcp.assets.interchange import ClusterDefinition, ModelRef, SaeRef
from mistudio_mcp.assets.labels import require_feature
from mistudio_mcp.schema import Json
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.records import ClusterRecord, ModelRecord, SaeRecord, new_id


def store_cluster(
    catalog: Catalog, definition: ClusterDefinition, sae: SaeRecord | None, arguments: Json
) -> ClusterRecord:
    """An identical profile keeps its id."""
    if sae:
        actual = SaeRef.of(catalog, sae)
        definition.sae.require_shape_of(actual, "sae")
        for member in definition.members:
            require_feature(sae, member.feature_idx)
        model = ModelRef.of(catalog.get(ModelRecord, sae.model_id))
        definition = definition.model_copy(update={"sae": actual, "model": model})
    record = ClusterRecord(
        id=new_id("cluster"),
        arguments=arguments,
        sae_id=sae.id if sae else None,
        sae_fingerprint=sae.fingerprint if sae else None,
        definition=definition.model_dump(mode="json"),
    )
    with catalog.transaction():
        for known in catalog.find(ClusterRecord, sae_id=record.sae_id):
            if known.definition == record.definition:
                return known
        catalog.put(record)
    return record
