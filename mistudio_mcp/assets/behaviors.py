"""Checks on a new behaviour, and reading a stored one."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mistudio_mcp.assets.behavior_files import read_examples
from mistudio_mcp.assets.behavior_schemas import MAX_EXAMPLES, Behavior, DefineBehavior, Item, Metric
from mistudio_mcp.assets.behavior_templates import BUILTINS, generate
from mistudio_mcp.assets.behavior_tokens import tokenize_example
from mistudio_mcp.assets.lexicon import lexicon_of
from mistudio_mcp.errors import Refusal
from mistudio_mcp.jobs.job import Admission
from mistudio_mcp.store.files import digest
from mistudio_mcp.store.records import BehaviorRecord, ModelRecord
from mistudio_mcp.store.workspace import Workspace

FILE = "behavior.json"
BUILTIN_EXAMPLES = 48
MAX_TOKENS = 200_000


@dataclass(frozen=True)
class Draft:
    """Without BOS."""

    items: list[Item]
    metric: Metric
    notes: list[str]


def admit(workspace: Workspace, arguments: DefineBehavior) -> Admission:
    items = draft(workspace, arguments).items
    return Admission(
        [arguments.model_id],
        digest([item.model_dump() for item in items]),
        lambda task: (workspace.folder_of(BehaviorRecord.kind, task.outputs[0]) / FILE).exists(),
    )


def draft(workspace: Workspace, arguments: DefineBehavior) -> Draft:
    model = workspace.catalog.get(ModelRecord, arguments.model_id)
    if arguments.builtin:
        lexicon, n = lexicon_of(workspace, model.id), arguments.n_examples or BUILTIN_EXAMPLES
        numbered = dict(enumerate(generate(arguments.builtin, lexicon, n, arguments.seed), start=1))
        default, notes = BUILTINS[arguments.builtin][1], list[str]()
    else:
        numbered, notes = _given(workspace, arguments)
        default = "logit_diff" if any(item.distractors for item in numbered.values()) else "log_prob"
    metric = arguments.metric or default
    with_counterfactuals = any(item.counterfactual for item in numbered.values())
    longest = 0
    for number, item in numbered.items():
        if metric != "log_prob" and not item.distractors:
            raise Refusal(
                f'Example {number} has no distractor, which {metric} needs. Add one, or use metric="log_prob".'
            )
        if with_counterfactuals and not item.counterfactual:
            raise Refusal(f"Example {number} has no counterfactual, and others do. Give one for all or for none.")
        length = max(len(item.prompt), len(item.counterfactual or [])) + max(map(len, item.answers + item.distractors))
        if length > model.context_size:
            raise Refusal(f"Example {number} has {length} tokens, and the model takes {model.context_size}.")
        longest = max(longest, length)
    if longest * len(numbered) > MAX_TOKENS:
        raise Refusal(
            f"{len(numbered)} examples of up to {longest} tokens exceed the limit of {MAX_TOKENS:,} tokens a pass. "
            f"Pass n_examples={max(1, MAX_TOKENS // longest)} or fewer."
        )
    return Draft(list(numbered.values()), metric, notes)


def _given(workspace: Workspace, arguments: DefineBehavior) -> tuple[dict[int, Item], list[str]]:
    """By their numbers in the source."""
    examples, unused = (arguments.examples, []) if arguments.examples else read_examples(_path(workspace, arguments))
    notes = [f"These columns were not used: {', '.join(name[:40] for name in unused[:20])}."] if unused else []
    order = np.random.default_rng(arguments.seed).permutation(len(examples))[: arguments.n_examples]
    if len(order) > MAX_EXAMPLES:
        raise Refusal(f"There are {len(examples):,} examples, and the most is {MAX_EXAMPLES:,}. Pass `n_examples`.")
    lexicon, distinct = lexicon_of(workspace, arguments.model_id), dict[str, tuple[int, Item]]()
    for index in sorted(order.tolist()):
        item = tokenize_example(lexicon, examples[index], index + 1, arguments.spacing == "auto")
        distinct.setdefault(item.model_dump_json(), (index + 1, item))
    if repeats := len(order) - len(distinct):
        notes.append(f"{repeats} examples repeat another and were left out, as they would narrow every interval.")
    return dict(distinct.values()), notes


def _path(workspace: Workspace, arguments: DefineBehavior) -> Path:
    if (path := workspace.locate(arguments.source or "")) is None:
        raise workspace.not_found(arguments.source or "")
    return path


def load_behavior(workspace: Workspace, record: BehaviorRecord) -> Behavior:
    path = workspace.folder(record) / FILE
    try:
        return Behavior.model_validate_json(path.read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} is missing or damaged. Call define_behavior again.") from error
