from tests.daemon.conftest import daemon  # noqa: F401
