import os

import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.hub import Hub
from tokenloom_launcher.downloads import hub as hub_module


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """This process's client, and that of its children, talk to it. It serves the test module's `folder`."""
    with Hub(folder, tmp_path / "cache") as hub:
        monkeypatch.setattr(os, "environ", os.environ | hub.env)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.env["HF_HUB_CACHE"])
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(hub_module, "RETRY_DELAYS_S", (0, 0))
        yield hub
