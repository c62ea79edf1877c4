"""The loopback provider refuses what the real ones do, or the tests beside this file would show little."""

import pytest

from tests.support.provider_requests import Request
from tests.support.provider_rules import objection
from tests.support.provider_search import sealed

TOOL = {"type": "web_search_20250305", "name": "web_search"}
USE = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
PAGE = {"url": "https://a.example", "encrypted_content": sealed("https://a.example")}
RESULT = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": [PAGE]}
CITING = {"type": "text", "text": "So.", "citations": [{"encrypted_index": sealed(PAGE["url"])}]}


@pytest.mark.parametrize(
    ("said", "tools", "words"),
    [
        ([USE, RESULT, CITING], [TOOL], None),
        ([USE], [TOOL], "without its result"),
        ([RESULT], [TOOL], "no server tool use"),
        ([CITING], [TOOL], "Could not find the search result"),
        ([USE, RESULT], [], "not in `tools`"),
        ([USE, RESULT | {"content": [PAGE | {"encrypted_content": "cut"}]}], [TOOL], "encrypted_content"),
        ([USE, RESULT], [TOOL | {"filters": {}}], "no field 'filters'"),
        ([USE, RESULT], [TOOL | {"allowed_domains": ["https://a.example"]}], "scheme"),
    ],
)
def test_messages_checks_the_tool_and_what_comes_back(said, tools, words):
    user = {"role": "user", "content": "Go."}
    body = {"model": "m", "max_tokens": 1, "tools": tools}
    body["messages"] = [user, {"role": "assistant", "content": said}, user]
    reason = objection(Request("messages", body, {}, 0, 0))
    assert words in reason if words else reason is None
