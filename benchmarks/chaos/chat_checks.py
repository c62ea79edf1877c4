"""The promises of a conversation, each checked by the provider's log against what the senders were told.

No chat here is ever compacted, so each request holds every message that the model has had so far.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from benchmarks.chaos import rate_limit, wrong_key
from benchmarks.chaos.agents import Report
from benchmarks.chaos.chat_model import chat_of, messages_in
from benchmarks.chaos.chat_plan import TOO_LATE
from benchmarks.chaos.chatters import Chatters
from benchmarks.support.tool_log import Line
from tests.support.provider import Request
from tests.support.provider_rules import objection


@dataclass
class Chat:
    """All that is known of one chat from outside."""

    chatters: Chatters
    requests: list[Request]
    log: list[Line]

    @cached_property
    def readings(self) -> list[list[str]]:
        """The ids of the messages in each request, but for those that a result says were set aside."""
        return [[id for id in messages_in(request) if id not in self.set_aside] for request in self.requests]

    @cached_property
    def set_aside(self) -> set[str]:
        """A message may be set aside only if the provider refused a request that held it. Its turn may go on."""
        results = (result for sent in self.chatters.sent.values() for result in sent.results)
        return {id for result in results for id in result.set_aside} & self.chatters.heard.refused

    @cached_property
    def fullest(self) -> list[str]:
        """Not the last: a worker that wakes may send a request that it took before it froze."""
        return max(reversed(self.readings), key=len, default=[])


def gather(everyone: Sequence[Chatters], requests: Sequence[Request], log: Sequence[Line]) -> list[Chat]:
    sent: defaultdict[str | None, list[Request]] = defaultdict(list)
    for request in requests:
        sent[chat_of(request)].append(request)
    return [
        Chat(each, sent[each.plan.id], [line for line in log if line.ticket.startswith(f"{each.plan.id}#")])
        for each in everyone
    ]


def arrived(chat: Chat) -> Iterator[str]:
    for id, sent in chat.chatters.sent.items() if chat.chatters.has_ended else ():
        if sent.was_accepted and id not in (*chat.fullest, *chat.set_aside):
            yield f"{id} was accepted, and the model was left with {chat.fullest}."


def arrived_once(chat: Chat) -> Iterator[str]:
    for id in sorted({id for ids in chat.readings for id, count in Counter(ids).items() if count > 1}):
        yield f"{id} was in one request more than once."


def kept_order(chat: Chat) -> Iterator[str]:
    # This covers each sender's own order, since a sender waits for one message to be accepted before the next.
    sent = chat.chatters.sent
    for first, second in combinations((id for id in chat.fullest if id in sent), 2):
        if sent[second].accepted_at < sent[first].first_sent_at:
            yield f"{second} was accepted before {first} was sent, and the model read it after."


def kept_one_order(chat: Chat) -> Iterator[str]:
    if ids := next((ids for ids in chat.readings if ids != chat.fullest[: len(ids)]), None):
        yield f"One request held {ids}, and another {chat.fullest}."


def kept_out_refused(chat: Chat) -> Iterator[str]:
    for id, sent in chat.chatters.sent.items():
        if sent.was_refused and any(id in ids for ids in chat.readings):
            yield f"{id} was refused, and the model read it."
        if id == TOO_LATE and sent.was_accepted:
            yield "A message was accepted after the chat was closed."


def turns_ended_typed(chat: Chat) -> Iterator[str]:
    chatters = chat.chatters
    if chatters.fault:
        yield f"A client raised {chatters.fault}"
    lines = [line for lines in chatters.plan.senders for line in lines]
    for id, sent in chatters.sent.items():
        if len({(each.ending, repr(each.parsed)) for each in sent.results}) > 1:
            yield f"The two senders of {id} were told of different endings."
        for result in sent.results[:1]:
            if error := result.error:
                # Only an interruption that wasn't already in the chat when this was sent can cancel it.
                interrupters = (chatters.sent.get(line.id) for line in lines if line.when_busy == "interrupt")
                asked = any(
                    each and each is not sent and each.accepted_at > sent.first_sent_at for each in interrupters
                )
                unasked = error.category == "cancelled" and not asked
                if unasked or result.terminal or error.category in ("internal_error", "invalid_config", "terminated"):
                    yield f"The turn of {id} ended with {error.category}: {error.message}"
            elif not isinstance(result.parsed, Report):
                yield f"The answer to {id} is {result.parsed!r}."
            elif id not in (*chatters.heard.answers.get(result.parsed.ticket, ()), *chat.set_aside):
                yield f"The answer to {id}, {result.parsed.ticket!r}, is no sound reply to a request that held it."


def did_not_hang(chat: Chat) -> Iterator[str]:
    if not chat.chatters.has_ended and not chat.chatters.fault:
        unanswered = [id for id, sent in chat.chatters.sent.items() if not sent.results and not sent.was_refused]
        yield f"It had not ended, after {len(chat.requests)} requests. Unanswered: {unanswered}."


def charged_once(chat: Chat) -> Iterator[str]:
    starts = Counter(line.ticket for line in chat.log if (line.event, line.tool) == ("started", "charge"))
    yield from (f"charge {ticket} started {count} times." for ticket, count in starts.items() if count > 1)


def spoke_validly(chat: Chat) -> Iterator[str]:
    # The model counts only the requests that the provider let through.
    if len(chat.requests) > chat.chatters.heard.requests:
        yield from filter(None, map(objection, chat.requests))


def outlasted_rate_limit(chat: Chat) -> Iterator[str]:
    return rate_limit.ended_none(sent.results[0] for sent in chat.chatters.sent.values() if sent.results)


Check = Callable[[Chat], Iterator[str]]

CHECKS: dict[str, tuple[str, Check]] = {
    "arrived": ("every message that a chat accepted reached the model", arrived),
    "doubled": ("none reached it twice", arrived_once),
    "order": ("none overtook one that was accepted before it was sent", kept_order),
    "stable": ("their order never changed between requests", kept_one_order),
    "refused": ("no refused message reached the model", kept_out_refused),
    "turns": ("every turn ended typed, and each answer followed its message", turns_ended_typed),
}
# Promises that runs make too, by their names there.
SHARED: dict[str, Check] = {
    "hung": did_not_hang,
    "once": charged_once,
    "conversation": spoke_validly,
    "limit": outlasted_rate_limit,
    "keys": lambda chat: wrong_key.ended_none(
        each for sent in chat.chatters.sent.values() for each in sent.results[:1]
    ),
}
