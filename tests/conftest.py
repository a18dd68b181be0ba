"""Give every test, and every process it starts, a launch-ready environment and a cache of its own."""

import pytest

from tests.launch import launch_environment


@pytest.fixture(scope="session", autouse=True)
def _test_environment(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    settings = launch_environment(
        {
            "XDG_CACHE_HOME": cache,
            "HVDTRAIN_CACHE_DIR": cache / "hvdtrain",
            # A scheme that nothing can fetch, so that no test downloads by accident.
            "HVDTRAIN_CIFAR10_URL": "unset:",
        }
    )
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name, value)
        yield
