"""A server as the user typed it, for `plugsup add`."""

import re
from collections.abc import Iterable, Sequence

from attrs import evolve

from supervisor.importer.credentials import has_credential_beside_holes, looks_secret
from supervisor.importer.planner import ImportPlanner
from supervisor.importer.plugin_plan import SERVER_NAME, PluginPlan
from supervisor.importer.values import BareServer, CannotImportError
from supervisor.importer.wrapper import WrapperBuilder
from supervisor.install.changes import check_name_free
from supervisor.settings import secrets_named_in_text
from supervisor.store.grants import Grant, switch_grant
from supervisor.store.installed import GENERATED_PREFIX


def separate_credentials(
    server: BareServer, spelled: Iterable[Grant], lines: Iterable[str]
) -> tuple[BareServer, list[Grant]]:
    """A literal credential goes with the server, which moves it to the store, and is no grant."""
    if any(
        secrets_named_in_text(word) or "${WORKSPACE}" in word for word in (*server.argv, server.url)
    ):
        raise CannotImportError("Placeholders are filled in only in --env and --header")
    env, headers, grants = {}, {}, []
    for grant in spelled:
        if (
            grant.key == "env"
            and looks_secret(*grant[1:])
            and not secrets_named_in_text(grant.value)
        ):
            env[grant.entry] = grant.value
        else:
            grants.append(grant)
    for line in lines:
        header, value = map(str.strip, line.split(":", 1))
        if secrets_named_in_text(value):
            grants.append(Grant("headers", SERVER_NAME, f"{header}: {value}"))
        else:
            headers[header] = value
    templates = [grant.value for grant in grants if secrets_named_in_text(grant.value)]
    if any(
        has_credential_beside_holes(re.sub(r"\{\{cred:.*?\}\}", "\0", each)) for each in templates
    ):
        raise CannotImportError("A credential beside {{cred:NAME}} would be stored in the clear")
    return evolve(server, env=env, headers=headers), grants


def plan_added_server(
    server: BareServer, given: Sequence[Grant], adopter: ImportPlanner, public: bool
) -> PluginPlan:
    """Raises UnfitError, or InstallError if its name is taken."""
    plain = {g.entry: g.value for g in given if g.key == "env" and "{" not in g.value}
    wrapper = WrapperBuilder(adopter.config).wrap(server, public=public, granted=plain)
    adoption = adopter.plan_as(server.name, wrapper, given)
    check_name_free(server.name, GENERATED_PREFIX + adoption.label, adopter.config)
    if wrapper.is_container and switch_grant("sandbox") not in given:
        message = f"{wrapper.package} cannot be confined, since it can do all that you can"
        raise CannotImportError(f"{message}. To accept that, add --sandbox none")
    return adoption
