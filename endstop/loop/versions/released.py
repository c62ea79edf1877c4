"""How each released version differs from the one after it. Stored runs are replayed by these, so they never change.

Whoever changes a value in `rules.py` or `words.py` writes its old value here, under the newest release.
"""

from dataclasses import replace

from endstop.loop.versions.rules import Version

TODAY = Version()

# Endstop 0.2.0
SECOND = replace(
    TODAY,
    number=2,
    queues_for_rate_limits=False,
    knows_quotas=False,
    ends_waits_on_time=False,
    looks_for_codec=False,
    prefers_shared_failure=False,
    waits_at_start=False,
    bounds_crashes=False,
    rules_in_order=False,
    gates_untrusted=False,
    names_askings=False,
    hooks_get_own_events=False,
    pause_reaches_all=False,
    finishes_undos=False,
    retries_turns=False,
    controls=("steer", "pause", "resume", "cancel", "approve", "deny", "answer", "deliver", "message", "close"),
    words=replace(TODAY.words, undo_may_have_run="The undo may have taken effect, and isn't tried again."),
    decisions_stand=False,
    takes_steer_ids=False,
    marks_users_text=False,
    sets_aside=False,
    tries_without_strict=False,
    keeps_stopped_rounds=False,
    replies_answer_questions=False,
    drops_old_deliveries=False,
    edits_keep_unset=False,
    quotes_undone_calls=False,
    forks_get_later_messages=False,
    asks_for_budget=False,
    tells_of_cut_short=False,
    marks_news=False,
    estimates_lost_calls=False,
    describes_on_the_spot=False,
    lists_turns_late=False,
    defers_tools=False,
    keeps_prefixes=False,
    joins_paused_replies=False,
)

# Endstop 0.1.0
FIRST = replace(
    SECOND,
    number=1,
    controls=("steer", "pause", "resume", "cancel", "approve", "deny", "answer"),
    most_unread=None,
    most_signals_at_once=None,
    most_drains=0,
    longest_retry_after=60.0,
    warns_of_call_limit=False,
    warns_of_estimates=False,
    checks_edits_in_context=False,
    takes_files=False,
    takes_waits=False,
    keeps_variant=False,
    records_details=False,
    lists_details=False,
    drops_bad_thinking=False,
    reads_request_tokens=False,
    backs_off_when_lost=False,
    waits_out_outages=False,
    takes_claims=False,
    words=replace(
        SECOND.words,
        unreadable_input='The input must be like {{"agent": "desk", "input": "..."}}. {cause}',
        overflow=(
            "The instructions, the tools and the task alone don't fit the window of {model}. "
            "Shorten them, or use a model with a larger window."
        ),
    ),
)
