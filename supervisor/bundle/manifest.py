"""`plugin.json`: the one file whose faults reject the whole plugin."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from supervisor.bundle.containment import PathFailure, PathFailureCause, PluginFolder
from supervisor.bundle.diagnostics import Diagnostic, quote
from supervisor.bundle.documents import MalformedFile, parse_json
from supervisor.bundle.limits import LoadLimits

ORIGIN = "plugin.json"
SCHEMA = "https://agent-plugins.org/schemas/1.0.0/plugin.schema.json"

_VERSIONED = re.compile(r"https://agent-plugins\.org/schemas/([0-9]{1,9}(?:\.[0-9]{1,9}){0,2})\b")
_TEXT_FIELDS = ("version", "description", "homepage", "repository", "license")
_FIELDS = {"$schema", "name", "author", "keywords", "extensions", *_TEXT_FIELDS}
_AUTHOR_FIELDS = ("name", "email", "url")


@attrs.frozen
class Author:
    name: str | None = None
    email: str | None = None
    url: str | None = None


@attrs.frozen
class Manifest:
    """`extensions` holds each namespace's JSON as written: unchecked, and still untrusted."""

    name: str
    version: str | None = None
    description: str | None = None
    author: Author | None = None
    homepage: str | None = None
    repository: str | None = None
    license: str | None = None
    keywords: tuple[str, ...] = ()
    extensions: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict, hash=False)


def load_manifest(
    folder: PluginFolder, limits: LoadLimits
) -> tuple[Manifest, list[Diagnostic]] | Diagnostic:
    """Return the manifest with its warnings, or the first fatal fault."""
    data = folder.read(ORIGIN, limits.file_bytes)
    if isinstance(data, PathFailure):
        if data.cause is not PathFailureCause.MISSING:
            return data.diagnostic("5.1", "manifest-unreadable", ORIGIN)
        message = 'There is no plugin.json in the plugin folder; add one with "$schema" and "name".'
        return _fault("5.1", "manifest-missing", message)
    fields = parse_json(data, limits.nesting)
    if isinstance(fields, MalformedFile):
        return _fault("5.2", "invalid-json", f"plugin.json {fields.reason}.")
    if not isinstance(fields, dict):
        message = 'plugin.json must hold one object; write {"$schema": ..., "name": ...}.'
        return _fault("5.2", "manifest-not-an-object", message)
    fatal = (
        newer_version(fields, ORIGIN)
        or _schema_fault(fields)
        or _name_fault(fields)
        or _metadata_fault(fields)
        or _author_fault(fields.get("author", {}))
        or _namespace_fault(fields.get("extensions"))
    )
    return fatal or (_manifest(fields), _warnings(fields))


def newer_version(fields: dict[str, Any], origin: str) -> Diagnostic | None:
    """The fault of a manifest for a later specification, where editing "$schema" is no remedy."""
    schema = fields.get("$schema")
    found = _VERSIONED.match(schema) if isinstance(schema, str) else None
    if not found or tuple(map(int, found[1].split("."))) <= (1, 0, 0):
        return None
    message = (
        f"The plugin is for Agent Plugins {found[1]}, which is newer than the 1.0.0 that this"
        " plugsup supports; upgrade plugsup, or use an older release of the plugin."
    )
    return Diagnostic("5.2", "unsupported-schema-version", origin, message)


def lenient_manifest(name: str, fields: dict[str, Any]) -> Manifest:
    """Keep the metadata that has the standard's type, and drop the rest."""
    author, keywords = fields.get("author"), fields.get("keywords")
    kept = {key: fields[key] for key in _TEXT_FIELDS if isinstance(fields.get(key), str)}
    if isinstance(author := {"name": author} if isinstance(author, str) else author, dict):
        kept["author"] = {k: author[k] for k in _AUTHOR_FIELDS if isinstance(author.get(k), str)}
    if isinstance(keywords, list):
        kept["keywords"] = [word for word in keywords if isinstance(word, str)]
    return _manifest({**kept, "name": name})


def _fault(section: str, rule: str, message: str) -> Diagnostic:
    return Diagnostic(section, rule, ORIGIN, message)


def _wrong_type(field: str, wanted: str) -> Diagnostic:
    return _fault("5.2", "invalid-field-type", f"{quote(field)} has the wrong type; use {wanted}.")


def _schema_fault(fields: dict[str, Any]) -> Diagnostic | None:
    if "$schema" not in fields:
        return _fault("5.3", "required-field-missing", f'"$schema" is missing; add "{SCHEMA}".')
    if not isinstance(schema := fields["$schema"], str):
        return _wrong_type("$schema", f'the string "{SCHEMA}"')
    if schema != SCHEMA:
        message = f'"$schema" is {quote(schema)}, which is not supported; use "{SCHEMA}".'
        return _fault("5.2", "unsupported-schema-version", message)
    return None


def _name_fault(fields: dict[str, Any]) -> Diagnostic | None:
    if "name" not in fields:
        return _fault("5.3", "required-field-missing", '"name" is missing; add one like "notes".')
    if not isinstance(name := fields["name"], str):
        return _wrong_type("name", "a string")
    if not re.fullmatch(r"[a-z0-9.-]{1,64}", name):
        rule, remedy = "name-charset", 'use 1 to 64 of a-z, 0-9, "-" and "."'
    elif name != name.strip(".-"):
        rule, remedy = "name-boundary", "start and end it with a letter or digit"
    elif "--" in name or ".." in name:
        rule, remedy = "name-repetition", 'remove the doubled "-" or "."'
    else:
        return None
    return _fault("5.5", rule, f"The name {quote(name)} is not allowed; {remedy}.")


def _metadata_fault(fields: dict[str, Any]) -> Diagnostic | None:
    for field in _TEXT_FIELDS:
        if not isinstance(fields.get(field, ""), str):
            return _wrong_type(field, "a string")
    keywords = fields.get("keywords", [])
    if not isinstance(keywords, list) or not all(isinstance(word, str) for word in keywords):
        return _wrong_type("keywords", "an array of strings")
    return None


def _author_fault(author: object) -> Diagnostic | None:
    if not isinstance(author, dict):
        return _wrong_type("author", 'an object like {"name": "..."}')
    for field, value in author.items():
        if field not in _AUTHOR_FIELDS:
            message = f'"author" may only hold name, email and url; remove {quote(field)}.'
            return _fault("5.4", "author-unknown-field", message)
        if not isinstance(value, str):
            return _wrong_type(f"author.{field}", "a string")
    return None


def _namespace_fault(extensions: object) -> Diagnostic | None:
    # Section 8.1 excuses a non-object `extensions` and a namespace's contents, but not this.
    if isinstance(extensions, dict):
        for namespace, value in extensions.items():
            if not isinstance(value, dict):
                return _wrong_type(f"extensions.{namespace}", "an object")
    return None


def _warnings(fields: dict[str, Any]) -> list[Diagnostic]:
    remedy = 'is not a manifest field and is ignored; remove it, or move it under "extensions"'
    found = [
        _fault("5.2", "unknown-top-level-field", f"{quote(field)} {remedy}.")
        for field in fields
        if field not in _FIELDS
    ]
    if not isinstance(fields.get("extensions", {}), dict):
        message = '"extensions" is ignored; make it an object keyed by namespace.'
        found.insert(0, _fault("8.1", "extensions-not-an-object", message))
    return found


def _manifest(fields: dict[str, Any]) -> Manifest:
    author, extensions = fields.get("author"), fields.get("extensions")
    return Manifest(
        name=fields["name"],
        author=None if author is None else Author(**{k: _mended(v) for k, v in author.items()}),
        keywords=tuple(map(_mended, fields.get("keywords", ()))),
        extensions=extensions if isinstance(extensions, dict) else {},
        **{field: _mended(fields[field]) for field in _TEXT_FIELDS if field in fields},
    )


def _mended(text: str) -> str:
    """Metadata may only be judged by its type, so a lone surrogate is replaced, not refused."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)
