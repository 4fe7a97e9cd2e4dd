"""The pure parts: JSON with comments, and telling credentials from other words."""

import itertools
import json

import pytest

from supervisor.importer import jsonc
from supervisor.importer.credentials import (
    find_credential_argument,
    looks_secret,
    url_has_credential,
)
from tests.importer.samples import TOKEN


def test_comments_and_trailing_commas_are_read_and_strings_are_left_alone():
    text = '// top\n{"a": "http://x/*y*/,]", /* "b": 1, */ "c": [1, 2, // two\n],}'
    assert jsonc.loads(text) == {"a": "http://x/*y*/,]", "c": [1, 2]}


@pytest.mark.parametrize("gap", ["", "\r\n  ", " /* keep */ ", " // keep\n"])
def test_any_members_can_be_replaced_in_any_layout(gap):
    for trailing, new, size in itertools.product(("", ","), ({}, {"n": [1]}), (1, 2, 3)):
        for gone in itertools.combinations("abc", size):
            members = f"{gap},".join(f'{gap}"{key}": {{"x": "}},"}}' for key in "abc")
            text = f'{{"t": {{{members}{trailing}{gap}}}, "z": 1}}'
            edited = jsonc.replace(text, ["t"], gone, new)
            kept = {key: {"x": "},"} for key in "abc" if key not in gone}
            # A file that was strict JSON stays so.
            read = jsonc.loads if trailing or "keep" in gap else json.loads
            assert read(edited) == {"t": new | kept, "z": 1}
            assert edited.count("keep") == text.count("keep")


@pytest.mark.parametrize(
    "text", ["", "// keep", "{}", '{"t": null}', '{\r\n "t": {/* keep */}}', '{"t": {"u": {}},}']
)
def test_a_missing_or_empty_table_is_made(text):
    edited = jsonc.replace(text, ["t", "u"], [], {"n": 1})
    assert jsonc.loads(edited) == {"t": {"u": {"n": 1}}}
    assert edited.count("keep") == text.count("keep")


def test_credentials_are_told_from_settings():
    for name, value in {
        "GITHUB_PAT": "x",
        "apiKey": "hunter2",
        "DB_PW": "x",
        "PGPASSWORD": "12345",
        "AWS_SECRET_ACCESS_KEY": "/Jal/rXUt+nFEMI",
        "ANY": TOKEN,
        "DATABASE_URL": "postgres://me:p%40ss@db/x",
        "CONNECTION": "Server=db;User Id=me;Password=hunter2;",
        "OPENAPI_MCP_HEADERS": '{"Authorization": "Bearer ntn_1", "Version": "2"}',
        "WEBHOOK": "https://hooks.example.com/T0/aB3dE5gH7jK9mN1pQ3sT5vX7",
        "X-Id": "0123456789abcdef0123456789abcdef",
    }.items():
        assert looks_secret(name, value), name
    for name, value in {
        "TOKEN_FILE": "token.json",
        "GOOGLE_APPLICATION_CREDENTIALS": "/home/me/key.json",
        "MAX_TOKENS": "4096",
        "AUTH_MODE": "oauth",
        "USE_AUTH": "true",
        "KEYBOARD": "us",
        "BASE_URL": "https://api.example.com:8443/v1?format=json",
        "MODEL": "text-embedding-3-small",
    }.items():
        assert not looks_secret(name, value), name


def test_credentials_are_found_in_arguments_and_urls():
    for words in (
        ["--api-key", "hunter2"],
        ["--token=hunter2"],
        [TOKEN],
        ["postgresql://me:hunter2@db/x"],
        ["--config", '{"apiKey":"hunter2"}'],
        ["-c", "serve --password hunter2 | tee"],
        ["--header", "Authorization: Bearer hunter2"],
        ["https://example.com/mcp?api_key=hunter2"],
        ["aB3dE5gH7jK9mN1pQ3sT5vX7"],
        ["--account", "123e4567-e89b-42d3-a456-426614174000"],
        ["--pw", "hunter2"],
    ):
        assert find_credential_argument(["server", *words]) == len(words), words
    harmless = [
        *("-y", "@modelcontextprotocol/server-sequential-thinking@2025.7.1", "sk-learn-mcp-server"),
        *("awslabs.s3-tables-mcp-server@latest", "--token-file", "t.json", "--no-auth", "x"),
        *("git+https://example.com/a/b@" + "0a" * 20, "image@sha256:" + "0a" * 32),
        *("postgresql://db:5432/x", "/tmp/aB3dE5gH7jK9mN1pQ3sT5vX7/docs", "GITHUB_TOKEN"),
    ]
    assert find_credential_argument(harmless) is None
    assert url_has_credential("https://example.com/s/aB3dE5gH7jK9mN1pQ3sT5vX7/mcp")
    assert not url_has_credential(
        "https://example.com/v1/mcp?read_only=true&features=docs,database"
    )
