"""However a stream is cut into deltas and bytes, the reply is the same."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from endstop.models import ModelError, sse
from endstop.models.chat import ChatAssembler
from endstop.models.messages_replies import MessagesAssembler
from endstop.models.responses_replies import ResponsesAssembler
from tests.models.harness import Watcher, assemble, calls_of
from tests.support.provider import Request, calls, say
from tests.support.provider_replies import FORMATS
from tests.support.quick import examples

ASSEMBLERS = pytest.mark.parametrize("assembler", [MessagesAssembler, ResponsesAssembler, ChatAssembler])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=examples(50))

texts = st.text(st.sampled_from('ab {}"\\\n\r:é\u2028\N{PACKAGE}'), max_size=20)
some_calls = st.lists(
    st.tuples(st.sampled_from(["read", "search"]), st.dictionaries(texts, texts, max_size=2)), max_size=3
)


def formatted(assembler, step):
    return FORMATS[assembler.api](Request(assembler.api, {"model": "m", "messages": []}, {}, 40, 0), step, 1)


def cut(whole, random):
    cuts = sorted(random.choices(range(len(whole) + 1), k=random.randrange(8)))
    return [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


@ASSEMBLERS
@seeded
@given(texts, some_calls, st.none() | texts, st.sampled_from(["\n", "\r\n"]), st.randoms(use_true_random=False))
def test_a_stream_gives_back_what_was_sent(assembler, text, made, thinking, newline, random):
    reply = formatted(assembler, calls(*made, text=text, thinking=thinking))
    frames = [f"data: {json.dumps(e, ensure_ascii=False)}" for e in (*reply.content(), *reply.ending())]
    body = f"{newline * 2}: keep-alive{newline}".join(frames).encode()
    decoder = sse.Decoder()
    events = [event for chunk in cut(body, random) for event in decoder.feed(chunk)] + list(decoder.close())
    got = assemble(assembler, [event for event in events if event != sse.DONE], watcher := Watcher())
    assert (got.turn.text, watcher.text, calls_of(got), got.stop) == (text, text, made, "done")


@ASSEMBLERS
@seeded
@given(texts, some_calls, st.integers(0, 20))
def test_no_beginning_of_a_stream_is_an_answer(assembler, text, made, length):
    with pytest.raises(ModelError, match="no stop reason"):
        assemble(assembler, list(formatted(assembler, calls(*made, text=text)).content())[:length])


@ASSEMBLERS
@pytest.mark.parametrize(("sent", "text"), [("a\ud83d\udce6b", "a\N{PACKAGE}b"), ("\udce6a\ud83d", "\ufffda\ufffd")])
def test_surrogates_are_joined_across_deltas_or_replaced(assembler, sent, text):
    reply = formatted(assembler, calls(("read", f'{{"a": "{sent}"}}'), text=sent, thinking=sent))
    got = assemble(assembler, [e for e in (*reply.content(), *reply.ending()) if e != sse.DONE], watcher := Watcher())
    assert (got.turn.text, watcher.text, calls_of(got)) == (text, text, [("read", {"a": text})])
    assert text in got.turn.native.model_dump_json()


@seeded
@given(
    some_calls,
    st.sampled_from(["own", "zero", "none"]),
    st.sampled_from(["own", "none"]),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_chat_calls_survive_any_mix_of_sloppy_numbering(made, indexes, ids, repeats, random):
    events = []
    for n, (name, arguments) in enumerate(made):
        for position, text in enumerate(cut(json.dumps(arguments), random)):
            heads = repeats or position == 0
            piece = {"index": {"own": n, "zero": 0, "none": None}[indexes]}
            piece |= {"id": f"id{n}" if heads and ids == "own" else None}
            piece |= {"function": {"name": name if heads else None, "arguments": text}}
            events.append({"choices": [{"delta": {"tool_calls": [piece]}}]})
    assert calls_of(assemble(ChatAssembler, [*events, {"choices": [{"finish_reason": "stop"}]}])) == made


@ASSEMBLERS
def test_an_unknown_event_is_ignored(assembler):
    reply = formatted(assembler, say("Hello."))
    events = [*reply.content(), {"type": "ping", "novel": 1}, *reply.ending()]
    assert assemble(assembler, [event for event in events if event != sse.DONE]).turn.text == "Hello."
