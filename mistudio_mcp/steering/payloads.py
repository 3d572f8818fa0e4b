"""What the manifests of recordings and calibrations hold."""

from collections.abc import Mapping

from pydantic import Field

from mistudio_mcp.graph.nodes import Dictionary, Node, parse_node
from mistudio_mcp.graph.schemas import reference
from mistudio_mcp.schema import Json, Model
from mistudio_mcp.steering.schemas import Probe, Transcript
from mistudio_mcp.store.manifests import Payload


class Strength(Model):
    node: str
    layer: int
    feature_idx: int | None = None
    strength: float
    """Signed."""


def strength_rows(strengths: Mapping[Node, float]) -> list[Strength]:
    return [Strength(**reference(feature), strength=strength) for feature, strength in strengths.items()]


def strengths_of(payload: "Transcripts | DialSearch") -> dict[Node, float]:
    saes = {sae.id: sae.dictionary for sae in payload.provenance.saes}
    return {
        parse_node(row.node, saes.__getitem__, dict[str, Node]().__getitem__): row.strength for row in payload.strengths
    }


class Steered(Payload):
    @classmethod
    def upgrade(cls, sections: Json, sae_at: dict[int, Dictionary]) -> None:
        for row in sections["strengths"]:
            row["node"] = sae_at[row["layer"]].feature(row["feature_idx"]).name


class Transcripts(Steered):
    transcripts: list[Transcript]
    prompt_tokens: list[list[int]]
    strengths: list[Strength]


class SearchRules(Model):
    """The defaults are what a manifest without them ran with."""

    n_fresh: int = 0
    answer_tokens: int = 80
    examines_broken_text: bool = False


class DialSearch(Steered):
    steps: list[Json]
    confirmations: list[Json] = Field(default_factory=list)
    fresh_probes: list[Probe] = Field(default_factory=list)
    """In the order of each confirmation's outputs."""
    rules: SearchRules = SearchRules()
    probes: list[Json]
    drift: list[Json]
    verdicts: list[Json]
    strengths: list[Strength]
