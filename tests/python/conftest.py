import pytest
import ranks


@pytest.fixture(autouse=True, scope="session")
def _rank_processes():
    yield
    ranks.close_pools()
