"""miStudio's circuit definition, version 1: to and from our own structure."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from mistudio_mcp.circuits.notes import Description, EdgeNotes
from mistudio_mcp.circuits.structure import Connection, Member, MemberIndex, SaeEntry, Structure
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.interchange import (
    MAX_FEATURES,
    DocumentPart,
    ProfileMember,
    ProfileMembers,
    SaeRef,
    parse,
    require_portable_strengths,
)
from mistudio_mcp.graph.nodes import Dictionary
from mistudio_mcp.graph.schemas import NodeRef, reference
from mistudio_mcp.schema import Index, Json

MOST_EDGES = 200
MOST_SAES = 16
HOOK_TYPES = ("residual", "mlp", "attention")
DOES_NOT_FIT = "The circuit does not fit miStudio's format."


class DocumentMember(DocumentPart):
    layer: Index
    member_kind: Literal["feature_ref", "cluster_ref"] = "feature_ref"
    feature: ProfileMember | None = None
    cluster_profile_id: str | None = None
    cluster_name: str | None = None
    expanded_members: ProfileMembers | None = None

    @model_validator(mode="after")
    def _is_what_it_says(self) -> Self:
        if "member_kind" not in self.model_fields_set and self.feature is None:
            self.member_kind = "cluster_ref"
        if self.member_kind == "feature_ref" and self.feature is None:
            raise ValueError("a feature_ref needs `feature`")
        if self.member_kind == "cluster_ref" and not (self.cluster_profile_id or self.cluster_name or self.features):
            raise ValueError("a member needs `feature`, or for a cluster `cluster_profile_id` or `expanded_members`")
        return self

    @property
    def features(self) -> list[ProfileMember]:
        return [self.feature] if self.feature and self.member_kind == "feature_ref" else self.expanded_members or []

    def on(self, sae: Dictionary) -> Member:
        indices, names = sorted(f.feature_idx for f in self.features), self.model_dump(include=_CLUSTER_KEYS)
        if self.member_kind == "feature_ref":
            node, own = sae.feature(indices[0]), "feature"
        else:
            name = self.cluster_profile_id or self.cluster_name or "+".join(map(str, indices))
            node, own = sae.cluster(name, indices), "expanded_members"
        foreign = self.model_dump(mode="json", exclude={"layer", "member_kind", own, *names}, exclude_defaults=True)
        return Member(node=node, features=self.features, foreign=foreign, **names)


_CLUSTER_KEYS = {"cluster_profile_id", "cluster_name"}


def member_keys(member: Member, features: Sequence[object]) -> Json:
    """A feature or a cluster in this format's shape, which the tools take and give too."""
    keys = {"layer": member.node.layer, "member_kind": f"{member.node.kind}_ref"}
    own = {"feature": features[0]} if member.node.kind == "feature" else {"expanded_members": list(features)}
    return keys | member.model_dump(include=_CLUSTER_KEYS, exclude_none=True) | own


class DocumentEnd(DocumentPart):
    layer: Index
    kind: Literal["feature", "cluster"] = "feature"
    feature_idx: Index | None = None
    cluster_profile_id: str | None = None

    @model_validator(mode="after")
    def _is_what_it_says(self) -> Self:
        if "kind" not in self.model_fields_set and self.feature_idx is None:
            self.kind = "cluster"
        if (self.feature_idx if self.kind == "feature" else self.cluster_profile_id) is None:
            raise ValueError("an end of an edge needs `feature_idx`, or for a cluster `cluster_profile_id`")
        return self

    @property
    def naming_keys(self) -> set[str]:
        return {"layer", "feature_idx" if self.kind == "feature" else "cluster_profile_id"}


class DocumentEdge(EdgeNotes):
    up: DocumentEnd
    down: DocumentEnd


class CircuitDefinition(Description):
    kind: Literal["mistudio.circuit-definition"] = "mistudio.circuit-definition"
    schema_version: Literal["1"] = "1"
    saes: list[SaeRef] = Field(min_length=1, max_length=MOST_SAES)
    members: list[DocumentMember] = Field(min_length=1, max_length=MOST_SAES * MAX_FEATURES)
    edges: list[DocumentEdge] = Field(default_factory=list, max_length=MOST_EDGES)

    @model_validator(mode="after")
    def _keeps_its_limits(self) -> Self:
        for layer, count in Counter(sae.layer for sae in self.saes).items():
            if layer is not None and count > 1:
                raise ValueError(f"`saes` has {count} entries for layer {layer}, and a layer has one SAE")
        require_portable_strengths(feature for member in self.members for feature in member.features)
        features = {(member.layer, feature.feature_idx) for member in self.members for feature in member.features}
        for layer, count in Counter(layer for layer, _ in features).items():
            if count > MAX_FEATURES:
                raise ValueError(
                    f"`members` has {count} features at layer {layer}, and the most is {MAX_FEATURES} "
                    "(a cluster counts with its features)"
                )
        return self


def from_definition(definition: CircuitDefinition, known: Sequence[Dictionary]) -> Structure:
    """`known` has those of its SAEs that are registered here."""
    bound: dict[int | None, Dictionary] = {sae.site.layer: sae for sae in known}
    structure = Structure(
        about=definition.model_dump(exclude={"kind", "schema_version", "saes", "members", "edges"}),
        saes=[SaeEntry(stated=ref, bound=bound.get(ref.layer)) for ref in definition.saes],
    )
    for number, member in enumerate(definition.members):
        structure.members.append(member.on(structure.dictionary_on(member.layer, f"members.{number}")))
    structure.check_members()
    structure.members += _ends_inside_clusters(definition, structure.members)
    index = MemberIndex(structure)
    for number, edge in enumerate(definition.edges):
        ends, foreign = {}, {}
        for side, end in (("up", edge.up), ("down", edge.down)):
            ref = NodeRef.model_construct(**end.model_dump(include=end.naming_keys))
            ends[side] = index.find(ref, f"edges.{number}.{side}")
            foreign[side] = end.model_dump(exclude={"kind", *end.naming_keys}, exclude_defaults=True)
        notes = edge.model_dump(exclude={"up", "down"})
        sign = notes.pop("sign") if notes.get("sign") == -1 else 1  # Ours. Another writer may use the key otherwise.
        structure.edges.append(Connection(**ends, sign=sign, notes=notes, foreign=foreign))
    # miStudio lets an edge be listed again, as with another type.
    firsts = {(edge.up, edge.down, edge.positions): edge for edge in reversed(structure.edges)}
    structure.edges = [edge for edge in structure.edges if firsts[edge.up, edge.down, edge.positions] is edge]
    structure.check_edges()
    return structure


def _ends_inside_clusters(definition: CircuitDefinition, members: Sequence[Member]) -> list[Member]:
    """An edge may end on one feature of a cluster. Here each end is a member."""
    ends = {(end.layer, end.feature_idx) for e in definition.edges for end in (e.up, e.down) if end.kind == "feature"}
    ends -= {(member.node.layer, member.node.index) for member in members if member.node.kind == "feature"}
    inside = {
        (member.node.layer, own.feature_idx): Member(node=member.node.sae.feature(own.feature_idx), features=[own])
        for member in reversed(members)
        for own in member.features
    }
    return [inside[key].model_copy(deep=True) for key in sorted(inside) if key in ends]


def to_definition(structure: Structure) -> CircuitDefinition:
    """One that miStudio's own validators accept, which ask more than its JSON Schema does."""
    if reason := _misfit(structure):
        raise Refusal(f"{DOES_NOT_FIT} {reason}")

    def end(edge: Connection, side: str) -> Json:
        node = structure.members[getattr(edge, side)].node
        keys = {key: value for key, value in reference(node).items() if key != "node"}
        return {**edge.foreign.get(side, {}), **keys, "kind": node.kind}

    def edge_keys(edge: Connection) -> Json:
        ends = {side: end(edge, side) for side in ("up", "down")}
        return edge.notes.model_dump() | ends | ({"sign": -1} if edge.sign < 0 else {})

    document: Json = structure.about.model_dump() | {
        "saes": _saes_by_layer(structure),
        "members": _members(structure),
        "edges": list(map(edge_keys, structure.edges)),
    }
    if band := document["calibration"]:
        band["sweet_spot"] = min(max(band["sweet_spot"], band["onset"]), band["cliff"])
    return parse(CircuitDefinition, document, lead=DOES_NOT_FIT)


def _misfit(structure: Structure) -> str | None:
    nodes = [member.node for member in structure.members]
    if other := next((node for node in nodes if not node.is_unit), None):
        return f"That holds features and clusters, and not {other.name}."
    if other := next((node for node in nodes if node.site.kind not in HOOK_TYPES), None):
        return f"That has no dictionaries on the site {other.site.kind}, where {other.name} is."
    if hollow := next((member for member in structure.members if not member.features), None):
        return f"That needs the features of each cluster, and {hollow.title} came without them."
    if edge := next((edge for edge in structure.edges if nodes[edge.up].layer == nodes[edge.down].layer), None):
        return f"That has no edges within a layer, such as the one from {nodes[edge.up].name}."
    held = Counter(node.sae.feature(index) for node in nodes if node.cluster_id for index in node.indices)
    if shared := next((feature for feature, count in held.items() if count > 1), None):
        return f"That has no clusters that overlap, and two hold {shared.name}."
    return None


def _saes_by_layer(structure: Structure) -> list[SaeRef]:
    """Each needs its layer. Of two on one layer, one that no member is of is left out."""
    used = {member.node.sae for member in structure.members}

    def is_spare(entry: SaeEntry) -> bool:
        return bool(
            entry.bound and entry.bound not in used and len(structure.dictionaries_on(entry.bound.site.layer)) > 1
        )

    placed = [entry.stated for entry in structure.saes if entry.stated.layer is not None and not is_spare(entry)]
    unplaced = [entry.stated for entry in structure.saes if entry.stated.layer is None]
    lacking = sorted({sae.site.layer for sae in used} - {ref.layer for ref in placed if ref.layer is not None})
    known = unplaced[0] if len(unplaced) == len(lacking) == 1 else SaeRef()
    return [*placed, *(known.model_copy(update={"layer": layer}) for layer in lacking)]


def _members(structure: Structure) -> list[Json]:
    """A feature that a cluster holds is listed there alone, with the strength that it is steered by."""
    every = [(member.node.sae.feature(own.feature_idx), own) for member in structure.members for own in member.features]
    steered = dict(reversed(every))
    clustered = {m.node.sae.feature(index) for m in structure.members if m.node.cluster_id for index in m.node.indices}
    return [
        member.foreign
        | member_keys(
            member, [steered[member.node.sae.feature(own.feature_idx)].as_exported() for own in member.features]
        )
        | ({"cluster_profile_id": member.node.cluster_id} if member.node.cluster_id else {})
        for member in structure.members
        if member.node not in clustered
    ]
