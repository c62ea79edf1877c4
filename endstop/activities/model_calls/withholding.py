"""A transcript as one model is sent it: without what that model has refused, and for a trial only in part."""

from collections.abc import Sequence

from endstop.records.files import label
from endstop.records.messages import Message, ToolResult, Turn, UserMessage, files_of, without_files
from endstop.records.steps import TRIAL_TASK, Trial
from endstop.records.transcript import mark_stale, task_index

MESSAGE = "[This message is not shown, since it can't be sent to you.]"
REPLY = "[This reply of yours is not shown, since it can't be sent to you. Nor are the arguments of its calls.]"
RESULT = "[The call has ended as {status}, and any effect of it stands. Its result can't be sent to you.]"
FILE = "{label} is not shown, since this model can't take it."
OLD_FILE = "{label} is not shown any more, for lack of room."


def for_model(messages: Sequence[Message], model: str | None) -> list[Message]:
    """With None, what any model has refused is left out. A summary would otherwise bring it back."""
    return [_shown(message, model) if message.withheld else message for message in messages]


def for_trial(trial: Trial, messages: Sequence[Message]) -> list[Message]:
    """The files of a request's last task must all be sent, so only the run's own task may count as one."""
    task = task_index(messages)
    part = list(messages[trial.end - 1 if trial.is_alone else 0 : trial.end])
    if trial.files is not None:
        part = mark_stale(_with_only(message, trial.files) for message in part)
    if trial.is_alone:
        text = f"{_text_of(part[0])[: trial.text_length]}\n\n{TRIAL_TASK}".lstrip()
        return [UserMessage(origin="task" if trial.end - 1 == task else "runner", text=text, files=files_of(part[0]))]
    if trial == Trial(end=len(messages)):
        return part
    for message in messages[trial.end :]:  # Every call must have a result.
        if not isinstance(message, ToolResult):
            break
        part.append(message.model_copy(update={"content": "", "files": (), "found": ()}))
    # Lone digits take more tokens than any real text of their size.
    text = f"{'0 1 ' * (trial.padding // 4)}{TRIAL_TASK}"
    return [*part, UserMessage(origin="task" if trial.end <= task else "runner", text=text)]


def _shown(message: Message, model: str | None) -> Message:
    marks = [mark for mark in message.withheld if model in (None, mark.model)]
    message = message.model_copy(update={"withheld": ()})
    if any(not mark.file for mark in marks):
        return _stand_in(message)
    for mark in marks:
        if gone := [file for file in files_of(message) if file.id == mark.file]:
            note = (OLD_FILE if mark.for_room else FILE).format(label=label(gone[0].name))
            message = without_files(message, gone, note)
    return message


def _stand_in(message: Message) -> Message:
    """The model still sees which calls it made and how they ended, so that it doesn't make them again."""
    match message:
        case UserMessage():
            return UserMessage(origin=message.origin, text=MESSAGE, found=message.found)
        case Turn():
            return Turn(text=REPLY, calls=tuple(call.model_copy(update={"arguments": "{}"}) for call in message.calls))
        case ToolResult():
            content = RESULT.format(status=message.status)
            return message.model_copy(update={"content": content, "files": (), "found": ()})


def _with_only(message: Message, ids: Sequence[str]) -> Message:
    files = tuple(file for file in files_of(message) if file.id in ids)
    return message if files == files_of(message) else message.model_copy(update={"files": files})


def _text_of(message: Message) -> str:
    calls = message.calls if isinstance(message, Turn) else ()
    return "\n".join([message.text, *(call.arguments for call in calls)])
