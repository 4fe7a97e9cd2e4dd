"""A plugin with `projects` is offered in those folders, and nowhere else."""

from tests.support.workbench import write

OFFERS = {
    "capabilities": {"tools": {}, "prompts": {}, "resources": {}},
    "on": {
        "prompts/list": "result = {'prompts': [{'name': 'hello'}]}",
        "resources/list": "result = {'resources': [{'uri': 'demo://a', 'name': 'a'}]}",
        "resources/templates/list": "result = {'resourceTemplates': []}",
        "resources/read": "result = {'contents': [{'uri': 'demo://a', 'text': 'private'}]}",
    },
}


def test_only_a_client_in_the_project_sees_the_plugin_or_reaches_it(bench):
    inside = write(bench.folder / "shop/src/file", "").parent
    beside = write(bench.folder / "shop-2/file", "").parent
    root = bench.plugin(**OFFERS)
    bench.configure(f"[plugins.p]\npath = '{root}'\nprojects = ['{inside.parent}']")

    def seen(client):
        lists = [client.ask(f"{kind}/list")["result"][kind] for kind in ("prompts", "resources")]
        read = client.ask("resources/read", uri="demo://a")
        return client.names(), list(map(len, lists)), "private" in str(read)

    assert seen(bench.serve(cwd=inside)) == (["p__run"], [1, 1], True)
    outsider = bench.serve(cwd=beside)
    assert seen(outsider) == ([], [0, 0], False)
    assert "for other projects" in str(outsider.ask("tools/call", name="p__run", arguments={}))
    assert not bench.received("tools/call")
    assert bench.serve(root, cwd=beside).names() == ["p__run"]
