"""The client's list of messages, kept in step with the events that it is sent.

A client sends its list with each request. So a turn can be told again, and only what the client lacks is sent.
"""

from collections.abc import Iterator, Sequence

from ag_ui import core as ui

from endstop.api.ag_ui.body import LEFT_OUT
from endstop.records.messages import Call, ToolResult

# The official client gives up on an event of 10 MiB.
LARGEST_SNAPSHOT = 9_000_000


class Mirror:
    def __init__(self, messages: Sequence[ui.Message]) -> None:
        self._messages: dict[str, ui.Message] = {message.id: message for message in messages}
        self._writing: str | None = None
        self._reasoning: str | None = None
        self._arguments = {
            call.id: call.function.arguments
            for message in messages
            if isinstance(message, ui.AssistantMessage)
            for call in message.tool_calls or ()
        }
        # A reply that the user has written after stays as it is. It may have been stopped, and assistant-ui would
        # drop whatever is added to it.
        last = max((at for at, message in enumerate(messages) if isinstance(message, ui.UserMessage)), default=0)
        self._past = {message.id for message in messages[:last]}

    def write(self, id: str, agent: str, offset: int, text: str) -> Iterator[ui.BaseEvent]:
        """Add the text that begins at `offset`. After a gap nothing is added, until `complete` has it all."""
        held = self._text(id)
        if id in self._past or offset > len(held) or not (new := text[len(held) - offset :]):
            return
        yield from self._stop_reasoning()
        if self._writing != id:
            self._writing = id
            yield ui.TextMessageStartEvent(message_id=id, role="assistant", name=agent)
        self._reply(id, agent).content = held + new
        yield ui.TextMessageContentEvent(message_id=id, delta=new)

    def complete(self, id: str, agent: str, text: str) -> Iterator[ui.BaseEvent]:
        if not text.startswith(self._text(id)):
            yield from self.withdraw(id)
        yield from self.write(id, agent, 0, text)
        yield from self.stop_writing()

    def reason(self, reply_id: str, offset: int, text: str) -> Iterator[ui.BaseEvent]:
        """As `write`, for the reasoning behind a reply. That is a message of its own."""
        held = self._text(id := _reasoning_id(reply_id))
        if self._past & {id, reply_id} or offset > len(held) or not (new := text[len(held) - offset :]):
            return
        if held == LEFT_OUT:  # How much the client has of it isn't known.
            return
        if self._reasoning != id:
            self._reasoning = id
            yield ui.ReasoningStartEvent(message_id=id)
            yield ui.ReasoningMessageStartEvent(message_id=id, role="reasoning")
        self._messages[id] = ui.ReasoningMessage(id=id, content=held + new)
        yield ui.ReasoningMessageContentEvent(message_id=id, delta=new)

    def complete_reasoning(self, reply_id: str, kept: str) -> Iterator[ui.BaseEvent]:
        """A client that has the reply and none of its reasoning doesn't keep that, and would put it out of order."""
        held = self._text(_reasoning_id(reply_id))
        if kept.startswith(held) and (held or reply_id not in self._messages):
            yield from self.reason(reply_id, 0, kept)
        yield from self._stop_reasoning()

    def _stop_reasoning(self) -> Iterator[ui.BaseEvent]:
        if self._reasoning:
            yield ui.ReasoningMessageEndEvent(message_id=self._reasoning)
            yield ui.ReasoningEndEvent(message_id=self._reasoning)
        self._reasoning = None

    def stop_writing(self) -> Iterator[ui.BaseEvent]:
        yield from self._stop_reasoning()
        if self._writing:
            yield ui.TextMessageEndEvent(message_id=self._writing)
        self._writing = None

    def withdraw(self, id: str, *, with_reasoning: bool = False) -> Iterator[ui.BaseEvent]:
        """The protocol can take a message back only by listing all the others."""
        yield from self.stop_writing()
        thought = _reasoning_id(id)
        ids = (thought, id) if with_reasoning and self._text(thought) else (id,)
        gone = [each for each in ids if each in self._messages and each not in self._past]
        for each in gone:
            del self._messages[each]
            yield ui.CustomEvent(name="endstop.withdrawn", value={"messageId": each})
        # The official client keeps all its reasoning if a snapshot has none, so the only one is emptied instead.
        if thought in gone and not any(each.role == "reasoning" for each in self._messages.values()):
            self._messages[thought] = ui.ReasoningMessage(id=thought, content="")
        if gone and (snapshot := self.snapshot()):
            yield snapshot

    def drop_own_results(self, prefix: str) -> Iterator[ui.BaseEvent]:
        """Take back the results that the client itself gave to the calls whose ids begin so.

        CopilotKit stores a decision as its call's result. It would show that in place of the real one.
        """
        own = [
            id
            for id, message in self._messages.items()
            if isinstance(message, ui.ToolMessage)
            and message.tool_call_id.startswith(prefix)
            and id != _result_id(message.tool_call_id)
        ]
        for id in own:
            del self._messages[id]
        if own and (snapshot := self.snapshot()):
            yield snapshot

    def snapshot(self) -> ui.MessagesSnapshotEvent | None:
        """All the client's messages. None if it would refuse so large an event, or if we lack a part of them."""
        snapshot = ui.MessagesSnapshotEvent(messages=list(self._messages.values()))
        text = snapshot.model_dump_json(by_alias=True)
        return snapshot if len(text) <= LARGEST_SNAPSHOT and LEFT_OUT not in text else None

    def call(self, reply_id: str, agent: str, id: str, call: Call) -> Iterator[ui.BaseEvent]:
        # A client that was cut off may have a call without its arguments.
        if self._arguments.get(id) in (call.arguments, LEFT_OUT):
            return
        if reply_id in self._past and id not in self._arguments:
            reply_id = f"{reply_id}-calls"
        reply = self._reply(reply_id, agent)
        others = [each for each in reply.tool_calls or () if each.id != id]
        function = ui.FunctionCall(name=call.name, arguments=call.arguments)
        reply.tool_calls = [*others, ui.ToolCall(id=id, function=function)]
        yield ui.ToolCallStartEvent(tool_call_id=id, tool_call_name=call.name, parent_message_id=reply_id)
        yield ui.ToolCallArgsEvent(tool_call_id=id, delta=call.arguments)
        yield ui.ToolCallEndEvent(tool_call_id=id)

    def result(self, call_id: str, result: ToolResult) -> Iterator[ui.BaseEvent]:
        if (id := _result_id(call_id)) in self._messages:
            return
        files = [file.model_dump(mode="json") for file in result.files]
        metadata = {"endstop": {"status": result.status, "files": files, "artifact": result.artifact}}
        self._messages[id] = ui.ToolMessage(id=id, tool_call_id=call_id, content=result.text, metadata=metadata)
        yield ui.ToolCallResultEvent(
            message_id=id, tool_call_id=call_id, content=result.text, role="tool", metadata=metadata
        )

    def _text(self, id: str) -> str:
        message = self._messages.get(id)
        return (message.content or "") if isinstance(message, ui.AssistantMessage | ui.ReasoningMessage) else ""

    def _reply(self, id: str, agent: str) -> ui.AssistantMessage:
        if not isinstance(message := self._messages.get(id), ui.AssistantMessage):
            message = self._messages[id] = ui.AssistantMessage(id=id, name=agent)
        return message


def _reasoning_id(reply_id: str) -> str:
    return f"{reply_id}-reasoning"


def _result_id(call_id: str) -> str:
    return f"{call_id}-result"
