"""Every sentence that today's loop says. Even an error's message is part of a replay, since it is in an event."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Words:
    # To the model, about a turn
    was_refusal: str = "The turn was a refusal."
    correct_answer: str = "That is not valid. Correct it and send it again.\n{problem}"
    answer_alone: str = "Nothing ran. Finish your other calls first, then call {terminals} once, alone."
    still_open: str = "The task is still open. To finish it, {owed}."
    owed_call: str = "call {terminals}"
    owed_text: str = "write an answer"
    between_terminals: str = " or "
    was_cut_off: str = "Your reply was cut off by the output limit, so nothing in it ran. Send a shorter one."
    repeating: str = "You are repeating the same calls. Change course, or answer with what you have."

    # To the model, about an answer
    accepted: str = "Accepted."
    not_accepted: str = "Your answer was not accepted: {reason}"
    not_checked: str = "The answer could not be checked. {reason}"
    not_confirmed: str = "A person did not accept this answer."
    overtaken: str = "A new message came first. Read it, then answer again."

    # To the model, about a call
    budget_spent: str = "The run's budget is spent."
    no_calls_left: str = "No tool calls are left. Give your final answer now."
    withheld: str = "This tool is not allowed in this run."
    denied_as_untrusted: str = (
        "This run has read untrusted content, from {sources}, so it may no longer change anything."
    )
    no_such_tool: str = "No such tool. There are: {names}."
    no_tools: str = "none"
    no_such_tool_found: str = "No such tool. Search for one with find_tools. So far you have: {names}."
    find_it: str = "{result}\nTo see this tool's parameters, call find_tools with the query {name}."
    bad_relay: str = 'Give just "name", which is the tool\'s, and "arguments", which holds all of its arguments.'
    ended_first: str = "The run ended first."
    ended_meanwhile: str = "The run ended meanwhile."
    may_still_run: str = "It may have taken effect, and it may still be running. Check before you try it again."
    partial_output: str = "\nPartial output:\n{text}"
    earlier_attempt: str = "An earlier attempt was lost with its worker. {may_still_run} This one was {result}"
    edited: str = "A person changed the arguments to {arguments}.\n{result}"
    denied: str = "A person denied this call. {reason}"
    expired: str = "Nobody decided in time."
    slept: str = "The time has passed."
    woken: str = "A message woke you, with {left:.0f} s still to go."
    not_delivered: str = "Nothing was delivered for {key!r} in time. Whatever was started may still be going on."
    ended_waiting: str = "The run ended while this call was waiting. Whatever it started may still be going on."
    handed_off: str = "The conversation has passed to {agent}. You are now that agent: go on with the user's request."
    not_handed_off: str = "The run ended before the conversation could pass to {agent}, so it has not."
    replied_otherwise: str = "They sent a new message instead, which you will get once you have ended this turn."
    already_handed_off: str = "The conversation has already passed to {agent}."
    no_handoffs_left: str = "The conversation can't be passed on again. Answer it yourself, as well as you can."
    late_result: str = (
        "Your call to {tool} ({id}), whose outcome was unknown, has ended after all. Its result: {result}"
    )

    # To the model, about its window and its budgets
    summary: str = "Summary of the earlier steps:\n{text}"
    carry_on: str = "Earlier steps were condensed to make room. Carry on from here, and don't redo them."
    dropped: str = "[Earlier steps were dropped here to make room.]"
    half_of_time: str = "Half of your time is gone. Keep to what the task needs."
    most_of_calls: str = "Most of your turns are gone. Consolidate what you have found."
    most_of_time: str = "Most of your time is gone. Consolidate what you have found."
    last_of_calls: str = "You are almost out of turns. Finish now, with the best answer you have."
    last_of_time: str = "You are almost out of time. Finish now, with the best answer you have."
    wrap_up: str = "This is your last turn, and no tool will run. Answer now, with what you have."
    no_room_for_file: str = "{label} is not shown any more, for lack of room."
    stopped_reply: str = "{text}\n[This reply was stopped here, before its end.]"
    in_place_of_message: str = "[A message stood here, and has been set aside. The calls that follow it were made.]"
    file_refused: str = "{label} is not shown, since this model can't take it."

    # Why a step gave no outcome of its own
    interrupted: str = "The run was interrupted before this began."
    worker_lost: str = "Its worker was lost."
    undecodable: str = "The workers that took it couldn't decode it. They lack the codec, or have another key."
    worker_failed: str = "Its worker failed: {cause}"
    not_our_worker: str = "The worker that took it doesn't run Endstop."
    not_taken: str = "No worker on the task queue {queue!r} took it within {timeout:g} s."
    child_not_started: str = "The sub-agent couldn't be started: {cause}"

    # About an undo
    undo_task: str = "Undo a run's effects."
    undo_over: str = "The undo is over."
    effect: str = "{tool} ({id} of {run})"
    not_undone: str = "{effect} was not undone. {reason}"
    undo_may_have_run: str = "The undo may have taken effect, and is tried again only if that is asked for."
    not_listed: str = "The effects couldn't be listed: {reason}"
    undo_cut_off: str = "An undo was cut off: {reason}"
    were_undone: str = "That failed, and these calls have been undone, so their effects no longer stand: {names}."
    undone_by_hand: str = "These earlier calls have since been undone, so their effects no longer stand: {names}."
    asked_before: str = (
        "That message isn't new. It came earlier, and the answer to it failed. "
        "Answer it now, and repeat nothing that has been done for it, then or since."
    )
    answered_before: str = "That message isn't new. It came earlier, and the answer to it may have been incomplete."
    nobody_confirms: str = "A person would have been asked to confirm this answer. In a rehearsal nobody is."

    # To whoever is asked for an approval
    read_untrusted: str = "The model had read untrusted content, from {sources}, when it made this call."

    # To whoever is asked for more budget
    budget_reached: str = "The run has reached {limits}."
    spent_so_far: str = "Spent: {tokens:,} tokens{cost} and {worked:,.0f} s of work. Model calls: {calls:,}."
    and_cost: str = ", ${cost:,.4f}"
    done_so_far: str = "Done: {calls}."
    calls_wait: str = "Next: {calls}."
    so_many_calls: str = "{tool} ({count:,})"
    sub_agents_held: str = "Sub-agents that are held with it: {count:,}."
    no_such_limit: str = "{name!r} can't be raised. These can: {names}."
    limit_stays_on_or_off: str = (
        "{name} can't be switched on or off in mid-run. Only a limit that is set can be raised."
    )
    limit_too_small: str = "{name} must be given, and be more than {used}, for the run to go on."
    limit_lowered: str = "{name} is {limit}, and can't be lowered."

    # Endings
    refused: str = "The model refused. Change the request, or try another model. {reason}"
    no_valid_answer: str = (
        "The model gave no valid answer. Loosen or describe the schema, or try a stronger model.\n{problem}"
    )
    ambiguous: str = "The model kept mixing its answer with other calls. Tell it to answer in a turn of its own."
    no_answer: str = "The model would not {owed}. Ask for that in the instructions, or try a stronger model."
    truncated: str = "The model kept hitting its output limit. Raise max_output_tokens, or ask for less. {problem}"
    rejected: str = (
        "{count} answers were rejected. The last reason: {reason}\n"
        "Check `accept`, say more of what is wanted, or raise max_rejections."
    )
    tool_crashed: str = (
        "A worker was lost {count} times while it ran {tool}, and the model called it again. "
        "If the tool crashes its worker or uses up its memory, give it process=True."
    )
    stuck: str = "The model kept repeating calls to {tools}. If that is meant, set polling=True."
    overflow: str = (
        "The instructions, the tools and the task, with any files, alone don't fit the window of {model}. "
        "Shorten them, or use a model with a larger window."
    )
    overflow_beside_earlier_turns: str = (
        "This message, with any files, doesn't fit the window of {model} beside the earlier turns. "
        "Send a shorter one, or use a model with a larger window."
    )
    task_file_refused: str = "{cause}\nIt can't take a file of this message: {names}."
    was_set_aside: str = "{cause}\nThe message was set aside, and the conversation goes on without it."
    permanent: str = "The provider of {model} rejected the request: {cause}"
    max_retries: str = (
        "{model} failed {count} times in a row. Raise max_llm_retries, or add fallbacks. The last failure: {cause}"
    )
    max_outage: str = (
        "{model} was unavailable for {limit:g} s. Raise max_outage, or add fallbacks. The last failure: {cause}"
    )
    rate_limited: str = (
        "The call waited {limit:g} s for its turn under the rate limit of {model}. Raise that limit or max_outage, "
        "add fallbacks, or start fewer runs at once. The last failure: {cause}"
    )
    max_tokens: str = "The run used {used:,} tokens of {limit:,}. Raise max_tokens."
    max_cost: str = "The run cost ${used:.4f} of ${limit:.4f}. Raise max_cost_usd."
    max_duration: str = "The run worked for {used:.1f} s of {limit:g} s. Raise max_duration."
    max_calls: str = "{used} model calls gave no answer. Raise max_llm_calls, or narrow the task."
    deadline: str = "The deadline of {limit:g} s passed. Raise `deadline`."
    cancelled: str = "The run was cancelled. {reason}"
    interrupted_by_message: str = "A later message interrupted this turn."
    withdrawn: str = "The message was withdrawn before its turn."
    closed_unused: str = "The conversation was closed before any turn."
    no_database: str = (
        "The run is under a quota, and the database that keeps that gave no answer for {waited:.0f} s. "
        "Retry it once the database is back, or raise max_outage."
    )
    never_began: str = "No worker could begin a model call: {reason}"
    still_away: str = "{cause} The run waited {waited:.0f} s for it."
    not_set_up: str = "The run couldn't be set up: {reason}"
    crashed: str = "A fault in Endstop ended the run: {cause!r}"

    # Warnings
    unpriced: str = "max_cost_usd is unenforced for a model whose price is unknown. Give it in `prices`."
    calls_ran_out: str = (
        "The model wanted more than {limit} tool calls, and had to answer without. Raise max_tool_calls."
    )
    sub_agent_cut_short: str = (
        "The sub-agent {agent} wanted more than {limit} tool calls, and had to answer without. "
        "Raise its max_tool_calls, or retry this run with a larger one."
    )
    nobody_raises: str = "A person would have been asked for more budget. In a rehearsal or an eval nobody is."
    estimated: str = "The provider didn't say what a call used, so its tokens and its cost are estimated."
    thinking_dropped: str = "The provider refused the model's earlier thinking, so it is left out from here on."
    files_refused: str = "The provider refused a file, so the model was told that it isn't shown: {cause}"
    files_withheld: str = "The provider refused a file, so {model} is not shown {names}. {cause}"
    too_many_files: str = "The request was too large for {model}, so it is no longer shown the oldest files: {names}."
    files_let_go: str = "For lack of room in its window, the model is no longer shown these files: {names}."
    other_set_aside: str = "A message that had no reply yet was set aside. {cause}"
    too_large_for_window: str = "It doesn't fit the window of {model}."
    never_checked: str = "Its turn ended before it was checked against the input_schema."
    withheld_from: str = "{what} is withheld from {model}, which refuses it. {cause}"
    a_result: str = "The result of a call to {tool}"
    an_earlier_message: str = "An earlier message"
    sentence_dropped: str = "A sentence was taken out of the summary of earlier steps, since {model} refuses it."
    cuts_put_back: str = "No model read the shortened transcript, so all that was cut from it has been put back."
    delivery_dropped: str = "The delivery for {key!r}, which no wait had taken, was dropped to make room for a new one."
    told_to_stop: str = "The model was told to stop repeating calls to {tools}."
    no_summary: str = "No summary was made: {reason}"
    empty_summary: str = "the model wrote none."
    hook_cut_off: str = "A hook was cut off: {reason}"
    duty_cut_off: str = "The {duty} step was cut off: {reason}"
    grader_skipped: str = "The grader was skipped: the run's budget is spent."
    late_warning: str = "The call {id} to {tool} was reported as outcome_unknown, and its result came later."
    late_usage: str = "A model call that was taken for lost ended later. Its tokens are counted."
    not_sent: str = "The call wasn't sent. {reason}"
    waiting_for: str = "{model}: {cause}"
    waiting_to_start: str = "its start: {cause}"
    waiting_for_share: str = "more of the budget of the run above it"
    waiting_for_worker: str = "another worker to do a step that one declined. {cause}"

    # To whoever sent a bad input
    malformed_input: str = 'The input must be like {{"agent": "desk", "input": "..."}}. {cause}'
    unreadable_input: str = (
        "The worker can't read the input. If that is encrypted, give every worker its codec. {cause}"
    )
    empty_input: str = "The input is empty. Give the agent something to do."
    long_input: str = (
        "The input takes {size:,} bytes, and the limit is {limit:,}. Give the agent a tool that reads it in parts."
    )
    long_context: str = (
        "The context takes {size:,} bytes, and the limit is {limit:,}. Pass ids in it, and let tools look up the rest."
    )
    close_after_of_run: str = "`close_after` is for a conversation. A run has the `deadline` of its budget."
    conversation_input: str = "A conversation has no input or after. Send each input as the signal message."
    long_request: str = "The input is too large."

    # To whoever sent a signal that was refused
    unknown_signal: str = "No signal has this name. There are: {names}."
    several_arguments: str = "A signal takes one argument."
    long_signal: str = "A signal may take {limit:,} bytes."
    no_files: str = "This run began on a release that takes no files."
    empty_message: str = "The message is empty."
    too_much_steering: str = "At most {limit:,} bytes of steering can wait for the model."
    too_many_messages: str = "At most {limit:,} messages can wait for the model."
    long_delivery: str = "A delivery may take {limit:,} bytes. Send an id, and give the agent a tool that fetches it."
    too_many_deliveries: str = "At most {limit:,} deliveries can be kept for waits that haven't begun."
    no_conversation: str = "This id is that of a plain run, and not of a conversation."
    closed: str = "The conversation has been closed. Begin one with another id."
    queue_full: str = "At most {count:,} messages, of {size:,} characters in all, can wait for their turn. Try later."
    turn_not_running: str = "That turn isn't running. Send the conversation a message."
    already_settled: str = "{id} was already {how}."
    settled_by: str = "{decision} by {by}"
    not_pending: str = "{id} is not pending. The run awaits: {awaited}."
    nothing: str = "nothing"
    edit_waits: str = (
        "{id} was already approved with other arguments. "
        "A worker has yet to check them, and if they aren't valid it is open again."
    )
    edit_invalid: str = "The arguments, which replace all the old ones, were not taken: {reason}"
    edit_withdrawn: str = "{id} was withdrawn while the arguments were being checked."
    decision_waits: str = "{id} was already {how}. The run above this sub-agent has yet to take that in."
    asked_again: str = "The call needs another approval, and has been asked about again."
    steered_already: str = "The message {id!r} was accepted before, and isn't added again."
    steer_id_taken: str = "Another message was already sent with the id {id!r}. Give this one an id of its own."
    is_question: str = "{id} is a question: answer or deny it."
    is_no_question: str = "{id} is not a question: approve or deny it."
