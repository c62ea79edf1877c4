"""Where a model's adapter or a tool's handler writes while its step runs, and where watchers read it."""

import threading
from collections.abc import Callable, Mapping, Sequence

from endstop.models.envelopes import AnswerFinder
from endstop.models.meter import Meter
from endstop.models.omitting import LiveOmitter
from endstop.records.data import clean
from endstop.records.limits import TEXT_LIMIT
from endstop.records.usage import Usage
from endstop.tools.context import checkpoint_json
from endstop.tools.secrets import Redactor


class Output:
    """What a step has streamed so far. Only the end of a long text is kept, but offsets count from its start."""

    def __init__(self) -> None:
        self.usage = Usage()
        self.meter: Meter | None = None
        self.timeout = 0.0
        self.warnings: list[str] = []
        # The JSON of a tool's last checkpoint.
        self.checkpoint = ""
        self.on_checkpoint: Callable[[], object] = lambda: None
        # The JSON that a model is writing for the terminal `terminal`.
        self.answer: Output | None = None
        self.terminal = ""
        # The model's reasoning is kept apart, so that it never becomes a call's text or its partial output.
        self.reasoning: Output | None = None
        # Whether the text, and that answer, are drafts that the user must not be shown.
        self.text_is_draft = self.answer_is_draft = False
        # A trial's reply is for nobody.
        self.is_discarded = False
        self._omitter: LiveOmitter | None = None
        self._terminals: Sequence[str] = ()
        self._finder: AnswerFinder | None = None
        self._lock = threading.Lock()
        self._redactor, self._redacting = Redactor(), threading.RLock()
        self._parts: list[str] = []
        self._kept = self._offset = 0
        self._half_pair = ""
        # Called at each sign that the reply is coming.
        self.on_progress: Callable[[], object] = lambda: None
        # Called once the request has left, if the adapter can tell.
        self.on_sent: Callable[[], object] = lambda: None
        # Called with the headers of the response, likewise.
        self.on_headers: Callable[[Mapping[str, str]], object] = lambda headers: None
        self.on_write: Callable[[], object] = lambda: None
        self.is_watched: Callable[[], bool] = lambda: False

    @property
    def watched(self) -> bool:
        return self.is_watched()

    @property
    def length(self) -> int:
        return self._offset + self._kept

    @property
    def live_length(self) -> int:
        """The length of all that a watcher is shown: the text, the reasoning and the answer that is being written."""
        answer, reasoning = self.answer, self.reasoning
        return self.length + (answer.length if answer else 0) + (reasoning.length if reasoning else 0)

    def write(self, text: str) -> None:
        if self.is_discarded:
            self.on_progress()
            return
        with self._lock:
            # A chunk may end in half a surrogate pair. That half is held back until the other comes, because
            # joining them later would shift the offsets that watchers have already been sent.
            text = self._half_pair + str(text)
            self._half_pair = text[-1] if "\ud800" <= text[-1:] <= "\udbff" else ""
            self._parts.append(text := clean(text.removesuffix(self._half_pair)))
            self._kept += len(text)
            if self._kept > 2 * TEXT_LIMIT:
                self._offset += self._kept - TEXT_LIMIT
                self._parts, self._kept = ["".join(self._parts)[-TEXT_LIMIT:]], TEXT_LIMIT
        if self._finder:
            self._finder.feed(text)
        self.on_write()
        self.on_progress()

    def expect_answer(self, terminals: Sequence[str], *, in_envelope: bool, is_strict: bool = False) -> None:
        self._terminals, self._omitter = terminals, LiveOmitter() if is_strict else None
        self._finder = AnswerFinder(terminals, self.write_answer) if in_envelope and terminals else None

    def write_answer(self, name: str | None, text: str) -> None:
        if name and name in self._terminals:
            self.terminal, self.answer = name, self.answer or Output()
            self.answer.write(self._omitter.feed(text) if self._omitter else text)
            self.on_write()

    def write_reasoning(self, text: str) -> None:
        if not self.is_discarded:
            self.reasoning = self.reasoning or Output()
            self.reasoning.write(text)
            self.on_write()

    def save_checkpoint(self, data: object) -> None:
        self.checkpoint = checkpoint_json(data)
        self.on_checkpoint()

    def warn(self, message: str) -> None:
        self.warnings.append(message)

    def write_redacted(self, text: str) -> None:
        with self._redacting:
            self.write(self._redactor.feed(str(text)))

    def attach(self, meter: Meter) -> None:
        self.meter = meter

    def count(self, usage: Usage) -> None:
        self.usage = usage
        self.on_progress()

    def tail(self, length: int) -> tuple[int, str]:
        """The last `length` characters, and where they begin."""
        with self._lock:
            self._parts = ["".join(self._parts)]
            text = self._parts[0][-length:]
            return self._offset + self._kept - len(text), text

    @property
    def text(self) -> str:
        offset, text = self.tail(2 * TEXT_LIMIT)
        text += self._redactor.held
        return f"[... {offset} characters left out ...]\n{text}" if offset else text
