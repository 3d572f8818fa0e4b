"""Editing a circuit, and retiring just the results that the edit outdates."""

from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.circuits.drafting import MemberDrafter, draft_edge, draft_saes, one_model
from mistudio_mcp.circuits.formats.mistudio import CircuitDefinition, CircuitEdge
from mistudio_mcp.circuits.schemas import BudgetInput, CircuitResult, SaeInput, UpdateCircuit
from mistudio_mcp.circuits.views import show
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.interchange import ModelRef, SaeRef, parse
from mistudio_mcp.store.records import CircuitRecord, ModelRecord, SaeRecord, now
from mistudio_mcp.store.workspace import Workspace


def update(workspace: Workspace, arguments: UpdateCircuit) -> CircuitResult:
    with workspace.catalog.transaction():
        old = Circuit.load(workspace, arguments.circuit_id)
        record = old.record.model_copy(update={"updated_at": now()})
        record.granularity = arguments.granularity or record.granularity
        document = record.definition | arguments.model_dump(include={"name", "narrative"}, exclude_none=True)
        if arguments.budget:
            document["budget"] = (document["budget"] or {}) | arguments.budget.model_dump(exclude_none=True)
        saes, replaced = old.saes, set[int]()
        if arguments.saes:
            document["saes"], document["model"], saes, replaced = _rebind(old, arguments.saes)
            record.bindings = {layer: sae.id for layer, sae in saes.items()}
        if arguments.members:
            drafter = MemberDrafter(workspace, saes, record.capture_run_id, old.definition.members)
            document["members"] = [drafter.draft(member, number) for number, member in enumerate(arguments.members)]
        if arguments.edges is not None:
            document["edges"] = [draft_edge(edge, old.definition) for edge in arguments.edges]
        new = parse(CircuitDefinition, document)
        replaced &= set(new.features_by_layer())
        notes = [*_forget_replaced(old, new, replaced), *_retire(old.definition, new, record, replaced)]
        notes += _check_dial(new, arguments.budget) if arguments.budget else []
        record.definition = new.document()
        workspace.catalog.put(record)
    return show(Circuit(workspace, record), notes)


def _check_dial(new: CircuitDefinition, given: BudgetInput) -> list[str]:
    lowest, highest = new.budget.intensity_range if new.budget else (0, 2)
    if given.intensity is not None and not lowest <= given.intensity <= highest:
        raise Refusal(
            f"`budget.intensity` lies outside the range {lowest:g} to {highest:g}. Change `intensity_range` too."
        )
    if (band := new.calibration) and (lowest < band.onset or highest > band.cliff):
        return [f"The dial's range now reaches outside the calibrated band, {band.onset:g} to {band.cliff:g}."]
    return []


def _rebind(old: Circuit, given: list[SaeInput]) -> tuple[list[SaeRef], ModelRef, dict[int, SaeRecord], set[int]]:
    """The references, the bound SAEs, and the layers on which other weights take over. Giving an import the SAE
    that it was missing is no replacement."""
    catalog, before = old.workspace.catalog, old.definition
    refs, records = draft_saes(catalog, given, before)
    kept = [sae for layer, sae in old.saes.items() if any(ref is before.sae_at(layer) for ref in refs)]
    saes = one_model([*kept, *records])
    model = ModelRef.of(catalog.get(ModelRecord, records[0].model_id)) if records else before.model
    same_model = (old.model or before.model).fingerprint in (None, model.fingerprint) or not records
    replaced = set(old.saes) - set(saes)
    for number, ref in enumerate(refs):
        if ref.layer is None or (earlier := before.sae_at(ref.layer)) is None or ref is earlier:
            continue
        if same_model and earlier.fingerprint in (None, ref.fingerprint):
            refs[number] = earlier.bound_to(ref, f"saes.{number}")
        else:
            replaced.add(ref.layer)
    return refs, before.model.bound_to(model), saes, replaced


def _forget_replaced(old: Circuit, new: CircuitDefinition, replaced: set[int]) -> list[str]:
    """Under other weights the same numbers mean other features."""
    labels = {(m.layer, feature.feature_idx): feature.label for m in old.members for feature in m.features}
    for member in new.members:
        for feature in member.features if member.layer in replaced else []:
            feature.meta = feature.max_activation = feature.activation_frequency = None
            if feature.label == labels.get((member.layer, feature.feature_idx)):
                feature.label = None
    return [f"Layer {layer} has another SAE. Check its members and their strengths." for layer in sorted(replaced)]


def _retire(before: CircuitDefinition, new: CircuitDefinition, record: CircuitRecord, replaced: set[int]) -> list[str]:
    """Clears from `new` and `record` what no longer describes the circuit, and says what that was."""
    # Giving an imported cluster the features that it came without is part of binding.
    filled = {member.key: member for member in new.members}
    members = [member if member.features else filled.get(member.key, member) for member in before.members]
    before = before.model_copy(update={"members": members})
    units = {member.key: member.unit for member in members}
    moved = {m.key for m in new.members if m.layer in replaced or units.get(m.key, m.unit) != m.unit}
    new.edges = [CircuitEdge(up=edge.up, down=edge.down) if moved & set(edge.key) else edge for edge in new.edges]

    retired = []
    restructured = bool(replaced) or _structure(new) != _structure(before)
    if restructured:
        retired += ["faithfulness"] if record.faithfulness_manifests or new.faithfulness else []
        retired += ["genetics"] if record.genetics_manifests else []
        record.structure_revision += 1
        record.faithfulness_manifests, record.genetics_manifests = [], []
        new.faithfulness = None
    if restructured or new.strengths() != before.strengths():
        retired += ["calibration"] if new.calibration or record.calibration_manifests else []
        if (band := new.calibration) and new.budget and new.budget.intensity_range == [band.onset, band.cliff]:
            new.budget.set_dial()  # The clamp would vouch for other strengths.
        new.calibration, record.calibration_manifests = None, []
    return [f"This edit retired the {result} result." for result in retired]


def _structure(definition: CircuitDefinition) -> object:
    units = {member.key: (member.layer, member.unit.features) for member in definition.members}
    edges = [(units[edge.up.key], units[edge.down.key], edge.type == "attention_mediated") for edge in definition.edges]
    return sorted(units.values()), sorted(edges)
