"""Every tool on seeded inputs drawn from its own schema, with real ids among them. FUZZ_SEED draws others."""

import os
import random
from collections import Counter

from tests.support.agent import Refused
from tests.support.pipeline import run_every_job

CALLS_PER_TOOL = 14
TEXTS = [
    "",
    " ",
    "w0a w1b",
    "w2c",
    "../..",
    "\0",
    "é" * 300,
    "'; DROP TABLE records; --",
    "{{7*7}}",
    "<sep>",
    "a/b",
    "-1",
    "%s",
]
ODD = [None, True, -1, 0, 2**63, 1e308, 1e-320, "NaN", [], {}, [[]], "\ufffe"]
LAST = ("delete_circuit", "delete_asset")


class Inputs:
    def __init__(self, known, seed):
        self.known, self.rng = known, random.Random(seed)

    def value(self, name, schema):
        rng = self.rng
        if rng.random() < 0.03:
            return rng.choice(ODD)
        if name in self.known and rng.random() < 0.9:
            return rng.choice(self.known[name])
        if "anyOf" in schema:
            return self.value("", rng.choice(schema["anyOf"]))
        if "enum" in schema:
            return rng.choice(schema["enum"])
        return getattr(self, schema["type"])(schema)

    def object(self, schema):
        fields = schema.get("properties", {})
        return {
            name: self.value(name, field)
            for name, field in fields.items()
            if name in schema.get("required", []) or self.rng.random() < (0.6 if name in self.known else 0.25)
        }

    def array(self, schema):
        return [self.value("", schema["items"]) for _ in range(max(schema.get("minItems", 0), self.rng.randrange(4)))]

    def integer(self, schema):
        low = schema.get("minimum", 0)
        return self.rng.choice([low, low, low + 1, low + 2, low + 7, schema.get("maximum", 2**31 - 1)])

    def number(self, schema):
        return self.rng.choice([schema.get("minimum", 1e-300), schema.get("maximum", 1e6), 0.3, 1])

    def boolean(self, _schema):
        return self.rng.random() < 0.5

    def string(self, _schema):
        return self.rng.choice(TEXTS)


def test_no_input_crashes_hangs_or_gets_an_empty_error(agent, files):
    ids = run_every_job(agent, files, agent.job)
    feature = f"feature:{ids['sae_id']}"
    known = {name: [value] for name, value in ids.items()} | {
        "manifest_id": [manifest["id"] for manifest in agent.call("list_validation_manifests")["manifests"]],
        "task_id": [task["task_id"] for task in agent.call("get_task_status")["tasks"]],
        "id": list(ids.values()),
        "name": ["A name", "\u202e<b>$x$"],
        "source": [str(files.model), str(files.saes[2]), str(files.root)],
        "layer": [0, 0, 1],
        "feature_idx": [0, 3, 55],
        "components": [
            ["mlp:0"],
            [f"{feature}:0@-1", f"{feature}:55", "head:1.0", ["mlp:1", "mlp:2@0"]],
            [f"{feature}:0"],
        ],
        "instruments": [["head:0.0"], ["head:0.0", "head:0.1"]],
        "examples": [
            [{"prompt": "w0a", "answer": "w0a"}],
            [{"prompt": "<bos>", "answer": "<sep>", "distractor": "w1a w2a", "counterfactual": "w1a w1a"}],
        ],
        "artifact": [{"kind": "circuit", "circuit_id": ids["circuit_id"]}],
        "max_tokens": [1, 2, 30, 600],
        "judge_model": [str(files.model)],
    }
    inputs, outcomes = Inputs(known, int(os.environ.get("FUZZ_SEED", "0"))), Counter()
    for tool in sorted(agent.tools(), key=lambda tool: tool.name in LAST):
        for _ in range(CALLS_PER_TOOL):
            arguments = inputs.object(tool.input_schema)
            if "wait_seconds" in tool.input_schema["properties"]:
                arguments["wait_seconds"] = 1.5
            print(tool.name, arguments)
            try:
                result = agent.call(tool.name, **arguments)
            except Refused as refusal:
                result = {"status": "refused", "error": str(refusal)}
            if result.get("status") in ("queued", "running"):
                result = agent.call("cancel_task", task_id=result["task_id"])
            if result.get("status") in ("refused", "failed"):
                assert len(result["error"]) > 20
                assert "Unexpected" not in result["error"]
            outcomes[result.get("status", "answered")] += 1
    print(outcomes)
    assert outcomes["completed"] + outcomes["answered"] > 150
    assert agent.job("register_dataset", texts=["The queue still moves."])["n_documents"] == 1
