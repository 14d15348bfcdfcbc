import huggingface_hub.constants
import pytest
import torch
from hypothesis import settings

import sealfed

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# The models here are tiny, and threads only slow them down.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def offline_unless_marked(request, monkeypatch):
    """A test that needs the Hub fails without its marker, unless the download is cached."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def key():
    return sealfed.SecretKey.generate()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    import tiny

    return tiny.save(tmp_path_factory.mktemp("llama"))
