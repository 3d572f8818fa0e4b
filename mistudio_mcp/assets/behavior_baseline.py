"""Running the model on a behaviour, and storing a new one with what was measured."""

import math
from functools import cached_property

from mistudio_mcp.assets.behavior_schemas import Behavior, DefineBehavior, DefinedBehavior, Item
from mistudio_mcp.assets.behaviors import FILE, draft
from mistudio_mcp.assets.lexicon import Lexicon, lexicon_of
from mistudio_mcp.assets.models import load_model
from mistudio_mcp.engine.readout import Question
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.engine.sweeps import Outcome, Sweeper
from mistudio_mcp.intervals import mean_interval
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.schema import Json, call, recorded, rounded
from mistudio_mcp.store.events import Array
from mistudio_mcp.store.records import BehaviorRecord, ModelRecord, new_id

WEAK_ACCURACY = 0.7


def questions(behavior: Behavior, counterfactual: bool = False) -> list[Question]:
    contested = behavior.metric != "log_prob"
    return [
        Question((counterfactual and item.counterfactual) or item.prompt, item.answers, item.distractors * contested)
        for item in behavior.items
    ]


class Baseline:
    """A behaviour with nothing ablated."""

    def __init__(self, runner: Runner, behavior: Behavior) -> None:
        self.sweeper = Sweeper(runner, questions(behavior), behavior.metric)
        self.counterfactual_sweeper = (
            Sweeper(runner, questions(behavior, True), behavior.metric) if behavior.has_counterfactuals else None
        )
        self._metric = behavior.metric

    @cached_property
    def clean(self) -> Outcome:
        return self.sweeper.sweep([[]], lambda _: None)[0]

    @cached_property
    def counterfactual(self) -> Outcome | None:
        return self.counterfactual_sweeper.sweep([[]], lambda _: None)[0] if self.counterfactual_sweeper else None

    @cached_property
    def _above_chance(self) -> Array:
        if self._metric != "log_prob":
            return self.clean.score
        floor = self.counterfactual.score if self.counterfactual else -math.log(len(self.sweeper.model.tokenizer))
        gains: Array = self.clean.score - floor
        return gains

    @property
    def size(self) -> float:
        """What shares "of the behaviour" are shares of. A log-probability counts from the counterfactual prompts'
        or else from a uniform guess."""
        return float(self._above_chance.mean())

    @property
    def shown(self) -> bool:
        return mean_interval(self._above_chance)[0] > 1e-6


def define(job: Job, arguments: DefineBehavior) -> DefinedBehavior:
    drafted = draft(job.workspace, arguments)
    job.progress(0.1, "Loading the model.")
    model = load_model(job, job.catalog.get(ModelRecord, arguments.model_id))
    prefix = model.prefix(arguments.prepend_bos)

    def started(tokens: list[int] | None) -> list[int] | None:
        return tokens if tokens is None or tokens[: len(prefix)] == prefix else prefix + tokens

    items = [
        item.model_copy(update={"prompt": started(item.prompt), "counterfactual": started(item.counterfactual)})
        for item in drafted.items
    ]
    behavior = Behavior(metric=drafted.metric, items=items)
    job.progress(0.5, "Running the examples.")
    baseline = Baseline(Runner(model), behavior)
    record = BehaviorRecord(
        id=new_id("behavior"),
        arguments=recorded(arguments),
        name=arguments.name,
        model_id=arguments.model_id,
        metric=behavior.metric,
        n_examples=len(items),
        n_tokens=baseline.sweeper.readout.tokens.numel(),
        shortest_prompt=min(len(item.prompt) for item in items),
        clean=rounded(baseline.clean.score.mean()),
        counterfactual=rounded(baseline.counterfactual.score.mean()) if baseline.counterfactual else None,
        accuracy=rounded(baseline.sweeper.accuracy()),
        shown=baseline.shown,
    )
    (job.staging(record.id) / FILE).write_text(behavior.model_dump_json(), encoding="utf-8")
    job.keep(record)
    lexicon = lexicon_of(job.workspace, record.model_id)
    return DefinedBehavior(
        behavior_id=record.id,
        clean_interval=mean_interval(baseline.clean.score),
        warning=_warning(record),
        preview=[_preview(lexicon, item) for item in items[:3]],
        notes=drafted.notes,
        next=call("screen_components", behavior_id=record.id) if record.shown else "Change the examples or the model.",
        **record.model_dump(),
    )


def _warning(record: BehaviorRecord) -> str | None:
    if not record.shown:
        return "The model does not show this behaviour: over these examples its metric is not clearly above chance."
    if record.accuracy < WEAK_ACCURACY:
        return f"The metric is above chance, but the model gives the answer in {record.accuracy:.0%} of the examples."
    return None


def _preview(lexicon: Lexicon, item: Item) -> Json:
    def spelled(tokens: list[int]) -> list[str]:
        return [lexicon.vocabulary[token][:30] for token in tokens]

    return {
        "prompt": "".join(spelled(item.prompt))[-300:],
        "answer": spelled(item.answers[0]),
        "distractor": spelled(item.distractors[0]) if item.distractors else None,
    }
