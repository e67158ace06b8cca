import pytest

from tests.router.dialects.responses.support import ADMIN_KEY, CONTEXT, STORE_BYTES
from tests.support.server import Server
from tests.support.tools import TEMPLATES, save_tool_model


@pytest.fixture(scope="package")
def host(tmp_path_factory, smol):
    """A model with random weights, behind two keys."""
    tool_model = save_tool_model(tmp_path_factory.mktemp("responses"), smol, TEMPLATES["hermes"])
    flags = ["--api-key", "none", "--admin-key", ADMIN_KEY, "--max-total-tokens", CONTEXT, "--payload-limit", 200_000]
    with Server(tool_model, *flags, "--max-response-store-memory", STORE_BYTES) as server:
        server.http.headers["authorization"] = "Bearer none"
        yield server
