import pytest
from scripted_host import scripted_host


@pytest.fixture(scope="module")
def host():
    with scripted_host() as host:
        yield host
