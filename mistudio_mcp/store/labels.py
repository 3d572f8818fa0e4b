"""Labels on features. They belong to the SAE's weights, so they survive registering it again."""

from mistudio_mcp.errors import Refusal
from mistudio_mcp.store.catalog import Catalog
from mistudio_mcp.store.records import SaeRecord


def labels_of(catalog: Catalog, sae_fingerprint: str) -> dict[int, str]:
    rows = catalog.db.execute("SELECT feature, label FROM labels WHERE sae_fingerprint = ?", [sae_fingerprint])
    return dict(rows.fetchall())


def set_label(catalog: Catalog, sae: SaeRecord, feature: int, label: str) -> None:
    require_feature(sae, feature)
    if label.strip():
        catalog.db.execute("INSERT OR REPLACE INTO labels VALUES (?, ?, ?)", [sae.fingerprint, feature, label])
    else:
        catalog.db.execute("DELETE FROM labels WHERE sae_fingerprint = ? AND feature = ?", [sae.fingerprint, feature])


def require_feature(sae: SaeRecord, feature: int) -> None:
    if feature >= sae.n_features:
        raise Refusal(
            f"SAE {sae.id} (layer {sae.layer}) has features 0 to {sae.n_features - 1}, and no feature {feature}."
        )


def neuronpedia_url(sae: SaeRecord, feature: int) -> str | None:
    return f"https://www.neuronpedia.org/{sae.neuronpedia_id}/{feature}" if sae.neuronpedia_id else None
