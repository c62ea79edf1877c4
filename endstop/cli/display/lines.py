"""A run's events as lines for a person to read."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, assert_never

from pydantic_core import to_jsonable_python
from rich.console import Console
from rich.text import Text

from endstop.cli.display.output import brief, exact, text
from endstop.records import events as on
from endstop.records.errors import AgentError
from endstop.records.files import PDF, TEXT, FileRef, as_given, without_labels
from endstop.records.findings import Citation, ProviderCall, unplaced
from endstop.records.messages import Call
from endstop.records.result import AgentResult, OpenWait, Pending
from endstop.records.usage import Usage

INDENT = 5
# The journal has every text whole, and `endstop show --json` prints it.
MOST_LINES = 12
MOST_CHARACTERS = 1_500
MOST_REASONING = 200

PROBLEMS = {
    "invalid_answer": "The answer isn't valid.",
    "ambiguous": "It answered and called tools at once.",
    "no_answer": "It gave no answer.",
    "truncated": "The output limit cut it off.",
    "refused": "It refused.",
}


class Line(NamedTuple):
    """`body`, with `margin` to the left of its first row. On a terminal, `one_row` cuts it short."""

    margin: Text
    body: Text
    one_row: bool = False


BLANK = Line(Text(), Text())


def marked(mark: str, style: str, *parts: Text, one_row: bool = False) -> Line:
    """A line within a round."""
    return Line(text(f"{' ' * INDENT}{mark} ", style), Text("  ").join(filter(None, parts)), one_row)


def numbered(step: int, body: Text) -> Line:
    """The line that opens a round, with the number of its model call."""
    return Line(text(f"{step:>{INDENT - 2}}  ", "bold blue"), body)


def reasoned(words: str, *, one_row: bool = False) -> Line:
    """Reasoning has a mark as well as a style, since a pipe shows no style."""
    return marked("∴", "dim", text(words.strip(), "dim italic"), one_row=one_row)


def indented(body: Text) -> Line:
    return Line(Text(" " * INDENT), body)


def rows(console: Console, line: Line) -> Iterator[Text]:
    """A terminal gets rows that fit it. A pipe gets long ones, which are better for grep."""
    width = max(10, console.width - line.margin.cell_len)
    if not console.is_terminal:
        parts = list(line.body.split(allow_blank=True))
    elif line.one_row:
        parts = list(line.body.wrap(console, width, overflow="ellipsis", no_wrap=True))
    else:
        parts = list(line.body.wrap(console, width, overflow="fold"))
    for number, part in enumerate(parts):
        row = Text.assemble(" " * line.margin.cell_len if number else line.margin, part)
        row.rstrip()
        yield row


def print_lines(console: Console, lines: Iterable[Line]) -> None:
    if printed := [row for line in lines for row in rows(console, line)]:
        console.print(Text("\n").join(printed), soft_wrap=True)


class Narrator:
    """Gives each event its lines. With `starts`, a call gets a line when it starts as well as ends."""

    def __init__(self, run_id: str, *, starts: bool = False) -> None:
        self._run_id, self._starts = run_id, starts
        self._calls: dict[str, Call] = {}
        self._turn: str | None = None

    def lines(self, event: on.Event) -> list[Line]:
        match event:
            case on.RunStarted():
                return [heading(event.agent, event.model, self._run_id), *_origin(event), BLANK, *task(event), BLANK]
            case on.ModelStarted():
                return [numbered(event.step, text(f"asking {event.model}", "dim"))] if self._starts else []
            case on.ModelReplied():
                self._calls = {} if event.kind == "answer" else {call.id: call for call in event.turn.calls}
                return list(_reply(event))
            case on.ModelFailed():
                when = f" in {span(event.retry_in)}" if event.retry_in else ""
                again = "" if event.retry_in is None else f" Trying again{when}."
                failure = text(f"{event.model} · {event.kind}", "yellow")
                cause = indented(text(excerpt(event.message) + again, "dim"))
                return [numbered(event.step, failure), *ran_by_provider(event.provider_calls), cause]
            case on.TrialEnded():
                verdict = {True: "taken", False: "refused", None: "no clear answer"}[event.was_taken]
                return [_remark("·", f"To find the cause, a part of the request was tried: {verdict}.", "dim")]
            case on.FellBack():
                return [_remark("↪", f"Falling back to {event.model}.")]
            case on.ToolStarted():
                self._calls[event.call.id] = event.call
                attempt = text(f"attempt {event.attempt}" if event.attempt > 1 else "", "yellow")
                started = marked("→", "dim", called(event.call), attempt, one_row=True)
                return [started] if self._starts or event.attempt > 1 else []
            case on.SubAgentStarted():
                return [_remark("↳", f"{event.agent} takes this on, as run {event.run_id}", "dim")]
            case on.ToolEnded():
                return list(_result(event, self._calls.get(event.result.call_id)))
            case on.LateResult():
                late = event.result
                return [_remark("!", f"{late.tool} ({late.call_id}) came late: {excerpt(late.text)}")]
            case on.WaitStarted(wait=wait):
                return [_remark("…", f"{waited(wait)}.")]
            case on.Delivered():
                return [_remark("▸", f"{event.key!r} was delivered{' again' if event.is_repeat else ''}.", "green")]
            case on.HandedOff():
                return [_remark("↪", f"{event.previous} hands over to {event.agent}.")]
            case on.MessageReceived():
                # Any other message is shown at once, as its turn's input or as steering.
                is_queued = self._turn and event.when_busy != "steer"
                return [_remark("»", f"A message came: {event.text}", "magenta")] if is_queued else []
            case on.TurnStarted():
                self._turn = event.id
                return []
            case on.TurnEnded():
                self._turn = None if self._turn in event.ids else self._turn
                return [*answer(event.result), *sources(event.result.citations), BLANK]
            case on.UndoStarted():
                return []
            case on.UndoEnded():
                said = f"{event.tool} ({event.call_id}): {event.state.replace('_', ' ')}. {event.detail}".strip()
                return [_remark("↩", said, "green" if event.state == "undone" else "yellow")]
            case on.Asked():
                return [_remark("?", f"Awaiting {awaited(event.pending)}")]
            case on.Decided():
                return [_decision(event)]
            case on.ApprovalUnused():
                approver = f" by {event.by}" if event.by else ""
                return [_remark("!", f"The approval of {event.id}{approver} wasn't used. {event.reason}")]
            case on.Steered():
                steered = _remark("»", f"Steered: {_words(event.text, event.files)}", "magenta")
                return [steered, *(marked(" ", "", each) for each in _files(event.files))]
            case on.Paused():
                return [_remark("‖", "Paused.")]
            case on.Resumed():
                return [_remark("▸", "Resumed.", "green")]
            case on.SignalRefused(is_repeat=True):
                return []
            case on.SignalRefused():
                return [_remark("!", f"The signal {event.signal} was refused. {event.reason}")]
            case on.AnswerRejected():
                return [_remark("↩", f"The answer was sent back. {event.reason}")]
            case on.Compacted(method="files"):
                return [_remark("≡", "Some files were taken out of the transcript. Their names stay.", "dim")]
            case on.Compacted():
                sizes = f"{event.bytes_before:,} to {event.bytes_after:,} bytes"
                return [_remark("≡", f"The transcript went from {sizes} ({event.method}).", "dim")]
            case on.Warned():
                return [_remark("!", event.message)]
            case on.RunEnded():
                return [BLANK, *closing(event.error, event.usage)]
            case on.TextDelta() | on.AnswerDelta() | on.ReasoningDelta() | on.TextReset():
                return []
            case _:
                assert_never(event)


def heading(agent: str, model: str, run_id: str) -> Line:
    return Line(Text(), Text("  ").join([text(agent, "bold"), text(model, "cyan"), text(run_id, "dim")]))


def closing(error: AgentError | None, usage: Usage) -> list[Line]:
    ending = text(f"✗ {error.category}", "bold red") if error else text("✓ success", "bold green")
    lines = [Line(Text(), ending + text(f"  {spent(usage)}", "dim"))]
    return [*lines, Line(Text("  "), text(error.message))] if error else lines


def answer(result: AgentResult[Any]) -> Iterator[Line]:
    """An object gets a line for each field, and a list in it a row for each item."""
    value = result.output if result.error else to_jsonable_python(result.parsed)
    if isinstance(value, dict) and value:
        width = min(24, max(map(len, value)))
        for name, field in value.items():
            items = field if isinstance(field, list) and field else [field]
            label = text(f"{' '.join(name.split()):{width}}  ", "cyan")
            yield Line(label, text("\n".join(map(_written, items))))
    elif value != "":
        yield Line(Text(), text(_written(value, indent=2)))


def sources(citations: Sequence[Citation]) -> Iterator[Line]:
    """Each source once. Its address is never cut short, so that it can be opened."""
    for number, each in enumerate(unplaced(citations), 1):
        parts = text(brief(each.title, 80)), text(each.url, "dim")
        yield Line(text(f"[{number}] ", "cyan"), Text("  ").join(filter(None, parts)))


def ran_by_provider(calls: Sequence[ProviderCall]) -> Iterator[Line]:
    for call in calls:
        what = called(Call(name=call.tool, arguments=call.arguments))
        if call.status == "ok":
            gist = f"→ {plural(len(call.sources), 'page')}" if call.sources else _gist(call.output)
            yield marked("✓", "green", what, text(gist, "dim"), one_row=True)
        elif call.status == "failed":
            yield marked("✗", "red", what, text(brief(call.output, 200), "dim"), one_row=True)
        else:
            yield marked("…", "dim", what, one_row=True)


def _written(value: object, indent: int | None = None) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)


def called(call: Call) -> Text:
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        arguments = None
    shown = _pairs(arguments) if isinstance(arguments, dict) else call.arguments
    return text(brief(call.name, 70), "cyan") + text(f" {brief(shown, 60)}".rstrip())


def awaited(item: Pending) -> str:
    what = {
        "approval": f"approval of {item.tool}",
        "question": f"an answer to “{brief(str(item.arguments.get('question')), 200)}”",
        "confirmation": "confirmation of the answer",
        "budget": f"more budget for {item.agent}",
    }
    return f"{what[item.kind]} ({item.id})"


def waited(wait: OpenWait) -> str:
    doing = "sleeps" if wait.key is None else f"waits for {wait.key!r}"
    return f"{wait.tool} {doing} until {moment(wait.until)}"


def moment(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def excerpt(words: str) -> str:
    whole = words.strip()
    start = "\n".join(whole[:MOST_CHARACTERS].split("\n")[:MOST_LINES])
    return start if start == whole else f"{start} … [{len(whole) - len(start):,} more characters]"


def spent(usage: Usage) -> str:
    counts = plural(usage.llm_calls, "model call"), plural(usage.tool_calls, "tool call")
    searches = [f"{usage.web_searches:,} search{'' if usage.web_searches == 1 else 'es'}"] if usage.web_searches else []
    return " · ".join([*counts, *searches, f"{amount(usage.total_tokens)} tokens", cost(usage)])


def cost(usage: Usage) -> str:
    if usage.cost_usd is None:
        return "cost unknown" if usage.unpriced_calls else "$0"
    bound = "at least " if usage.unpriced_calls else "about " if usage.estimated_calls else ""
    return f"{bound}${usage.cost_usd:.{4 if usage.cost_usd < 1 else 2}f}"


def plural(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def amount(number: int) -> str:
    if number < 1_000:
        return str(number)
    return f"{number / 1e3:.1f}k" if number < 999_950 else f"{number / 1e6:.2f}M"


def span(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _origin(event: on.RunStarted) -> Iterator[Line]:
    if event.retry_of or event.fork_of:
        origin = (
            f"A retry of {event.retry_of}."
            if event.retry_of
            else f"A fork of {event.fork_of}, at step {event.fork_step}."
        )
        yield _remark("↪", origin, "dim")
    if event.is_rehearsal:
        yield _remark("!", "A rehearsal: only read-only tools ran. Any other result is copied from the original.")


def task(event: on.RunStarted) -> list[Line]:
    words = [text(excerpt(_words(event.input, event.files)), "bold")]
    first, *rest = [*filter(None, words), *_files(event.files)] or words
    return [Line(text("  ❯  ", "bold blue"), first), *map(indented, rest)]  # noqa: RUF001


def _words(message: str, files: Sequence[FileRef]) -> str:
    """Each file gets a line of its own, which cutting a long text can't hide."""
    return without_labels(message, [name for name, _ in as_given(files)]).strip()


def _files(files: Sequence[FileRef]) -> Iterator[Text]:
    for file in files[:MOST_LINES]:
        kind = "as text" if file.media_type == TEXT else file.media_type.partition("/")[2].upper()
        kind += f", {plural(file.pages, 'page')}" if file.media_type == PDF else ""
        size = f"{file.size / 1e6:.1f} MB" if file.size >= 999_500 else f"{max(file.size / 1e3, 1):.0f} kB"
        yield text(f"+ {file.name}", "cyan") + text(f"  {kind}, {size}", "dim")
    if len(files) > MOST_LINES:
        yield text(f"+ {len(files) - MOST_LINES} more", "dim")


def _reply(event: on.ModelReplied) -> Iterator[Line]:
    tokens = f"{amount(event.usage.input_tokens)} in, {amount(event.usage.output_tokens)} out"
    kind = [event.kind] if event.kind in ("answer", "summary") else []
    facts = [event.model, span(event.duration_ms / 1000), tokens, *kind]
    yield numbered(event.step, text(" · ".join(facts), "dim"))
    if gist := brief(event.turn.reasoning, MOST_REASONING):
        yield reasoned(gist, one_row=True)
    yield from ran_by_provider(event.turn.provider_calls)
    # An answer in plain text is printed whole, as the result.
    if event.turn.text.strip() and (event.turn.calls or not kind):
        yield indented(text(excerpt(event.turn.text)))
    # A turn's calls are told the details, and each has a line of its own.
    if event.kind in PROBLEMS:
        yield _remark("!", PROBLEMS[event.kind])


def _result(event: on.ToolEnded, call: Call | None) -> Iterator[Line]:
    result = event.result
    what = called(call or Call(name=result.tool))
    took = text(span(event.duration_ms / 1000) if event.duration_ms else "", "dim")
    if result.status == "ok":
        yield marked("✓", "green", what, took, text(_gist(_words(result.content, result.files)), "dim"), one_row=True)
        yield from (marked(" ", "", each) for each in _files(result.files))
    else:
        style = "yellow" if result.status in ("denied", "not_run", "cancelled") else "red"
        status = f"{result.status}, verified" if result.verified else result.status
        yield marked("✗", style, what, text(status, style), took)
        yield marked(" ", "", text(brief(result.content, 200), "dim"))
    if event.rewritten is not None:
        yield marked(" ", "", text(f"The policy made it: {brief(_pairs(event.rewritten), 200)}", "dim"))


def _gist(content: str) -> str:
    said = content.strip()
    count = said.count("\n") + 1
    return said and f"→ {plural(count, 'line') if count > 1 else brief(said, 50)}"


def _decision(event: on.Decided) -> Line:
    edited = "" if event.arguments is None else f", as {_pairs(event.arguments)}"
    words = f"{event.id} {event.decision}{event.by and f' by {event.by}'}{edited}"
    style = "green" if event.decision in ("approved", "answered") else "yellow"
    return _remark("•", f"{words}: {event.text}" if event.text else words, style)


def _remark(mark: str, words: str, style: str = "yellow") -> Line:
    return marked(mark, style, text(excerpt(words), style))


def _pairs(arguments: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in arguments.items())


def in_full(item: Pending) -> list[Text]:
    """All that a person needs to decide on `item`. Nothing is cut, and nothing is invisible."""
    lines = [text(item.reason, "italic")] if item.reason else []
    for name, value in item.arguments.items():
        label = name if name.isidentifier() and name.isascii() else exact(name)
        lines.append(text(f"{label}: ", "dim") + text(exact(value), "bold"))
    return lines or [text("No arguments.", "dim")]


def standing(item: Pending) -> list[Text]:
    """When `item` expires, and what became of a decision that was given while no worker was up."""
    if given := item.decision:
        approver = f" by {given.by}" if given.by else ""
        edited = "" if given.arguments is None else f", as {_pairs(given.arguments)}"
        return [text(f"It was {given.decision}{approver}{edited}. That awaits a worker.", "cyan")]
    lines = [text(f"An edit was refused. {item.refusal}", "red")] if item.refusal else []
    return [*lines, text(f"It expires at {moment(item.expires_at)}.", "dim")] if item.expires_at else lines


def unread(item: Pending) -> list[Text]:
    """What was said while `item` waited. It may take the request back, so it is set apart."""
    if not item.messages:
        return []
    title = f"! {plural(len(item.messages), 'message')} came meanwhile, which the model hasn't read:"
    return [text(title, "bold magenta"), *(text(f"» {exact(each)}", "magenta") for each in item.messages)]
