"""Bad input gets a clear tool error before anything is queued, and loses nothing."""

import os
from pathlib import Path

import pytest

from mistudio_mcp.settings import Settings
from tests.support import planted
from tests.support.agent import in_process


def test_bad_calls_are_refused_and_change_nothing(mined, files, data):
    narrow = data / "narrow"
    planted.make_sae("standard", 10, 20, "blocks.0.hook_resid_post").save_model(narrow)
    same_site = planted.save_planted_sae(data / "pre", 0, hook_name="blocks.1.hook_resid_pre")
    twin = mined.job("register_sae", model_id=mined.model_id, source=str(same_site))["sae_id"]
    (data / "empty.txt").write_text("\n \n")
    run, capture, first = {"run_id": mined.run_id}, {"capture_run_id": mined.capture_id}, mined.sae_ids[0]
    training = {"model_id": mined.model_id, "dataset_id": mined.request["dataset_id"]}
    cases = [
        ("no_such_tool", {}, "mistudio_howto"),
        ("mistudio_howto", {"topic": "../README"}, "overview"),
        ("get_task_status", {"task_id": "x"}, "get_task_status()"),
        ("cancel_task", {"task_id": "x"}, "no task 'x'"),
        ("delete_asset", {"id": "../.."}, "list_assets()"),
        ("list_assets", {"kind": "published_sae"}, "model_id"),
        ("register_model", {"source": str(data)}, "config.json"),
        ("register_model", {"source": "a\0b"}, "`source`"),
        ("register_sae", {"model_id": "x", "source": str(narrow)}, 'list_assets(kind="model")'),
        ("register_sae", {"model_id": mined.model_id, "source": str(narrow)}, "width of 10"),
        ("register_dataset", {"source": str(data / "empty.txt")}, "empty"),
        ("register_dataset", {"texts": []}, "empty"),
        ("register_dataset", {"texts": ["", " "]}, "empty"),
        ("register_dataset", {}, "exactly one"),
        ("register_dataset", {"source": "folder/missing.txt"}, "no file"),
        ("train_sae", {**training, "layers": [3]}, "no layer 3"),
        ("train_sae", {**training, "layers": [0], "n_features": 8, "k": 8}, "below n_features"),
        ("start_circuit_capture", mined.request | {"layers": [{"sae_id": first}, {"sae_id": twin}]}, "one site"),
        ("start_circuit_capture", mined.request | {"layers": [{"sae_id": first, "layer": 1}]}, "not layer 1"),
        ("start_circuit_capture", mined.request | {"layers": [{"sae_id": first, "lyer": 1}]}, "layers.0.lyer"),
        ("start_circuit_capture", mined.request | {"attention_capture": {"heads": [2]}}, "no head 2"),
        ("start_circuit_capture", mined.request | {"epsilon": True}, "`epsilon`"),
        ("start_circuit_capture", mined.request | {"epsilon": "NaN"}, "`epsilon`"),
        ("run_circuit_discovery", {"capture_run_id": mined.run_id}, "the id of a run"),
        ("run_circuit_discovery", {**capture, "smin": 5}, "Unknown argument `smin`"),
        ("run_circuit_discovery", {**capture, "mode": "seeded"}, "seed_refs"),
        ("run_circuit_discovery", {**capture, "mode": "seeded", "seed_refs": [{"layer": 0, "feature_idx": 99}]}, "99"),
        ("run_circuit_discovery", {**capture, "wait_seconds": 46}, "45"),
        ("get_discovery_results", {**run, "ordering": "attr"}, "run_attribution_pass"),
        ("get_discovery_results", {**run, "involving": {"layer": 7, "feature_idx": 0}}, "no layer 7"),
        ("run_attribution_pass", {}, "`run_id`"),
        ("validate_circuit_edges", {**run, "ordering": "attr"}, "run_attribution_pass"),
        ("validate_circuit_edges", {**run, "ordering": "both"}, "run_attribution_pass"),
        ("validate_circuit_edges", {**run, "null_samples": 18}, "19"),
        ("validate_circuit_edges", {**run, "candidate_keys": [[0, 20, 1, 21]]}, "[0, 20, 1, 21]"),
        ("validate_circuit_edges", {**run, "rung": 2}, "Unknown argument `rung`"),
        ("get_validation_manifest", {"manifest_id": "x"}, "list_validation_manifests()"),
        ("list_validation_manifests", {"discovery_run_id": "x"}, "get_discovery_results()"),
        ("reproduce_validation", {"manifest_id": "x"}, "no manifest"),
    ]
    catalog = mined.executor.workspace.catalog
    before = list(catalog.db.conn.iterdump())
    for tool, arguments, expected in cases:
        assert expected in mined.refusal(tool, **arguments), (tool, arguments)
    assert list(catalog.db.conn.iterdump()) == before


def test_no_path_leaves_the_readable_folders(mined, files, data, tmp_path, monkeypatch):
    secret = tmp_path / "data-private" / "secret.txt"
    secret.parent.mkdir()
    secret.write_text("secret")
    (data / "links").mkdir()
    (data / "links" / "link.txt").symlink_to(secret)
    (data / ".env.txt").write_text("secret")
    monkeypatch.chdir(tmp_path)
    outside = [
        secret,
        data / ".." / "data-private",
        "../data-private/secret.txt",
        data / "links",
        "data-private/secret.txt",
    ]
    for source in [*outside, data / "links" / "link.txt", secret.with_name("absent.txt")]:
        assert "outside" in mined.refusal("register_dataset", source=str(source))
    assert "hidden" in mined.refusal("register_dataset", source=str(data / ".env.txt"))

    sae = planted.save_planted_sae(secret.parent / "sae", 0)
    assert "outside" in mined.refusal("register_sae", model_id=mined.model_id, source=str(data), sae_name=str(sae))
    (data / "model").mkdir()
    (data / "model" / "config.json").symlink_to(secret)
    (data / "model" / "model.safetensors").touch()
    assert "outside" in mined.refusal("register_model", source=str(data / "model"))

    (mined.executor.workspace.inbox / "note.txt").write_text("welcome")
    assert mined.job("register_dataset", source="note.txt")["preview"] == ["welcome"]


def test_the_working_folder_is_readable_over_stdio_alone_unless_it_is_wide(tmp_path, monkeypatch):
    monkeypatch.delenv("MISTUDIO_ALLOW_DIRS", raising=False)
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "user")
    project = tmp_path / "user" / "project"
    project.mkdir(parents=True)
    inbox = tmp_path / "inbox"
    for working, expected in [(project, [project, inbox]), (project.parent, [inbox]), (tmp_path.anchor, [inbox])]:
        monkeypatch.chdir(working)
        assert Settings(home=tmp_path).readable_folders("stdio") == expected
        assert Settings(home=tmp_path).readable_folders("http") == [inbox]
    monkeypatch.setenv("MISTUDIO_ALLOW_DIRS", f"{project}{os.pathsep}{project.parent}")
    assert Settings(home=tmp_path).readable_folders("http") == [project, project.parent, inbox]


@pytest.mark.parametrize("device", ["quantum", "cuda:99"])
def test_an_unusable_device_is_named(tmp_path, files, device):
    with in_process(tmp_path, files.root, device=device) as agent:
        assert "MISTUDIO_DEVICE" in agent.failure("register_model", source=str(files.model))
