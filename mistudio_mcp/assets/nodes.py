"""From a node's name to the node, through the catalog."""

from collections.abc import Iterable

from mistudio_mcp.errors import Refusal
from mistudio_mcp.graph.nodes import Dictionary, Node, in_order, parse_node
from mistudio_mcp.schema import Json
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.labels import Labels, require_feature
from mistudio_mcp.store.records import ClusterRecord, ModelRecord, SaeRecord


def resolve_node(catalog: Catalog, name: str) -> Node:
    def dictionary(sae_id: str) -> Dictionary:
        return catalog.get(SaeRecord, sae_id).dictionary

    return parse_node(name, dictionary, lambda cluster_id: saved_cluster(catalog, cluster_id))


def saved_cluster(catalog: Catalog, cluster_id: str) -> Node:
    cluster = catalog.get(ClusterRecord, cluster_id)
    if cluster.sae_id is None:
        raise Refusal(
            f"The SAE of cluster {cluster.id} is not known here. Register it, and import the cluster with its `sae_id`."
        )
    return catalog.get(SaeRecord, cluster.sae_id).dictionary.cluster(cluster.id, cluster.features)


def require_in_model(catalog: Catalog, node: Node, model: ModelRecord) -> None:
    if node.dictionary:
        sae = sae_of_model(catalog, node.sae.id, model)
        require_feature(sae, max(node.indices, default=0))
    elif node.kind != "output" and node.layer >= model.n_layers:
        raise Refusal(f"There is no {node.name}: the model has layers 0 to {model.n_layers - 1}.")
    elif node.indices:
        neurons = model.n_neurons[node.layer] if model.n_neurons else None
        if (
            count := model.heads_in(node.layer) if node.kind == "head" else neurons
        ) is not None and node.index >= count:
            has = f"{node.kind}s 0 to {count - 1}" if count else f"no {node.kind}s that can be read"
            raise Refusal(f"There is no {node.name}: that block has {has}.")


def sae_of_model(catalog: Catalog, sae_id: str, model: ModelRecord) -> SaeRecord:
    if (sae := catalog.get(SaeRecord, sae_id)).model_id != model.id:
        raise Refusal(f"SAE {sae.id} belongs to model {sae.model_id}, and not to {model.id}. Choose SAEs of one model.")
    return sae


def saes_of_model(catalog: Catalog, model: ModelRecord, sae_ids: Iterable[str] | None) -> list[SaeRecord]:
    """By site. Without ids, all that have not been replaced."""
    ids = sae_ids or [sae.id for sae in catalog.find(SaeRecord, model_id=model.id, replaced_by=None)]
    records = {record.dictionary: record for record in (sae_of_model(catalog, sae_id, model) for sae_id in ids)}
    return [records[sae] for sae in in_order(records)]


def labels_now(catalog: Catalog, names: Iterable[str]) -> list[Json]:
    """The current labels of the features among the nodes that an earlier result has named."""
    labels = Labels(catalog)
    return [labels.shown(resolve_node(catalog, name)) for name in names if name.startswith("feature:")]
