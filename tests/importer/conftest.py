from tests.importer.samples import user  # noqa: F401
