"""Which events go to which agent's hooks, and when.

The journal is cut into records, and each record goes once to the hooks of the agent whose events it holds. Usually
that is the agent that has the run, and the record is cut as it is sent. When the next events will be another agent's,
as at a handoff, the record is cut at once and is owed until the hooks' lane is free.

Two things reach no hook, since they come after an agent's last record: the warning that this record's hook failed, and
the `turn_ended` whose result has that warning.
"""

from collections.abc import Callable

from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.outcomes import Done, Lost, Unstarted
from endstop.records.steps import RunHooks, RunRef


def audience(state: State) -> RunRef | None:
    """The run, under the agent whose hooks get the events from now on. None if that agent has no hooks.

    Until a worker has described the agent of a handoff or of a new turn, its hooks aren't known. If the run ends
    before then, the agent that was described last hears of it.
    """
    if not state.rules.hooks_get_own_events:
        return state.run if state.spec.has_hooks else None
    described = state.chat.last_spec or state.spec
    if not described.has_hooks:
        return None
    if described.key == state.run.key:
        return state.run
    return state.run.model_copy(update={"key": described.key, "agent": state.team.handed_off_by or state.run.agent})


def next_step(state: State, *, is_due: bool) -> RunHooks | None:
    """A record that is owed goes at once. The open one goes if it has news, and this is a moment when it `is_due`."""
    if "report" in state.lanes:
        return None
    if state.journal.owed:
        return state.journal.owed[0]
    if is_due and state.journal.report_due and "main" not in state.lanes and (run := audience(state)):
        return _open_record(state, run)
    return None


def cut_record(state: State, run: RunRef | None) -> State:
    """Owe all the events that are in no record yet to the agent of `run`. With None, no hook gets them."""
    if not state.rules.hooks_get_own_events:
        return state
    journal = state.journal
    owed = (*journal.owed, _open_record(state, run)) if run and journal.reported < journal.cursor else journal.owed
    return state.with_(replace(journal, owed=owed, reported=journal.cursor, report_due=False))


def on_behalf_of(state: State, run: RunRef | None, change: Callable[[State], State]) -> State:
    """Make a change whose events belong to the agent of `run`, which may no longer have the run."""
    return cut_record(change(cut_record(state, audience(state))), run)


def started(state: State, step: RunHooks) -> State:
    journal = state.journal
    if journal.owed:
        return state.with_(replace(journal, owed=journal.owed[1:]))
    return state.with_(replace(journal, reported=step.through, report_due=False))


def ended(state: State, step: RunHooks, outcome: Done | Lost | Unstarted) -> State:
    warnings = (
        outcome.warnings if isinstance(outcome, Done) else (state.words.hook_cut_off.format(reason=outcome.reason),)
    )
    if warnings and step.run.agent != state.run.agent and state.rules.hooks_get_own_events:
        return on_behalf_of(state, None, lambda before: before.warn(*warnings))
    # A hook's failure waits for the next record, or a failing hook would be called for ever.
    warned = state.warn(*warnings)
    return warned.with_(replace(warned.journal, report_due=state.journal.report_due))


def _open_record(state: State, run: RunRef) -> RunHooks:
    return RunHooks(run=run, step=state.spent.llm_calls, after=state.journal.reported, through=state.journal.cursor)
