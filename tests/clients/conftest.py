from tests.clients.samples import user  # noqa: F401
