"""The names under which tools are published."""

import re

from hypothesis import given
from hypothesis import strategies as st

from supervisor.kernel.model.names import could_name, prefix_of, tool_name

plugins = st.from_regex(r"[ab]{1,30}([.-][ab]{1,30})?", fullmatch=True)
words = st.text("ab_.-é", min_size=1, max_size=5) | st.text(min_size=1, max_size=80)


def test_plain_names_are_left_readable():
    assert tool_name(prefix_of("acme.tools", None, None), "search") == "acme_tools__search"
    assert tool_name(prefix_of("acme", "db", None), "get-row") == "acme__db__get-row"
    assert tool_name(prefix_of("acme", "db", "x"), "get") == "x__db__get"
    assert tool_name(prefix_of("acme", "db", ""), "get") == "get"


def test_altered_names_are_the_same_in_every_release():
    assert tool_name("p__", "a.b") == "p__a_b_33a62a35"
    assert (
        tool_name("p" * 60 + "__", "search") == "pppppppppppppppppppppppppppppppppp_search_5944d4d6"
    )


@given(plugins, st.none() | words, words)
def test_every_name_is_legal_and_leads_back_to_its_child(plugin, server, tool):
    prefix = prefix_of(plugin, server, None)
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,50}", tool_name(prefix, tool))
    assert could_name(prefix, tool_name(prefix, tool))


@given(st.sets(st.tuples(plugins, words, words), max_size=30))
def test_different_tools_get_different_names(tools):
    tools |= {("a", "a", "b__c"), ("a", "a__b", "c"), ("a", "a_", "b"), ("a", "a", "_b")}
    names = {tool_name(prefix_of(plugin, server, None), tool) for plugin, server, tool in tools}
    assert len(names) == len(tools)
