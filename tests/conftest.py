import os
import sys
from threading import Thread

import pytest
import torch
from hypothesis import HealthCheck, settings

from litpost.cli import main
from litpost.cluster import signals
from tests.hub import Hub
from tests.tiny import tiny_model, tiny_tokenizer

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)  # Tiny models only lose by more.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_seed_and_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("LITPOST_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def hub(monkeypatch):
    with Hub() as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def litpost(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["litpost", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", [*sys.path])
        main()

    yield run
    signals.stop_listening()
