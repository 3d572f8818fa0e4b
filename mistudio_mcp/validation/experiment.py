"""One edge's test: its design, its verdict and its rows in the manifest."""

from dataclasses import asdict, dataclass

from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.capture.links import marked, with_marks
from mistudio_mcp.capture.view import CaptureView
from mistudio_mcp.discovery.pairs import Edge, edge_type
from mistudio_mcp.discovery.sampling import EdgeSampler, own_stream
from mistudio_mcp.discovery.schemas import EdgeType
from mistudio_mcp.graph import evidence
from mistudio_mcp.graph.evidence import MIN_NULL_SAMPLES, MIN_PROMPTS, Attempt, Rung, Standing
from mistudio_mcp.schema import Json
from mistudio_mcp.store.files import digest
from mistudio_mcp.validation.request import Target
from mistudio_mcp.validation.schemas import EdgeResult, ValidateEdges
from mistudio_mcp.validation.suppression import Design, PromptDesign
from mistudio_mcp.validation.verdict import Effect, Measurements, summarize

SHOWN_HISTORY = 20
SHOWN_CONTEXT = 24
SHOWN_EXAMPLE = 300


@dataclass
class Experiment:
    edge: Edge
    type: EdgeType
    arguments: ValidateEdges
    design: Design
    prompts: list[PromptDesign]
    cofire_rate: float | None
    measured: Measurements | None = None

    @classmethod
    def plan(cls, sampler: EdgeSampler, target: Target, arguments: ValidateEdges) -> "Experiment":
        edge, standing = target.edge, target.standing
        settings = (arguments.seed, arguments.prompts_per_edge, arguments.null_samples, arguments.baseline)
        rng, windows = own_stream(edge.identity, "validation", *settings), sampler.windows
        lexicon = lexicon_of(sampler.capture.workspace, sampler.capture.record.model_id)
        spent = {text for attempt in standing.at(Rung.ATTRIBUTION) for text in attempt.details["prompts"]}
        fresh: list[PromptDesign] = []
        reused: list[PromptDesign] = []
        for prompt in sampler.prompts(edge, rng, heldout_first=True):
            tokens = windows.tokens(prompt.window)
            was_used = windows.fingerprint(prompt.window) in spent
            (reused if was_used else fresh).append(
                PromptDesign(
                    document=windows.document[prompt.window].item(),
                    heldout=prompt.heldout,
                    used_by_attribution=was_used,
                    text=with_marks(marked(sampler.capture, tokens, *prompt.example))
                    if prompt.example
                    else lexicon.decode(tokens[: prompt.positions[-1] + 1][-SHOWN_CONTEXT:]),
                    read_on=[lexicon.vocabulary[token] for token in tokens[prompt.read_positions]],
                    tokens=tokens.tolist(),
                    positions=prompt.positions,
                    read_positions=prompt.read_positions,
                )
            )
            if len(fresh) == arguments.prompts_per_edge:
                break
        # Otherwise the attribution pass would make a rare edge untestable.
        prompts = fresh + reused[: max(0, MIN_PROMPTS - len(fresh))]
        means = sampler.corpus_means(edge.up)
        design = Design(
            up_layer=edge.up.layer,
            up_features=list(edge.up.features),
            down_layer=edge.down.layer,
            down_features=list(edge.down.features),
            kept_activations=means if arguments.baseline == "mean" else [0.0] * len(means),
            null_features=sampler.controls(edge, arguments.null_samples, rng),
            scale=sampler.scale(edge.down),
            mediating_heads=list(edge.heads or sampler.leading_heads(edge)) if edge.positions == "attention" else None,
        )
        return cls(edge, target.type, arguments, design, prompts, sampler.cofire_rate(edge))

    @property
    def obstacle(self) -> str | None:
        """Why the edge cannot be tested."""
        if len(self.prompts) < MIN_PROMPTS:
            return f"the two fire together in {len(self.prompts)} distinct contexts, and {MIN_PROMPTS} are needed"
        if len(self.design.null_features) < MIN_NULL_SAMPLES:
            return (
                f"the null has {len(self.design.null_features)} of the {MIN_NULL_SAMPLES} unrelated features it needs"
            )
        return None

    @property
    def effect(self) -> Effect | None:
        return (
            summarize(self.measured, self.design.scale, self.edge.positions == "attention") if self.measured else None
        )

    @property
    def passed(self) -> bool | None:
        """None if the edge could not be tested, or its effect is not resolved."""
        if (effect := self.effect) is None or not effect.is_resolved(self.arguments.min_effect):
            return None
        return effect.shortfall(self.arguments.sign_frac, self.arguments.min_effect) is None

    @property
    def _strict(self) -> bool:
        return evidence.at_least_as_strict_as_defaults(self.arguments.sign_frac, self.arguments.min_effect)

    def attempt(self, manifest_id: str) -> Attempt | None:
        if (effect := self.effect) is None or self.passed is None:
            return None
        texts = sorted((prompt.tokens, prompt.positions) for prompt in self.prompts)
        draw = digest(texts, self.design.null_features, self.arguments.baseline)
        details = {**asdict(effect), "n_prompts": len(self.prompts), "cofire_rate": self.cofire_rate}
        details |= {"mediating_heads": self.design.mediating_heads} if self.design.mediating_heads else {}
        return Attempt(
            Rung.VALIDATED, manifest_id, draw, bool(self.passed), effect.meets_defaults, self._strict, details
        )

    def _reason(self, standing: Standing) -> str:
        if (effect := self.effect) is None:
            return f"{evidence.NOT_TESTABLE}: {self.obstacle}"
        why = effect.shortfall(self.arguments.sign_frac, self.arguments.min_effect)
        if self.passed is None:
            return f"{evidence.UNRESOLVED}: {why}"
        verdict = standing.verdict(standing.at(Rung.VALIDATED)[-1])
        if verdict == evidence.PASSED_WITHOUT_RUNG:
            why = "most attempts must pass" if self._strict else "the thresholds are looser than the defaults"
        return f"{verdict}: {why}" if why else verdict

    def result(self, capture: CaptureView, standing: Standing) -> EdgeResult:
        effect, n = self.effect, len(self.prompts)
        return EdgeResult(
            up=capture.describe(self.edge.up),
            down=capture.describe(self.edge.down),
            type=edge_type(self.type, standing),
            passed=bool(self.passed),
            reason=self._reason(standing),
            n_prompts=n,
            mediating_heads=self.design.mediating_heads,
            example=self.prompts[self.measured.clean.argmax()].text[:SHOWN_EXAMPLE]
            if self.measured and self.design.mediating_heads
            else None,
            heldout_share=sum(prompt.heldout for prompt in self.prompts) / n if n else None,
            cofire_rate=self.cofire_rate,
            rung=standing.rung,
            rung_language=standing.rung.language,
            **(asdict(effect) if effect else {}),
        )

    def manifest_row(self, result: EdgeResult, standing: Standing, orderings: list[str]) -> Json:
        effect, history = self.effect, standing.at(Rung.VALIDATED)[-SHOWN_HISTORY:]
        return {
            **result.model_dump(mode="json"),
            **(asdict(effect) if effect else {}),
            "orderings": orderings,
            "design": self.design.model_dump(),
            "history": [{"manifest_id": attempt.source_id, "passed": attempt.passed} for attempt in history],
        }

    def prompt_rows(self, edge_number: int) -> list[Json]:
        if self.measured is None:
            return []
        columns = {name: values.tolist() for name, values in asdict(self.measured).items() if values is not None}
        return [
            {"edge": edge_number, **prompt.model_dump(), **{name: values[n] for name, values in columns.items()}}
            for n, prompt in enumerate(self.prompts)
        ]
