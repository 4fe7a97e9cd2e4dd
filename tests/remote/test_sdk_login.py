"""A real `plugsup login` against an independent authorization server: the SDK's own."""

import secrets
import socket
import subprocess
import threading
import time

import httpx2
import pytest
import trio
import uvicorn
from mcp.server.auth import provider
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthToken

from supervisor import open_kernel
from tests.support.client import TIMEOUT
from tests.support.workbench import eventually


class AuthorizationStorage:
    """The storage behind the SDK's endpoints. Its user allows everything."""

    def __init__(self):
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code, fields = secrets.token_hex(), params.model_dump(exclude={"state", "scopes"})
        self.codes[code] = provider.AuthorizationCode(
            code=code, scopes=[], expires_at=time.time() + 600, client_id=client.client_id, **fields
        )
        back = str(params.redirect_uri)
        return provider.construct_redirect_uri(back, code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, grant, scopes=()):
        access, refresh = secrets.token_hex(), secrets.token_hex()
        owner = {"client_id": client.client_id, "scopes": [], "resource": grant.resource}
        self.access[access] = provider.AccessToken(token=access, **owner)
        self.refresh[refresh] = provider.RefreshToken(token=refresh, **owner)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    exchange_refresh_token = exchange_authorization_code


@pytest.fixture
def site():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, records = f"127.0.0.1:{listener.getsockname()[1]}", AuthorizationStorage()
        auth = AuthSettings(
            issuer_url=f"http://{host}",
            resource_server_url=f"http://{host}/mcp",
            validate_token_resource=True,
            client_registration_options=ClientRegistrationOptions(enabled=True),
        )
        server = MCPServer("guarded", auth_server_provider=records, auth=auth)
        server.tool("greet")(lambda: "hello")
        config = uvicorn.Config(
            server.streamable_http_app(), log_config=None, timeout_graceful_shutdown=1
        )
        web = uvicorn.Server(config)
        thread = threading.Thread(target=web.run, args=[[listener]], daemon=True)
        thread.start()
        eventually(lambda: web.started)
        yield host, records
        web.should_exit = True
        thread.join()


def test_the_printed_address_leads_to_a_login_that_the_kernel_uses_and_renews(site, bench):
    host, records = site
    bench.plugin(servers={"s": {"type": "streamable-http", "url": f"http://{host}/mcp"}})
    bench.configure(p={"hosts": [host]})
    command = bench.command("login", "p/s", "--no-browser")
    login = bench.start(command, stdout=subprocess.PIPE, text=True)
    url = login.stdout.readline().strip()
    assert url.startswith(f"http://{host}/authorize?")
    assert httpx2.get(url, follow_redirects=True, trust_env=False).status_code == 200
    assert login.wait(TIMEOUT) == 0

    async def use():
        async with open_kernel() as kernel:
            assert (await kernel.call_tool("p__greet")).text == "hello"
            records.access.clear()
            assert (await kernel.call_tool("p__greet")).text == "hello"

    trio.run(use)
