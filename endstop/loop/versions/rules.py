"""Every number and switch that today's loop decides by."""

from dataclasses import dataclass, field

from endstop.loop.versions.words import Words


@dataclass(frozen=True, kw_only=True)
class Version:
    """Sizes are bytes of JSON, and times are seconds."""

    number: int = 3
    words: Words = field(default_factory=Words)
    # The signals that an operator may send.
    controls: tuple[str, ...] = (
        *("steer", "pause", "resume", "cancel", "approve", "deny", "answer"),
        *("deliver", "message", "close", "close_if_idle", "retry", "undone"),
    )

    # Sizes. Temporal refuses a payload of 2 MB, and these leave room for a codec's base64.
    largest_request: int = 1_400_000
    largest_input: int = 1_000_000
    largest_context: int = 64_000
    largest_text: int = 256_000
    largest_reason: int = 4_000
    largest_name: int = 200
    largest_tool_list: int = 2_000
    # What the journal, memory and a grader are shown of a long task.
    task_excerpt: int = 16_000
    most_warnings: int = 20
    # How many settled items are remembered, to tell a late decision from an unknown one.
    most_settled: int = 100
    most_steer_ids: int = 1_000
    most_unread: int | None = 1_000
    # Any more wait for the next workflow task, since Temporal takes a long one for a deadlock.
    most_signals_at_once: int | None = 1_000

    # Calls
    most_calls_at_once: int = 10
    most_attempts: int = 3
    # So many attempts that a drain cut short aren't counted.
    most_drains: int = 100
    largest_batch: int = 2_000_000
    largest_result: int = 32_000
    smallest_result: int = 600
    # So many of a round's calls to `find_tools` don't count toward `max_tool_calls`.
    free_searches: int = 10
    # A batch's results may fill the window from the first of these shares to the second.
    batch_shares: tuple[float, float] = (0.25, 0.5)
    # A sub-agent's share is a budget, so it has to be positive even when nothing is left.
    least_share: float = 1e-9
    # How many tools an item that asks for more budget names, and how many runs a result says were cut short.
    most_tools_shown: int = 20
    most_cut_short: int = 100
    # Such an item's amounts are rounded, by more than `least_share`.
    amount_decimals: int = 8

    # The trail. If a call's arguments are large, each long text in them is cut. A sub-agent's trail goes in its result.
    largest_trail: int = 8_000_000
    largest_trail_arguments: int = 16_000
    largest_trail_text: int = 1_000
    largest_handed_trail: int = 500_000
    most_untrusted: int = 20
    # In a rolling upgrade, a step may go to workers that are too old to know its kind.
    most_tries_for_a_newer_worker: int = 100

    # Compaction. The first four are shares of the window.
    summarise_past: float = 0.8
    trim_past: float = 0.9
    trim_to: float = 0.7
    useful_summary: float = 0.1
    # Of the room that a summary leaves, the newest exchanges get one part in 3, and the summary one in 4.
    parts_for_recent: int = 3
    parts_for_summary: int = 4
    bytes_per_token: float = 4.0
    bytes_per_token_range: tuple[float, float] = (1.5, 6)
    # For a model whose tokens haven't been counted.
    cautious_bytes_per_token: int = 2
    # With no known window, this stands in for one: continue-as-new has to carry the transcript.
    largest_transcript: int = 12_000_000
    smallest_part: int = 200
    # Messages with no reply yet that fill more than this share of the window may not push earlier turns out of it.
    bulk_share: float = 0.25

    # Trials: how many a run may make, and how often one is made whose outcome says nothing.
    most_trials: int = 500
    most_unclear_trials: int = 3
    # A request is larger on the wire than in the transcript.
    padding_share: float = 1.25
    most_unstrict: int = 20
    most_dropped_files: int = 200

    # The shares of its calls and of its time at which the model is told to hurry.
    call_notes: tuple[float, float] = (0.7, 0.9)
    time_notes: tuple[float, float, float] = (0.5, 0.8, 0.9)

    # Files, only where `sets_aside` is false. Past one of these limits, old files go down to a share.
    most_files: int = 20
    most_file_pages: int = 100
    most_file_bytes: int = 23_000_000
    files_kept: float = 0.5

    # Waits. So many deliveries are kept until a wait takes them, and as many again to know a repeat by.
    most_deliveries: int = 100

    # Second chances: how much of the instructions is recorded for a diff, and how many undone calls a result names.
    largest_instructions: int = 64_000
    most_undone_named: int = 200

    # Conversations
    most_queued: int = 200
    largest_queue: int = 4_000_000
    most_message_ids: int = 10_000
    most_results: int = 20
    most_refused: int = 200
    # How many turns of one execution may find on the spot that their agent has changed. The later ones don't look.
    most_marked_changes: int = 20

    # Listings: how often new usage alone is written to the memo, and how much room it has for pending items.
    list_usage_every: float = 30
    largest_listed_items: int = 12_000
    # A turn that is still in its first model call is listed as running only once that has taken this long.
    list_turn_after: float = 5

    # Repeats
    repeat_window: int = 10
    least_distinct: int = 4
    most_repeat_warnings: int = 2

    # Retries. A wait that the provider asks for is lengthened by up to one part in 4.
    first_backoff: float = 0.5
    longest_backoff: float = 30.0
    shortest_retry_after: float = 0.01
    longest_retry_after: float = 300.0
    parts_for_jitter: int = 4
    most_unstarted: int = 20
    # For a step that is safe to repeat, such as `accept`.
    most_safe_attempts: int = 5

    # Outages. A run looks again after this share of the outage so far, within the range.
    look_share: float = 0.25
    look_range: tuple[float, float] = (2, 25)
    crowded_pause: float = 10

    # Rate limits. How long a call waits its turn in all, and on one worker before it may try another.
    longest_queueing: float = 3_600
    queueing_before_fallback: float = 10
    queueing_for_summary: float = 300
    longest_stay: float = 300
    longest_crowded_pause: float = 120

    # Quotas. A run that waits for more money is woken when it has some, and only looks by itself in case that fails.
    longest_quota_wait: float = 21_600
    quota_spread: float = 10

    # A step that workers can't decode looks this long for one that can.
    longest_search_for_codec: float = 600
    longest_search_pause: float = 5

    # Crashes: how often a worker may be lost in one tool in a row, and in all of a run's tools: see `crashes.py`.
    most_losses_in_a_row: int = 3
    most_losses: int = 8

    # Claims: see `workflows/claims.py`. How long a worker gets to claim a step once its activity has timed out.
    claim_window: float = 2
    # News of a time-out that takes longer than this to reach the run lengthens the window.
    timely_news: float = 4
    longest_claim_window: float = 30
    # For a worker that is in the workflow's own process, and so is known to be alive.
    local_claim_window: float = 120
    longest_lease: float = 600
    most_given_up: int = 100

    # How long interrupted steps get to end. It covers a sub-agent's last hook.
    grace: float = 45.0

    # Past either of these, no call starts beside another, so that the run can continue as new.
    crowded_events: int = 30_000
    crowded_bytes: int = 32_000_000

    # Each flag below is a rule that an earlier version lacks, so all are true today. Where the code asks for one, the
    # branch for "true" is the product, and the other is there only for runs that `released.py` describes.

    # Since version 3
    # A rate limit is a queue, and its refusals are free: `rate_limits.py`.
    queues_for_rate_limits: bool = True
    # A run that waits for a quota can be woken: `quota_waits.py`.
    knows_quotas: bool = True
    # A wait before a model call's next try doesn't outlast `max_duration` or `max_outage`.
    ends_waits_on_time: bool = True
    # A worker that can't decode a step has declined it, and hasn't lost it.
    looks_for_codec: bool = True
    # If every worker fails a model call, the run is told of a failure that isn't one worker's own.
    prefers_shared_failure: bool = True
    # A toolset or a store that is away at the start is waited for: `opening.py`.
    waits_at_start: bool = True
    # A tool whose worker is lost time after time ends its run: `crashes.py`.
    bounds_crashes: bool = True
    # A round's calls are ruled on in their order, and those of a tool with `parallel=False` run in it: `rulings.py`.
    rules_in_order: bool = True
    # Once the model has read an untrusted result, an effect needs a person: `untrusted.py`.
    gates_untrusted: bool = True
    # An item's id names one asking, where it used to be the id of its call.
    names_askings: bool = True
    # An agent's hooks get all of its events, and none of another agent's: `hooks.py`.
    hooks_get_own_events: bool = True
    # A pause also holds sub-agents, and a turn that has yet to begin: `pausing.py`.
    pause_reaches_all: bool = True
    # An undo records whether each tool's `undo` was called, and starts later attempts for sub-agents and retried runs.
    finishes_undos: bool = True
    # Only the topmost run settles an item (`decisions.py`), and an approval that isn't used is reported.
    decisions_stand: bool = True
    # A conversation retries a turn, and is told of an undo by hand: `earlier_turns.py`.
    retries_turns: bool = True
    # A steering message may have an id, by which a repeat is known.
    takes_steer_ids: bool = True
    # Events say which text is the user's, or for the user: `ModelReplied.is_draft` and `Steered.message_id`.
    marks_users_text: bool = True
    # What a provider refuses is found by trials and set aside (`blame.py`), and files go only for real limits.
    sets_aside: bool = True
    # A model that fails with strict schemas is tried without: `strictness.py`.
    tries_without_strict: bool = True
    # The transcript of a run that is stopped has the reply so far, and tells of no handoff that never took place.
    keeps_stopped_rounds: bool = True
    # A conversation's message answers an open question: `replying.py`.
    replies_answer_questions: bool = True
    # Deliveries that came too late, or before this turn, make room for new ones: `waits.py`.
    drops_old_deliveries: bool = True
    # A field that a call left unset stays so through a person's edit of another.
    edits_keep_unset: bool = True
    # A conversation's model is told the arguments of each call that was undone.
    quotes_undone_calls: bool = True
    # A fork of a turn is given the messages that joined that turn later: `later_messages.py`.
    forks_get_later_messages: bool = True
    # If its worker has a database, the run marks its memo whenever it has news for that: `workflows/index.py`.
    marks_news: bool = True
    # A model call that was lost is charged by an estimate, which its late outcome replaces: `estimates.py`.
    estimates_lost_calls: bool = True
    # With on_max="ask", a run whose budget is gone is held: `funding.py`.
    asks_for_budget: bool = True
    # A result names the runs that `max_tool_calls` cut short, also those of sub-agents: `cut_short.py`.
    tells_of_cut_short: bool = True
    # A turn whose agent hasn't changed needs no activity to learn that: `workflows/describing.py`.
    describes_on_the_spot: bool = True
    # A turn that is one quick model call is never listed as running: `workflows/index.py`.
    lists_turns_late: bool = True
    # A model is sent a deferred tool only once it has found it: `found_tools.py`. When the window is full, found tools
    # keep at most this share of it.
    defers_tools: bool = True
    found_share: float = 0.3
    # A turn or a follow-up begins as the requests before it did, as far as it can: `prefixes.py`.
    keeps_prefixes: bool = True
    # A reply that its provider pauses is one text, and no message joins the transcript until it ends: `findings.py`.
    joins_paused_replies: bool = True

    # Since version 2
    # A call that `max_tool_calls` turns away leaves a warning, and so does usage that had to be estimated.
    warns_of_call_limit: bool = True
    warns_of_estimates: bool = True
    # An approver's arguments are validated against this run's own toolset, which may depend on its context.
    checks_edits_in_context: bool = True
    # Inputs, steering and results may have files, and a tool may sleep, await a delivery or hand the run off.
    takes_files: bool = True
    takes_waits: bool = True
    # The state keeps the caller's own config, for a retry or a fork, and the first event has the instructions.
    keeps_variant: bool = True
    records_details: bool = True
    # The memo has the run's labels, its usage and its pending items.
    lists_details: bool = True
    # Thinking that a provider refuses is left out, and the call is made again.
    drops_bad_thinking: bool = True
    # The window is measured by the last request's tokens, where a reply's usage sums several requests.
    reads_request_tokens: bool = True
    # A model call that was lost with its worker is followed by a backoff, and its late outcome is counted.
    backs_off_when_lost: bool = True
    # A provider that says "later" is waited for, by the rules of `outages.py`.
    waits_out_outages: bool = True
    # A worker may hand a step back, or claim one whose activity timed out.
    takes_claims: bool = True
