import pytest

import graphrun
from tests.library.support import lookup_model


@pytest.fixture(scope="session")
def lookup(tmp_path_factory):
    """A folder with the default CPU levels, which no test changes."""
    folder = tmp_path_factory.mktemp("libraries") / "lookup"
    graphrun.compile(lookup_model(), folder, dims={"length": (0, 300)})
    return folder
