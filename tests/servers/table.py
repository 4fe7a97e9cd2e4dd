"""The servers: how each is added, what is called, and what must come of it.

A command is that of the server's README, with its version pinned and its blanks filled in. The
README's variables are given with `--env`. A `note` says where a line is anything more.
"""

import base64
import re
from dataclasses import dataclass, field

from tests.servers.effects import (
    ANSWER,
    SENT,
    TOKEN,
    Effect,
    printed,
    replied,
    requested,
    saved,
    screenshot,
)
from tests.servers.machine import HOME, PROJECT
from tests.servers.services import PASSWORD, mcp_server


@dataclass
class Release:
    """What a row pins."""

    package: str
    version: str


@dataclass
class Server:
    """One row.

    line      What follows `plugsup add NAME --grant --yes` in a shell.
    calls     Tools and their arguments, called in one session.
    replies   The mock's replies, by the start of a request's line. Text is HTML, the rest JSON.
    install   A script that needs the registries, and runs before `add`. It must run no server.
    remedy    A command that `add` prints as a further step. It is run, and counts as a failure.
    before    A script that runs before the calls.
    has_roots Whether the client offers the project as its root.
    """

    name: str
    line: str
    calls: dict[str, dict]
    effect: Effect
    replies: dict = field(default_factory=dict)
    databases: tuple[str, ...] = ()
    install: str = ""
    remedy: str = ""
    before: str = ""
    has_roots: bool = False
    note: str = ""

    @property
    def release(self):
        pinned = re.search(r"([@\w/.-]+)(?:@|==)(\d[\w.]*)", f"{self.line} {self.install}")
        return Release(*pinned.groups())


def api(name, line, calls, request, reply, token=TOKEN, **more):
    """A server that wraps a web API."""
    return Server(name, line, calls, requested(request, token), {request: reply}, **more)


# The user's files, as they are before each run.
FILES = f"""
git config --global user.name 'Ada Lovelace'
git config --global user.email ada@example.com
mkdir -p ~/elsewhere ~/.config/git ~/.aws ~/Desktop
echo '*.private' > ~/.config/git/ignore
printf '[profile work]\\nregion = us-east-1\\n' > ~/.aws/config
printf '[work]\\naws_access_key_id = {TOKEN}\\naws_secret_access_key = none\\n' > ~/.aws/credentials
find . -mindepth 1 -delete
git init --quiet
echo '<h1>{ANSWER}</h1>' > report.html
"""

REFERENCE = "npx -y @modelcontextprotocol/server-"
PAGE = f"<html><title>Shop</title><body><main><p>{ANSWER} is in stock.</p></main></body></html>"
DATABASE_URL = f"postgresql://ada:{PASSWORD}@db.example.com:5432/shop"
SOCKET_URL = "postgresql:///shop?host=/var/run/postgresql"
NEEDS_OLD_SDK = "Its README's line fails bare too; the profile adds `--with 'mcp<2'`"
TOKYO = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
CONVERTED = replied("Noon in UTC is 21:00 in Tokyo", "T21:00:00+09:00")
BROWSER_NOTE = "Bare, it wants Google Chrome; the profile names Debian's Chromium"


def postgres(name, command, how, **more):
    """A server that reads a row which `psql` has just added."""
    return Server(
        name,
        f"-- {command}",
        {"query": {"sql": "select item from orders"}},
        replied(f"It reads a new row, {how}"),
        databases=("postgres",),
        before=f"psql shop -c \"insert into orders values ('{ANSWER}')\"",
        **more,
    )


def committed(repository):
    """The calls that commit all of a repository, and their effect."""
    return {
        "before": f"cd {repository}; echo {SENT} | tee plan.txt > diary.private",
        "calls": {
            "git_add": {"repo_path": str(repository), "files": ["."]},
            "git_commit": {"repo_path": str(repository), "message": SENT},
        },
        "effect": printed(
            "The commit is the user's, and lacks a file that the global list ignores",
            f"cd {repository}; ! git ls-files | grep private && git log -1 --format='%an %ae %s'",
            f"Ada Lovelace ada@example.com {SENT}",
        ),
    }


LOCAL = [
    Server(
        "filesystem",
        f"-- {REFERENCE}filesystem@2026.8.31 ~/Desktop",
        {"write_file": {"path": f"{HOME}/Desktop/note.txt", "content": SENT}},
        printed("The file is written", "cat ~/Desktop/note.txt"),
    ),
    Server(
        "everything",
        f"-- {REFERENCE}everything@2026.8.31",
        {"get-sum": {"a": 1200, "b": 34}},
        replied("The sum is right", "1234"),
    ),
    Server(
        "thinking",
        f"-- {REFERENCE}sequential-thinking@2026.8.31",
        {
            "sequentialthinking": {
                "thought": "First",
                "thoughtNumber": 1,
                "totalThoughts": 1,
                "nextThoughtNeeded": False,
            }
        },
        replied("The thought is counted", '"thoughtHistoryLength": 1'),
    ),
    Server(
        "memory",
        f"-- {REFERENCE}memory@2026.8.31",
        {"create_entities": {"entities": [{"name": SENT, "entityType": "x", "observations": []}]}},
        printed(
            "A later process knows the entity", "plugsup call --plugin memory memory__read_graph"
        ),
    ),
    Server("time", "-- uvx mcp-server-time@2026.10.19", {"convert_time": TOKYO}, CONVERTED),
    Server(
        "git",
        "-- uvx mcp-server-git@2026.10.19 --repository ~/repo",
        install="git init --quiet ~/repo",
        **committed(HOME / "repo"),
    ),
    Server(
        "git-project",
        "-- uvx mcp-server-git@2026.10.19",
        note="With no `--repository`",
        **committed(PROJECT),
    ),
    Server(
        "sqlite",
        "-- uvx mcp-server-sqlite@2025.4.25 --db-path ~/test.db",
        {"create_table": {"query": f"CREATE TABLE {SENT} (item)"}},
        printed("The table is in `~/test.db`", "grep -ao 'CREATE TABLE [a-z0-9]*' ~/test.db"),
        note=NEEDS_OLD_SDK,
    ),
    Server(
        "markitdown",
        "-- uvx markitdown-mcp@0.0.1a8",
        {"convert_to_markdown": {"uri": f"file://{PROJECT}/report.html"}},
        replied("A file of the project is converted", f"# {ANSWER}"),
        note="By `uvx`, where its README has `pip install`",
    ),
    Server(
        "desktop-commander",
        "-- npx -y @wonderwhy-er/desktop-commander@0.2.52",
        {"start_process": {"command": f"echo {SENT} > made.txt", "timeout_ms": 20000}},
        printed("A shell command writes in the project", "cat made.txt"),
    ),
    Server(
        "serena",
        "-- uvx -p 3.13 --from serena-agent@2.1.0 serena start-mcp-server --project-from-cwd",
        {"serena_repl": {"session": "1", "code": f"s.fs.create_text_file('serena.txt', '{SENT}')"}},
        printed("A file is written in the project", "cat serena.txt"),
        remedy="plugsup prepare serena --scripts",
        note="By `uvx`, where its README has `uv tool install`. No language server is tried",
    ),
    Server(
        "node-script",
        "-- node ../server/dist/index.js ~/Desktop",
        {"read_text_file": {"path": f"{HOME}/Desktop/read.txt"}},
        replied("The file is read"),
        install="""[ -e ~/server/node_modules ] && exit; mkdir -p ~/server; cd ~/server
            npm pack @modelcontextprotocol/server-filesystem@2026.8.31
            tar xzf *.tgz --strip-components 1
            npm install --omit dev --ignore-scripts""",
        before=f"echo {ANSWER} > ~/Desktop/read.txt",
        note="As `node ../server/dist/index.js`",
    ),
    Server(
        "uv-project",
        "-- uv --directory ~/clock run mcp-server-time",
        {"convert_time": TOKYO},
        CONVERTED,
        install="""[ -e ~/clock/uv.lock ] && exit; mkdir -p ~/clock; cd ~/clock
            [ -e pyproject.toml ] || uv init --bare
            uv add --no-cache mcp-server-time==2026.10.19""",
        note="As `uv --directory ~/clock run`",
    ),
    Server(
        "pip-user",
        "-- python3 -m mcp_server_time",
        {"convert_time": TOKYO},
        CONVERTED,
        install="python3 -m pip install --user --break-system-packages mcp-server-time==2026.10.19",
        note="As `python3 -m`, after `pip install --user`",
    ),
]

DATABASES = [
    postgres(
        "postgres", f"{REFERENCE}postgres@0.6.2 {DATABASE_URL}", "with the password in its URL"
    ),
    postgres("postgres-socket", f"{REFERENCE}postgres@0.6.2 '{SOCKET_URL}'", "by the Unix socket"),
    postgres(
        "postgres-mcp",
        f"uvx -p 3.13 postgres-mcp@0.1.0 {DATABASE_URL}",
        "with the password in its URL",
        note=f"{NEEDS_OLD_SDK}. `-p 3.13` is added, as Debian 12's Python is too old for it",
    ),
    postgres(
        "postgres-mcp-socket",
        f"uvx -p 3.13 postgres-mcp@0.1.0 '{SOCKET_URL}'",
        "by the Unix socket",
        note="With the same two additions",
    ),
    Server(
        "redis",
        "-- uvx --from redis-mcp-server@0.5.1 redis-mcp-server --url redis://localhost:6379/0",
        {"set": {"key": "order", "value": SENT}},
        printed("`redis-cli` sees the key", "redis-cli get order"),
        databases=("redis",),
    ),
    Server(
        "mongodb",
        "--env MDB_MCP_CONNECTION_STRING=mongodb://localhost:27017/myDatabase"
        " -- npx -y mongodb-mcp-server@2.1.1 --readOnly",
        {
            "find": {
                "database": "local",
                "collection": "startup_log",
                "connectionId": "preconfigured",
            }
        },
        replied(
            "It reads the document in which MongoDB logged its start", '"dbPath":"/srv/scratch"'
        ),
        databases=("mongodb",),
    ),
]

BROWSERS = [
    Server(
        "playwright",
        "-- npx @playwright/mcp@0.0.86",
        {"browser_navigate": {"url": "http://localhost:3000"}, "browser_take_screenshot": {}},
        screenshot(),
        {"GET localhost:3000/": PAGE},
        note=BROWSER_NOTE,
    ),
    Server(
        "chrome-devtools",
        "-- npx -y chrome-devtools-mcp@1.13.0",
        {
            "navigate_page": {"pageId": 1, "url": "http://localhost:3000"},
            # Only a large screenshot is handed over as a file.
            "take_screenshot": {"pageId": 1, "fullPage": True},
        },
        screenshot(),
        {"GET localhost:3000/": PAGE + "".join(f"{n * 7919:x} " for n in range(20000))},
        has_roots=True,
        note=BROWSER_NOTE,
    ),
]

APIS = [
    api(
        "fetch",
        "--host shop.example.com -- uvx mcp-server-fetch@2026.10.24",
        {"fetch": {"url": "https://shop.example.com/stock"}},
        "GET shop.example.com/stock",
        PAGE,
        token="",
        note="The user names the host, as its profile says",
    ),
    Server(
        "mcp-remote",
        "-- npx mcp-remote@0.18.3 https://remote.example.com/mcp"
        f" --header 'Authorization: Bearer {TOKEN}'",
        {"ask": {}},
        requested("POST remote.example.com/mcp"),
        {"POST remote.example.com/mcp": mcp_server(ANSWER)},
        note="plugsup connects to the URL itself",
    ),
    api(
        "github",
        f"--env GITHUB_PERSONAL_ACCESS_TOKEN={TOKEN} -- {REFERENCE}github@2025.4.8",
        {"create_issue": {"owner": "ada", "repo": "engine", "title": SENT}},
        "POST api.github.com/repos/ada/engine/issues",
        {"title": ANSWER},
    ),
    api(
        "gitlab",
        f"--env GITLAB_PERSONAL_ACCESS_TOKEN={TOKEN} -- {REFERENCE}gitlab@2025.4.25",
        {"create_branch": {"project_id": "1", "branch": SENT, "ref": "main"}},
        "POST gitlab.com/api/v4/projects/1/repository/branches",
        {"name": ANSWER, "commit": {"id": "1", "web_url": "none"}},
    ),
    api(
        "zereight-gitlab",
        f"--env GITLAB_PERSONAL_ACCESS_TOKEN={TOKEN} -- npx -y @zereight/mcp-gitlab@3.5.3",
        {"get_project": {"project_id": "1"}},
        "GET gitlab.com/api/v4/projects/1",
        {"id": 1, "name": ANSWER},
    ),
    api(
        "slack",
        f"--env SLACK_BOT_TOKEN=xoxb-{TOKEN} --env SLACK_TEAM_ID=T01234567"
        f" -- {REFERENCE}slack@2025.4.25",
        {"slack_post_message": {"channel_id": "C1", "text": SENT}},
        "POST slack.com/api/chat.postMessage",
        {"ok": True, "ts": ANSWER},
    ),
    api(
        "google-maps",
        f"--env GOOGLE_MAPS_API_KEY={TOKEN} -- {REFERENCE}google-maps@0.6.2",
        {"maps_geocode": {"address": "London"}},
        "GET maps.googleapis.com/maps/api/geocode/json",
        {"status": "OK", "results": [{"geometry": {}, "formatted_address": ANSWER}]},
    ),
    api(
        "brave",
        f"--env BRAVE_API_KEY={TOKEN} -- npx -y @brave/brave-search-mcp-server@2.1.4"
        " --transport stdio",
        {"brave_web_search": {"query": SENT}},
        "GET api.search.brave.com/res/v1/web/search",
        {"web": {"results": [{"url": "https://example.com", "title": ANSWER, "description": ""}]}},
    ),
    api(
        "context7",
        f"-- npx -y @upstash/context7-mcp@4.7.1 --api-key ctx7sk-{TOKEN}",
        {"query-docs": {"libraryId": "/python-trio/trio", "query": SENT}},
        "GET context7.com/api/v2/context",
        ANSWER,
    ),
    api(
        "notion",
        f"--env NOTION_TOKEN=ntn_{TOKEN} -- npx -y @notionhq/notion-mcp-server@2.5.2",
        {"API-get-self": {}},
        "GET api.notion.com/v1/users/me",
        {"name": ANSWER},
    ),
    api(
        "firecrawl",
        f"--env FIRECRAWL_API_KEY=fc-{TOKEN} -- npx -y firecrawl-mcp@3.22.2",
        {"firecrawl_scrape": {"url": "https://example.com"}},
        "POST api.firecrawl.dev/v2/scrape",
        {"success": True, "data": {"markdown": ANSWER}},
    ),
    api(
        "figma",
        f"-- npx -y figma-developer-mcp@0.13.2 --figma-api-key={TOKEN} --stdio",
        {"get_figma_data": {"fileKey": "abc"}},
        "GET api.figma.com/v1/files/abc",
        {"name": ANSWER, "document": {"children": []}, "components": {}, "componentSets": {}},
    ),
    Server(
        "sentry",
        f"-- npx @sentry/mcp-server@0.36.0 --access-token={TOKEN}",
        {"find_organizations": {}},
        requested("GET us.sentry.io/api/0/organizations/"),
        {
            "GET sentry.io/api/0/users/me/regions/": {
                "regions": [{"name": "us", "url": "https://us.sentry.io"}]
            },
            "GET us.sentry.io/api/0/organizations/": [{"id": "1", "slug": ANSWER, "name": "Shop"}],
        },
    ),
    Server(
        "supabase",
        f"--env SUPABASE_ACCESS_TOKEN={TOKEN} -- npx -y @supabase/mcp-server-supabase@0.13.0",
        {"list_organizations": {}},
        requested("GET api.supabase.com/v1/organizations"),
        {
            "GET api.supabase.com/v1/organizations": [{"id": "1", "slug": "shop", "name": ANSWER}],
            "GET supabase.com/docs/api/graphql": {"data": {"schema": "type Query { a: String }"}},
        },
    ),
    api(
        "stripe",
        f"-- npx -y @stripe/mcp@0.3.3 --api-key=rk_test_{TOKEN}",
        {"ask": {}},
        "POST mcp.stripe.com/",
        mcp_server(ANSWER),
    ),
    api(
        "tavily",
        f"--env TAVILY_API_KEY={TOKEN} -- npx -y tavily-mcp@0.2.22",
        {"tavily_search": {"query": SENT}},
        "POST api.tavily.com/search",
        {"answer": ANSWER, "results": []},
    ),
    api(
        "exa",
        f"--env EXA_API_KEY={TOKEN} -- npx -y exa-mcp-server@3.4.1",
        {"web_search_exa": {"query": SENT}},
        "POST api.exa.ai/search",
        {"results": [{"title": ANSWER, "url": "https://example.com"}]},
    ),
    api(
        "perplexity",
        f"--env PERPLEXITY_API_KEY={TOKEN} -- npx -y @perplexity-ai/mcp-server@1.2.1",
        {"perplexity_search": {"query": SENT}},
        "POST api.perplexity.ai/search",
        {"results": [{"title": ANSWER, "url": "https://example.com"}]},
    ),
    api(
        "hubspot",
        f"--env PRIVATE_APP_ACCESS_TOKEN={TOKEN} -- npx -y @hubspot/mcp-server@0.4.0",
        {"hubspot-list-objects": {"objectType": "contacts"}},
        "GET api.hubspot.com/crm/v3/objects/contacts",
        {"results": [{"id": ANSWER}]},
    ),
    api(
        "chart",
        "-- npx -y @antv/mcp-server-chart@0.9.10",
        {"generate_pie_chart": {"data": [{"category": SENT, "value": 1}]}},
        "POST antv-studio.alipay.com/api/gpt-vis",
        {"success": True, "resultObj": ANSWER},
        token="",
    ),
    api(
        "circleci",
        f"--env CIRCLECI_TOKEN={TOKEN} -- npx -y @circleci/mcp-server-circleci@0.20.0",
        {"list_followed_projects": {"params": {}}},
        "GET circleci.com/api/private/me/followed-projects",
        {
            "items": [{"name": ANSWER, "slug": "gh/ada/engine", "vcs_type": "github"}],
            "next_page_token": None,
        },
    ),
    api(
        "postman",
        f"--env POSTMAN_API_KEY=PMAK-{TOKEN} -- npx @postman/postman-mcp-server@2.13.0",
        {"getAuthenticatedUser": {}},
        "GET api.postman.com/me",
        {"user": {"id": 1, "username": ANSWER}},
    ),
    api(
        "resend",
        f"--env RESEND_API_KEY=re_{TOKEN} -- npx -y resend-mcp@2.6.0",
        {"list-domains": {}},
        "GET api.resend.com/domains",
        {"data": [{"id": "1", "name": ANSWER}]},
    ),
    Server(
        "elevenlabs",
        f"--env ELEVENLABS_API_KEY={TOKEN} -- uvx elevenlabs-mcp@0.12.2",
        {"text_to_speech": {"text": "Hello"}},
        saved("The client can read the audio that `api.elevenlabs.io` sent", "mp3"),
        {"POST api.elevenlabs.io/v1/text-to-speech": ANSWER},
    ),
    api(
        "atlassian",
        "--env JIRA_URL=https://shop.atlassian.net --env JIRA_USERNAME=ada@example.com"
        f" --env JIRA_API_TOKEN={TOKEN} -- uvx mcp-atlassian@0.23.1",
        {"jira_get_issue": {"issue_key": "SHOP-1"}},
        "GET shop.atlassian.net/rest/api/2/issue/SHOP-1",
        {"id": "1", "key": "SHOP-1", "fields": {"summary": ANSWER}},
        token=base64.b64encode(f"ada@example.com:{TOKEN}".encode()).decode(),
    ),
    api(
        "aws-documentation",
        "--env FASTMCP_LOG_LEVEL=ERROR --env AWS_DOCUMENTATION_PARTITION=aws"
        " -- uvx awslabs.aws-documentation-mcp-server@1.2.3",
        {"read_documentation": {"url": "https://docs.aws.amazon.com/s3/index.html"}},
        "GET docs.aws.amazon.com/s3/index.html",
        PAGE,
        token="",
    ),
    api(
        "aws-iam",
        "--env AWS_PROFILE=work --env AWS_REGION=us-east-1 --env FASTMCP_LOG_LEVEL=ERROR"
        " -- uvx awslabs.iam-mcp-server@1.1.2",
        {"list_groups": {}},
        "POST iam.amazonaws.com/",
        "<ListGroupsResponse><ListGroupsResult><Groups><member>"
        f"<GroupName>{ANSWER}</GroupName><GroupId>1</GroupId><Arn>arn</Arn><Path>/</Path>"
        "<CreateDate>2020-01-01T00:00:00Z</CreateDate>"
        "</member></Groups></ListGroupsResult></ListGroupsResponse>",
    ),
]

SERVERS = {server.name: server for server in (*LOCAL, *DATABASES, *BROWSERS, *APIS)}
