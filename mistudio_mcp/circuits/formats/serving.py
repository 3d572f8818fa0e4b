"""Where miLLM, which serves miStudio's definitions, would steer otherwise than this server does."""

import json
from collections.abc import Callable

from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.store.records import SaeRecord

MOST_BYTES = 2**20
MOST_DOSE = 200


def serving_notes(circuit: Circuit, n_bytes: int) -> list[str]:
    strengths = {node: abs(value) for node, value in circuit.structure.strengths().items() if value and node.dictionary}
    steered = [sae for dictionary, sae in circuit.saes.items() if any(node.sae == dictionary for node in strengths)]
    budget, strongest = circuit.about.budget, max(strengths.values(), default=0)
    notes = []
    if n_bytes > MOST_BYTES:
        notes.append(f"miLLM imports at most 1 MiB, and this has {n_bytes / 2**20:.1f}.")
    if strongest * (budget.intensity_range[1] if budget else 2) > MOST_DOSE:
        notes.append(
            f"miLLM clamps dial times strength to {MOST_DOSE}. Above a dial of {MOST_DOSE / strongest:.2g} it serves "
            "less than is steered here."
        )
    differences: dict[str, Callable[[SaeRecord], bool]] = {
        "adds the raw decoder row, without the scale that is applied here to each token": lambda sae: (
            sae.normalization != "none"
        ),
        "adds the raw decoder row, where here that is scaled to length 1": lambda sae: _rescales(circuit, sae),
        "steers the residual stream, and not inside the block": lambda sae: sae.point != "resid_post",
    }
    for difference, applies in differences.items():
        if layers := [sae.layer for sae in steered if applies(sae)]:
            notes.append(f"At layers {layers} miLLM {difference}. Strengths and any band do not carry over.")
    if circuit.band:
        notes.append(
            "miLLM also steers BOS, which the calibration left alone. Check the band there before you serve it."
        )
    return notes


def _rescales(circuit: Circuit, sae: SaeRecord) -> bool:
    path = circuit.workspace.folder(sae) / "cfg.json"
    return path.is_file() and bool(json.loads(path.read_bytes()).get("rescale_acts_by_decoder_norm"))
