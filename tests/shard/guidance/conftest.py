import pytest

from tests.support.arguments import Vocabulary


@pytest.fixture(scope="session")
def vocabulary(tmp_path_factory, smol):
    return Vocabulary(tmp_path_factory.mktemp("vocabulary"), smol)
