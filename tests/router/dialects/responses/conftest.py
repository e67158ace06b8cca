import pytest

from tests.router.dialects.responses.support import ADMIN_KEY, CONTEXT
from tests.support.server import Server
from tests.support.tools import TEMPLATES, save_tool_model


@pytest.fixture(scope="package")
def tool_model(tmp_path_factory, smol):
    return save_tool_model(tmp_path_factory.mktemp("responses"), smol, TEMPLATES["hermes"])


@pytest.fixture(scope="package")
def host(tool_model):
    """A model with random weights, behind two keys."""
    flags = ["--api-key", "none", "--admin-key", ADMIN_KEY, "--max-total-tokens", CONTEXT, "--payload-limit", 200_000]
    with Server(tool_model, *flags) as server:
        server.http.headers["authorization"] = "Bearer none"
        yield server
