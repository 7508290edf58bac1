import pytest

from tests.support.lab import Lab


@pytest.fixture
def site(children, tmp_path):
    return lambda cluster, *args, **options: Lab(cluster, children, tmp_path).start(
        *args, **options
    )
