"""Running the model on one passage, with a capture's SAEs and thresholds."""

import numpy as np

from mistudio_mcp.assets.dictionaries.registered import load_sae
from mistudio_mcp.assets.models.lexicon import lexicon_of
from mistudio_mcp.assets.models.registration import load_model
from mistudio_mcp.capture.listing import readable_capture
from mistudio_mcp.capture.plan import plan_windows
from mistudio_mcp.capture.recorder import Recorder
from mistudio_mcp.engine.runner import Runner
from mistudio_mcp.errors import Refusal
from mistudio_mcp.features.schemas import Firing, PassageFeature, PassageFeatures, ReadPassage
from mistudio_mcp.jobs.job import Job
from mistudio_mcp.store.events import OUTLIER
from mistudio_mcp.store.records import ModelRecord


def read_passage(job: Job, arguments: ReadPassage) -> PassageFeatures:
    capture = readable_capture(job.workspace, arguments.capture_run_id)
    record = capture.record
    job.progress(0.1, "Loading the model.")
    model = load_model(job, job.catalog.get(ModelRecord, record.model_id))
    saes = {layer: load_sae(job, capture.sae(layer)) for layer in capture.layers}
    prefix = model.prefix(capture.sae(capture.layers[0]).prepend_bos)
    (ids,) = model.tokenize([arguments.text])
    if not ids:
        raise Refusal("`text` has no tokens. Give a word or a sentence.")
    windows = plan_windows([(0, ids)], prefix, record.window_tokens, len(ids), seed=0).windows
    recorder = Recorder(Runner(model), saes, record.layers, None, windows)
    shard = recorder.record(range(len(windows)), job.phase(0.5, 1, "Reading the passage."))

    vocabulary = lexicon_of(job.workspace, record.model_id).vocabulary
    found = []
    for layer, events in shard.events.items():
        if arguments.layer in (None, layer):
            positions = events["window"] * (record.window_tokens - len(prefix)) + events["position"]
            firings: dict[int, list[Firing]] = {}
            for event in np.argsort(-events["value"], kind="stable"):
                at, value = int(positions[event]), float(events["value"][event])
                firing = Firing(position=at, token=vocabulary[ids[at - len(prefix)]], activation=value)
                firings.setdefault(int(events["feature"][event]), []).append(firing)
            found += [
                PassageFeature(layer=layer, feature_idx=f, firings=at[: arguments.max_firings], n_firings=len(at))
                for f, at in sorted(firings.items())
            ]
    found.sort(key=lambda feature: -feature.firings[0].activation)

    (shown, page), notes = arguments.fit(found[arguments.span], len(found)), []
    if most := max((hit.n_firings for hit in shown if hit.n_firings > len(hit.firings)), default=0):
        notes.append(f"Up to {arguments.max_firings} firings of a feature are listed; max_firings={most} lists all.")
    if not prefix:
        notes.append("These SAEs run without BOS, so position 0 is the first word, as with prepend_bos=false.")
    if len(windows) > 1:
        notes.append(f"It was run in {len(windows)} windows of {record.window_tokens} tokens; positions count through.")
    if outliers := int((shard.tokens["status"] == OUTLIER).sum()):
        notes.append(f"{outliers} outlier tokens are left out, as in the capture.")
    return PassageFeatures(features=shown, note=" ".join(notes) or None, **page)
