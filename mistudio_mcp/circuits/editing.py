"""Editing a circuit, and retiring just the results that the edit outdates."""

from mistudio_mcp.assets.interchange import ModelRef, SaeRef, parse
from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.definition import CircuitDefinition, CircuitEdge
from mistudio_mcp.circuits.drafting import MemberDrafter, draft_edge, draft_saes, one_model
from mistudio_mcp.circuits.schemas import CircuitResult, UpdateCircuit
from mistudio_mcp.circuits.views import show
from mistudio_mcp.schema import Json
from mistudio_mcp.store.records import CircuitRecord, ModelRecord, now
from mistudio_mcp.store.workspace import Workspace


def update(workspace: Workspace, arguments: UpdateCircuit) -> CircuitResult:
    with workspace.catalog.transaction():
        old = Circuit.load(workspace, arguments.circuit_id)
        record = old.record.model_copy(
            update={"updated_at": now(), "granularity": arguments.granularity or old.record.granularity}
        )
        document = record.definition | arguments.model_dump(include={"name", "narrative"}, exclude_none=True)
        if arguments.budget:
            document["budget"] = (document["budget"] or {}) | arguments.budget.model_dump(exclude_none=True)
        saes, replaced = old.saes, set[int]()
        if arguments.saes:
            refs, records = draft_saes(workspace.catalog, arguments.saes, old.definition)
            kept = [sae for layer, sae in old.saes.items() if any(ref is old.definition.sae_at(layer) for ref in refs)]
            saes = one_model([*kept, *records])
            model = (
                ModelRef.of(workspace.catalog.get(ModelRecord, records[0].model_id))
                if records
                else old.definition.model
            )
            replaced = _replaced_layers(old, refs, model)
            record.bindings = {layer: sae.id for layer, sae in saes.items()}
            document |= {"saes": refs, "model": _rebound(old.definition.model, model)}
        if arguments.members:
            drafter = MemberDrafter(workspace, saes, record.capture_run_id, old.definition.members)
            document["members"] = [drafter.draft(member, number) for number, member in enumerate(arguments.members)]
        if arguments.edges is not None:
            document["edges"] = [draft_edge(edge, old.definition) for edge in arguments.edges]
        new = parse(CircuitDefinition, document)
        notes = _retire(old, new, record, replaced)
        record.definition = new.document()
        workspace.catalog.put(record)
    return show(Circuit(workspace, record), notes)


def _replaced_layers(old: Circuit, refs: list[SaeRef], model: ModelRef) -> set[int]:
    """Where other weights take over. Giving an import the SAE that it was missing is no replacement."""
    known_model = old.model.fingerprint if old.model else old.definition.model.fingerprint
    replaced = set()
    for number, ref in enumerate(refs):
        if ref.layer is None or (earlier := old.definition.sae_at(ref.layer)) is None or ref is earlier:
            continue
        known = old.saes[ref.layer].fingerprint if ref.layer in old.saes else earlier.fingerprint
        if known not in (None, ref.fingerprint) or known_model not in (None, model.fingerprint):
            replaced.add(ref.layer)
        else:
            earlier.require_shape_of(ref, f"saes.{number}")
    return replaced


def _rebound(stated: ModelRef, actual: ModelRef) -> Json:
    """An import's hub id stays when it is bound to the same model in a folder."""
    same = stated.fingerprint in (None, actual.fingerprint)
    return (stated.model_dump() if same else {}) | actual.model_dump(exclude_none=True)


def _retire(old: Circuit, new: CircuitDefinition, record: CircuitRecord, replaced: set[int]) -> list[str]:
    """Clears from `new` and `record` what no longer describes the circuit, and says what that was."""
    before = old.definition
    for member in new.members:
        for feature in member.features if member.layer in replaced else []:
            feature.label = feature.meta = feature.max_activation = feature.activation_frequency = None
    features_before = {member.key: member.unit.features for member in before.members if member.features}
    moved = {
        m.key
        for m in new.members
        if m.layer in replaced or features_before.get(m.key, m.unit.features) != m.unit.features
    }
    new.edges = [CircuitEdge(up=edge.up, down=edge.down) if moved & set(edge.key) else edge for edge in new.edges]

    retired = []
    restructured = bool(replaced) or len(new.saes) != len(before.saes) or _structure(new) != _structure(before)
    if restructured:
        retired += ["faithfulness"] if record.faithfulness_manifests or new.faithfulness else []
        record.structure_revision, record.faithfulness_manifests = record.structure_revision + 1, []
        new.faithfulness = None
    if new.calibration and (restructured or _strengths(new) != _strengths(before)):
        retired.append("calibration")
        new.calibration = None
    return [f"This edit retired the {result} result." for result in retired]


def _structure(definition: CircuitDefinition) -> object:
    units = {member.key: (member.layer, member.unit.features) for member in definition.members}
    edges = [(units[edge.up.key], units[edge.down.key], edge.type == "attention_mediated") for edge in definition.edges]
    return sorted(units.values()), sorted(edges)


def _strengths(definition: CircuitDefinition) -> object:
    return sorted(
        (member.layer, feature.feature_idx, feature.strength, feature.sign)
        for member in definition.members
        for feature in member.features
    )
