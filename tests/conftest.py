import gc
import json
import os
import shutil
from functools import cache
from types import SimpleNamespace

# Before any hub client is imported: no test reaches the network.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TQDM_DISABLE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"  # The models are tiny, and the tests run in several processes.

import pytest
from huggingface_hub import constants
from hypothesis import settings
from jsonschema import Draft202012Validator

pytest.register_assert_rewrite("tests.support.agent")

from mistudio_mcp.engine import residents  # noqa: E402
from tests.support import planted  # noqa: E402
from tests.support.agent import in_process  # noqa: E402

gc.set_threshold(10_000)  # As a server does.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each server collects garbage as it stops, and would go through all that the libraries hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def schemas_checked_once():
    """Each new client checks every output schema against the meta-schema, which takes longer than most calls."""
    check = cache(lambda text, own=Draft202012Validator.check_schema: own(json.loads(text)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Draft202012Validator, "check_schema", lambda schema: check(json.dumps(schema)))
        yield


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """The planted model, its three SAEs and a corpus. Tests don't change them."""
    root = tmp_path_factory.mktemp("planted")
    planted.save_planted_model(root / "model")
    saes = [planted.save_planted_sae(root / f"sae{layer}", layer) for layer in range(3)]
    load, load_once = residents.LanguageModel, cache(residents.LanguageModel)
    with pytest.MonkeyPatch.context() as patch:  # Hundreds of servers in this process would each load the model.
        patch.setattr(
            residents, "LanguageModel", lambda at, *rest: (load_once if at == root / "model" else load)(at, *rest)
        )
        yield SimpleNamespace(
            root=root, model=root / "model", saes=saes, texts=planted.corpus(400, extra=["HUGE", "<sep>"])
        )


@pytest.fixture
def data(tmp_path):
    """A readable folder for a test's own files."""
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def agent(tmp_path, files, data):
    """A client of a server with an empty home."""
    with in_process(tmp_path / "home", data, files.root, check_schemas=True) as client:
        yield client


@pytest.fixture(scope="session")
def mined_home(tmp_path_factory, files):
    home = tmp_path_factory.mktemp("mined")
    with in_process(home, files.root) as client:
        request = client.register(files.model, files.saes, files.texts)
        capture_id = client.capture(request)
        model_id = client.call("list_assets", kind="model")["assets"][0]["id"]
        ids = {
            "model_id": model_id,
            "request": request,
            "capture_id": capture_id,
            "run_id": client.discover(capture_id),
        }
    return home, ids


@pytest.fixture
def mined(tmp_path, files, data, mined_home):
    """A client of a server on its own copy of a home in which the planted model has been mined."""
    home, ids = mined_home
    shutil.copytree(home, tmp_path / "home")
    with in_process(tmp_path / "home", data, files.root) as client:
        vars(client).update(ids, sae_ids=[layer["sae_id"] for layer in ids["request"]["layers"]])
        yield client


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Gives the folder of a repository in an offline hub cache."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def repository(name):
        root = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs" / "main").write_text(planted.COMMIT)
        return root / "snapshots" / planted.COMMIT

    return repository
