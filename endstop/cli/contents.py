"""Which commands there are, and where the code of each is. `endstop --help` prints this, and imports none of them."""

from typing import NamedTuple


class Entry(NamedTuple):
    """A command is the function of its name in `commands/MODULE.py`. A group's are those of its `members`."""

    module: str
    summary: str
    members: tuple[str, ...] = ()


SECTIONS = {
    "Run": {
        "run": Entry("run", "Run an agent here, and watch it."),
        "chat": Entry("chat", "Talk with an agent."),
        "start": Entry("runs", "Start a run on a worker, and print its id."),
        "result": Entry("runs", "Wait for a run to end, and print its result."),
        "batch": Entry("batch", "Run an agent on every input of a file or a folder."),
        "schedule": Entry(
            "schedule", "Start runs on a timetable.", ("create", "list", "pause", "resume", "trigger", "delete")
        ),
    },
    "Look": {
        "list": Entry("inspection", "List the open runs, and then the latest to end."),
        "show": Entry("inspection", "Print a run's journal, effects and status."),
        "watch": Entry("runs", "Follow a run until it ends."),
        "inbox": Entry("tenants", "List all that awaits a person, oldest first."),
        "usage": Entry("tenants", "Add up what was spent."),
    },
    "Control": {
        "steer": Entry("controls", "Give the model a message before its next call."),
        "pause": Entry("controls", "Start no further step."),
        "resume": Entry("controls", "Let a paused run go on."),
        "cancel": Entry("controls", "End a run, or a conversation's turn, as cancelled."),
        "approve": Entry("controls", "Let a call run, confirm an answer, or raise a budget."),
        "deny": Entry("controls", "Refuse a call, a question, an answer or more budget."),
        "answer": Entry("controls", "Answer the model's question."),
        "deliver": Entry("controls", "Give a waiting call its result."),
    },
    "Second chances": {
        "undo": Entry("again", "Undo the effects of an ended run or turn."),
        "retry": Entry("again", "Go on from where runs or a turn ended in an error."),
        "fork": Entry("again", "Rehearse a run or a turn from one of its steps."),
        "diff": Entry("again", "Compare two runs or turns."),
        "eval": Entry("evals", "Try an agent on cases, or rehearse it on real traffic."),
        "export": Entry("again", "Save an ended run or turn as a file that replays as a test."),
    },
    "Operate": {
        "worker": Entry("serve", "Serve agents."),
        "model-worker": Entry("serve", "Serve the calls to dispatch/NAME."),
        "serve": Entry("api", "Serve the HTTP API and the console."),
        "dev": Entry("api", "Start the local server, a worker and the console."),
        "doctor": Entry("doctor", "Check the server, the database, the workers and the rest."),
        "delete": Entry("deletion", "Delete runs, with their sub-agents, files and memory."),
        "expire": Entry("deletion", "Remove the runs that ended long ago."),
        "reencrypt": Entry("upkeep", "Encrypt what is kept again, to retire an old key."),
        "quota": Entry("quotas", "Limit what tenants may spend, on all workers.", ("set", "change", "list", "delete")),
        "notifications": Entry(
            "notifications", "List failed notifications, and send them again.", ("failed", "resend")
        ),
        "server": Entry("upkeep", "Stop the local server.", ("stop",)),
        "database": Entry("upkeep", "Move the database to another server or namespace.", ("adopt",)),
        "artifacts": Entry("upkeep", "Expire old artifacts.", ("expire",)),
    },
}
ENTRIES = {name: entry for section in SECTIONS.values() for name, entry in section.items()}
