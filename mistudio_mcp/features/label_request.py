"""Checks on a request to test a label."""

from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.schemas import CheckLabel
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.store.labels import Labels, require_feature
from mistudio_mcp.store.records import ModelRecord, SaeRecord
from mistudio_mcp.store.workspace import Workspace

BRIEF_TOKENS = 8192


def tokenized(workspace: Workspace, sae: SaeRecord, arguments: CheckLabel) -> list[dict[tuple[int, ...], int]]:
    """For the positives and the negatives: each distinct text that has tokens, with its place in the list."""
    lexicon, context = (
        lexicon_of(workspace, sae.model_id),
        workspace.catalog.get(ModelRecord, sae.model_id).context_size,
    )
    most, sides = min(context, sae.context_size or context) - sae.prepend_bos, []
    for name in ("positives", "negatives"):
        distinct: dict[tuple[int, ...], int] = {}
        for number, text in enumerate(getattr(arguments, name)):
            if len(ids := lexicon.encode(text)) > most:
                raise Refusal(
                    f"`{name}.{number}` has {len(ids)} tokens, and the context of the SAE or its model holds {most}. "
                    "Shorten it."
                )
            if text.strip() and ids:
                distinct.setdefault(tuple(ids), number)
        sides.append(distinct)
    return sides


def admit(workspace: Workspace, arguments: CheckLabel) -> Admission:
    sae = workspace.catalog.get(SaeRecord, arguments.sae_id)
    require_feature(sae, arguments.feature_idx)
    if not arguments.label.strip():
        raise Refusal("`label` is blank. Say what you take the feature to mean.")
    n_tokens = sum(len(ids) for side in tokenized(workspace, sae, arguments) for ids in side)
    feature, model = sae.dictionary.feature(arguments.feature_idx), workspace.catalog.get(ModelRecord, sae.model_id)

    def labels(_result: object) -> object:
        return [Labels(workspace.catalog).shown(feature, label) for label in (None, arguments.label)]

    return Admission([sae.id, model.id], evidence=labels, brief_on=model if n_tokens <= BRIEF_TOKENS else None)
