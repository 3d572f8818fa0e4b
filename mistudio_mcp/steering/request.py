"""Checks on steering requests, and which judge a call may use."""

from pathlib import PureWindowsPath

from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.circuits.circuit import Circuit
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.schema import Model
from mistudio_mcp.settings import plain_endpoint
from mistudio_mcp.steering.artifacts import of_artifact, of_circuit
from mistudio_mcp.steering.schemas import Calibrate, RecordSamples
from mistudio_mcp.store.manifests import StoredManifest
from mistudio_mcp.store.workspace import Workspace

LOCAL_JUDGE = "google/flan-t5-base"


WITHHELD = "withheld"
"""What a bundle has in place of a judge's endpoint."""


class JudgeChoice(Model):
    """Manifests hold this, so it has no key."""

    endpoint: str | None
    """None for a local model."""
    model: str
    revision: str | None = None
    greedy: bool = True
    """False where the endpoint refused a temperature of 0."""

    @property
    def metric_id(self) -> str:
        """Exports hold this, so it names no host and no folder."""
        name = self.model if self.revision else PureWindowsPath(self.model).name  # Splits at either kind of slash.
        return f"{'endpoint' if self.endpoint else 'local'}:{name}"


def choose_judge(workspace: Workspace, endpoint: str | None, model: str | None) -> JudgeChoice:
    settings = workspace.judges
    if endpoint is None and settings.judge_endpoint is None:
        choice = JudgeChoice(endpoint=None, model=model or settings.judge_model or LOCAL_JUDGE)
        workspace.locate(choice.model)
        return choice
    url = allowed_endpoint(workspace, endpoint) if endpoint else settings.judge_endpoint
    if not (name := model or (settings.judge_model if url == settings.judge_endpoint else None)):
        raise Refusal(
            "An endpoint needs a model name. Pass `judge_model`, or have the operator set MISTUDIO_JUDGE_MODEL."
        )
    return JudgeChoice(endpoint=url, model=name)


def recorded_judge(workspace: Workspace, manifest: StoredManifest) -> JudgeChoice:
    """The judge of a calibration, as far as this server may use it."""
    judge = JudgeChoice.model_validate(manifest.section("summary")["judge"])
    if judge.endpoint == WITHHELD:
        if not workspace.judges.judge_endpoint:
            raise Refusal(
                f"Its judge was {judge.model} at an endpoint. Set MISTUDIO_JUDGE_ENDPOINT to one that has it."
            )
        judge.endpoint = workspace.judges.judge_endpoint
    if judge.endpoint:
        allowed_endpoint(workspace, judge.endpoint)
    return judge


def allowed_endpoint(workspace: Workspace, endpoint: str) -> str:
    try:
        url = plain_endpoint(endpoint)
    except ValueError as error:
        raise Refusal(f"`judge_endpoint` {error}.") from None
    if url not in (workspace.judges.judge_endpoint, *workspace.judges.judge_allow):
        raise Refusal(
            f"The judge endpoint {url} is neither MISTUDIO_JUDGE_ENDPOINT nor in MISTUDIO_JUDGE_ALLOW. Leave "
            "`judge_endpoint` out, or have the operator allow it."
        )
    return url


def admit_recording(workspace: Workspace, arguments: RecordSamples) -> Admission:
    recipe = of_artifact(workspace, arguments.artifact)
    lexicon, context = lexicon_of(workspace, recipe.model.id), recipe.model.context_size
    for number, prompt in enumerate(arguments.prompts):
        if not 0 < (length := len(lexicon.encode(prompt))) <= context - arguments.max_tokens:
            raise Refusal(
                f"`prompts.{number}` has {length} tokens. It needs at least one, and with "
                f"max_tokens={arguments.max_tokens} must fit the model's context of {context}."
            )
    return Admission(recipe.needs, [recipe.identity, recipe.circuit and recipe.circuit.band])


def admit_calibration(workspace: Workspace, arguments: Calibrate) -> Admission:
    recipe = of_circuit(Circuit.load(workspace, arguments.circuit_id))
    lexicon, context = lexicon_of(workspace, recipe.model.id), recipe.model.context_size
    for number, probe in enumerate(arguments.probes or []):
        if not 0 < (length := len(lexicon.encode(probe.prompt))) < context:
            raise Refusal(f"`probes.{number}.prompt` has {length} tokens, and the model takes 1 to {context - 1}.")
    choice = choose_judge(workspace, arguments.judge_endpoint, arguments.judge_model)
    return Admission(recipe.needs, [recipe.identity, choice.model_dump()], still_holds=lambda _: False)
