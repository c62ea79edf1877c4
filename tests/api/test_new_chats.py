import pytest

from endstop import ConfigError
from endstop.api import Principal, create_app
from tests.api.harness import TOKEN, by_table


async def test_a_caller_is_offered_only_its_own_agents_suggestions_and_a_context_only_if_it_may_set_one(api):
    suggestions = {"desk": ["Where is my order?"], "audit": ["List the refunds."]}
    people = {"customer": Principal("cy", agents=["desk"], labels={"customer": "cy"})}
    served = api(auth=by_table(people), suggestions=suggestions, chat_context={"customer": "c7"})
    offered = await served.caller(TOKEN).ok("GET", "/v1/agents")
    assert {"desk", "audit"} <= set(offered["agents"])
    assert (offered["suggestions"], offered["chat_context"]) == (suggestions, {"customer": "c7"})
    offered = await served.caller("customer").ok("GET", "/v1/agents")
    assert offered == {"agents": ["desk"], "suggestions": {"desk": ["Where is my order?"]}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"suggestions": ["Hello."]}, "is a dict"),
        ({"suggestions": {"desk": "Hello."}}, "a list of messages"),
        ({"suggestions": {"desk": [" "]}}, "none of them empty"),
        ({"chat_context": "c7"}, "must be a dict"),
    ],
)
def test_malformed_suggestions_or_context_are_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        create_app(token=TOKEN, **options)
