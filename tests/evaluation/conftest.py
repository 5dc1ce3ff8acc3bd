from contextlib import chdir

import pytest
from classifiers import tickets, train


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("classifier")):
        train(tickets(range(30)), system_prompt="Sort.")
    return folder / "run"
