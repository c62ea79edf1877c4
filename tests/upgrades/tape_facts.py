"""The facts that version 3 of the loop added, for the runs of which tapes are made."""

from datetime import UTC, datetime

from endstop import AgentQuotaSpentError, Budget, Call, Citation, CutShort, Pending, Turn, Usage, UserMessage
from endstop.loop.slots import ChildRunning
from endstop.records import outcomes as got
from endstop.records import signals
from endstop.records import steps as do
from endstop.records.events import Decided, SignalRefused
from endstop.records.findings import ProviderCall, Source
from endstop.records.messages import LaterMessage, Native
from endstop.records.models import Reply
from endstop.records.result import WorkSoFar
from endstop.records.spec import Changes, Rehearsal, Restrictions, Revision, SecondTry, Unfinished
from endstop.records.trail import Trail, TrailCall
from endstop.records.usage import SoFar

PAGE = "https://tides.example/oslo"
PAID = TrailCall(tool="pay", arguments='{"n":1}', status="ok", key="agent")
SECOND_TRY = SecondTry(
    sub_agents=(Unfinished(run_id="earlier/call_1", agent="helper", task="0" * 16),),
    agents=("agent", "helper"),
    budget=Budget(max_tool_calls=70),
    calls_made="They paid.",
)


class LaterFacts:
    """A part of a `World`. It also plays the runs above and below, as far as they talk to this one."""

    def maybe(self, chance, *values):
        """`values`, or none of them."""
        return values if self.random.random() < chance else ()

    # Signals

    def news_of_other_runs(self, children):
        """A parent always answers in the end, or its sub-agent would wait for good."""
        state, random = self.view.state, self.random
        if state.ending:
            return None
        if (state.funds.need and random.random() < 0.7) or (state.funds.need and not self.in_flight):
            return self.grant(state)
        if state.conduct.lock == "requested" and (not self.in_flight or random.random() < 0.3):
            return signals.Relay(id="", lock="held")
        for item in state.people.asks:
            if state.request.parent and (item.proposal or item.is_overdue) and not item.edit and not self.odd():
                return self.verdict(item)
        return self.from_sub_agent(random.choice(children)) if children and random.random() < 0.35 else None

    def grant(self, state):
        share, need, is_refused = state.request.parent, state.funds.need, self.random.random() < 0.3
        tokens = max(need.tokens, 1) + (0 if is_refused else self.random.choice([100, 20_000]))
        refused = ("max_tokens",) * is_refused
        grant = signals.Grant(
            max_tokens=share.max_tokens and tokens, max_cost_usd=None, more_time=None, refused=refused
        )
        return signals.Relay(id="", grant=grant)

    def verdict(self, item):
        id = item.pending.id
        if item.proposal and self.random.random() < 0.2:
            return signals.Relay(id=id, refusal=SignalRefused(signal="approve", reason="Another was first."))
        return signals.Relay(id=id, verdict=item.proposal or Decided(id=id, decision="expired"))

    def from_sub_agent(self, call_id):
        random, id = self.random, f"{call_id}.call_1-0a1b2c3d"
        [slot] = [slot for slot in self.view.state.slots if isinstance(slot, ChildRunning) and slot.call.id == call_id]
        until = datetime.fromtimestamp(self.now + random.choice([1, 60]), UTC)
        pending = Pending(id=id, kind="approval", agent="helper", tool="pay", arguments={}, expires_at=until)
        work = WorkSoFar(usage=Usage(output_tokens=900), done={"read": 2}, waiting={"pay": 1}, held_sub_agents=0)
        need = signals.Need(grants=slot.grants, tokens=slot.share.max_tokens or 900, cost_usd=0.5, work=work)
        return random.choice(
            [
                *[signals.Relay(id=id, pending=pending, key="agent/helper", defers=True)] * 2,
                signals.Relay(
                    id=id, proposal=Decided(id=id, decision=random.choice(["approved", "denied", "expired"]))
                ),
                signals.Relay(id=id, unused="It ended first."),
                signals.Relay(id=call_id, lock="requested"),
                signals.Relay(id=call_id, quota_wait=random.choice(["", "More money."])),
                *[signals.Relay(id=call_id, need=need)] * 3 * slot.share.gives_more,
            ]
        )

    def later_signal(self, state):
        steer = signals.Steer(text="Only once.", id=self.random.choice(["s1", "s2"]))
        others = [signals.QuotaChanged(), signals.Undone(effect="book {}"), signals.Resume()]
        return self.random.choice(
            [steer, steer, signals.CloseIfIdle(cursor=state.journal.cursor - self.odd()), *others]
        )

    def decision(self, id):
        item = self.view.state.open_item(id)
        if not (item and item.pending.kind == "budget") or self.random.random() < 0.4:
            return super().decision(id)
        larger = {limit: 2 * amount for limit, amount in item.pending.arguments.items()}
        edits = [
            None,
            None,
            larger,
            larger,
            dict.fromkeys(larger, 1),
            larger | {"max_tokens": None},
            {"max_cost_usd": -1},
        ]
        return signals.Approval(id=id, arguments=self.random.choice(edits))

    def about_an_earlier_turn(self, state):
        random = self.random
        if random.random() < 0.4:
            return signals.Undone(effect='book {"n": 1}', untrusted=self.maybe(0.2, "fetch"))
        if random.random() < 0.2:
            return random.choice([signals.Pause(), signals.CloseIfIdle(cursor=state.journal.cursor - self.odd(2))])
        id, after, _ = random.choice(state.chat.answered[-2:])
        failed = signals.FailedTurn(
            after=after,
            message_id=id,
            is_in_transcript=bool(state.transcript.messages) and random.random() < 0.7,
            steering=self.maybe(0.3, UserMessage(origin="steering", text="Also.")),
            calls_of_sub_agents=random.choice(["", "A sub-agent paid."]),
            all_calls=random.choice(["", "You paid."]),
            untrusted=self.maybe(0.2, "fetch"),
            more_calls=random.choice(["", "You have more calls."]),
            was_answered=random.random() < 0.3,
        )
        changes, second_try = random.choice([(None, None), (Changes(budget=Budget()), SECOND_TRY)])
        return signals.RetryTurn(id=f"retry@{after}", input=id, failed=failed, changes=changes, second_try=second_try)

    # Outcomes

    def troubled(self, step):
        """The outcome that this run's trouble gives the step, if any."""
        random, state = self.random, self.view.state
        match self.trouble, step:
            case "crashes", do.CallTool():
                return got.Lost(reason="lost", step_id=f"step-{len(self.journal)}")
            case "quota", do.CallModel() if step.patience and random.random() < 0.4:
                resets_at = datetime.fromtimestamp(self.now + 100, UTC)
                error = AgentQuotaSpentError(message="spent", quota="q", limit=1, used=1, resets_at=resets_at)
                hold = got.QuotaHold(cause="spent", error=error, waits=random.random() < 0.6)
                return got.Postponed(reason="quota", down=False, quota=hold)
            case "questions", do.CallTool():
                return got.NeedsPerson(kind="question", arguments={"question": "Which?"})
            case "refusals", do.CallModel() if self.is_refused(state, step):
                return got.Failed(kind="permanent", message="No.", status=400)
            case "searches", do.CallModel(trial=None) if random.random() < 0.7:
                stop = random.choice(["paused", "paused", "done"])
                turn = self.with_findings(
                    Turn(text="Found. ", calls=self.maybe(0.3 * (stop == "done"), Call(name="pay")))
                )
                is_answer = stop == "done" and not turn.calls and not self.spec.terminals
                verdict = got.Valid(value=turn.text) if is_answer else None
                return got.Replied(reply=Reply(turn=turn, stop=stop, usage=Usage(web_searches=1)), verdict=verdict)
            case _, do.Rule() | do.CallTool() if step.is_out_of_order and random.random() < 0.3:
                return got.OutOfOrder()
            case _, do.Rule() if not self.odd(0.3):
                if step.gate == "always" and not step.approved:
                    return got.NeedsPerson(kind="approval", arguments={"n": 1})
                return got.Ruled(rewritten=random.choice([None, None, {"n": 2}]))
            case _, do.Rule():
                denied = self.returned(step).result.model_copy(update={"status": "denied", "files": ()})
                return random.choice([got.Returned(result=denied), got.Lost(reason="lost")])
        return None

    def is_refused(self, state, step):
        """A provider that refuses one thing: strict schemas, or else any steering, file or long result."""
        if self.spec.settings.strict:
            return not step.without_strict
        messages = state.transcript.messages[: step.trial.end if step.trial else None]
        messages = messages[-1:] if step.trial and step.trial.is_alone else messages
        return any(
            not each.withheld
            and (each.file_tokens or getattr(each, "origin", "") == "steering" or "r" * 400 in each.text)
            for each in messages
        )

    def with_findings(self, turn):
        status = self.random.choice(["ok", "ok", "failed", "unfinished"])
        search = ProviderCall(id="s", tool="web_search", status=status, sources=(Source(url=PAGE, title="Tides"),))
        citations = self.maybe(0.6, Citation(url=PAGE, start=0, end=min(len(turn.text), 5), quote="At six."))
        return turn.model_copy(update={"provider_calls": (search,), "citations": citations})

    def with_later_facts(self, step, outcome):
        random, changes = self.random, {}
        match step, outcome:
            case do.Prepare(), got.Prepared() if random.random() < 0.15:
                kept = Restrictions(allowed_tools=("read",), rehearses=Rehearsal(run_id="earlier", step=1))
                changes = {"untrusted": ("memory",), "restrictions": kept if step.request.after else None}
            case do.ReadInput(may_wait=True), _ if self.odd():
                return got.Unavailable(message="The store is away.", patience=random.choice([1, 30]))
            case do.Inherit(), got.Inherited():
                return self.inherited(step, outcome)
            case do.CallModel(trial=None), got.Replied():
                return self.later_reply(outcome)
            case do.CallModel(), got.Failed() if random.random() < 0.4:
                changes = {"may_be_refusal": not outcome.text, "answer": random.choice(["", '{"n":'])}
                changes["provider_calls"] = self.maybe(0.2, ProviderCall(tool="web_search"))
            case do.CallModel() | do.Summarise() | do.Grade(), got.Lost():
                so_far = SoFar(sent=(self.now,), usage=Usage(input_tokens=70, output_tokens=3, estimated_calls=1))
                changes = random.choice([{}, {"so_far": so_far}, {"sent": (self.now,)}])
            case do.CallTool(), got.Returned() if step.call.name == "find_tools":
                changes = {"result": outcome.result.model_copy(update={"found": self.maybe(0.8, "rare")})}
            case do.CallTool(), got.Returned() if step.call.name == "rare" and random.random() < 0.5:
                changes = {"result": outcome.result.model_copy(update={"status": "invalid_arguments"})}
            case do.Collect(), got.Returned():
                changes = {"cut_short": self.maybe(0.3, CutShort(run_id=step.run_id, agent="helper", limit=3))}
                changes["untrusted"] = self.maybe(0.1, "fetch")
            case do.RunChild(), got.Done() if random.random() < 0.8:
                trail = Trail(
                    calls=random.choice([None, (PAID,)]), untrusted=self.maybe(0.1, "fetch"), used_approvals=()
                )
                changes = {"trail": trail.model_copy(update={"lost_workers": random.choice([0, 0, 0, 3])})}
            case do.CheckEdit(), got.Valid() if step.stored is not None:
                changes = {"value": {"n": "0"}}
            case _, got.Reverted(state="undo_failed"):
                changes = {"may_have_run": random.random() < 0.5}
            case _, got.Undid() if random.random() < 0.8:
                changes = {"quoted": ("book {}",) * len(outcome.undone), "untrusted": self.maybe(0.2, "fetch")}
        return outcome.model_copy(update=changes)

    def inherited(self, step, outcome):
        thought = Turn(text="Then.", native=Native(api="messages", model="first", items=({"thought": "t"},)))
        changes = {"untrusted": self.maybe(0.2, "fetch"), "messages": (*outcome.messages, *self.maybe(0.5, thought))}
        if step.trail_start is not None:
            changes |= {"trail": (PAID,), "trail_is_dropped": self.odd()}
        if step.later_start is not None:
            later = UserMessage(origin="steering", text="Later.")
            answer = self.random.choice(["", "", "r"])
            changes["later"] = (LaterMessage(message=later, message_id="m2", calls=step.later_start, answer=answer),)
        return outcome.model_copy(update=changes)

    def later_reply(self, outcome):
        random, reply, state = self.random, outcome.reply, self.view.state
        names = [tool.name for tool in self.spec.tools if tool.name not in ("pay", "helper", "wait", "transfer")]
        names += ["peek", "use_tool"] if self.spec.deferred else []
        calls = [
            call.model_copy(update={"name": random.choice(names)})
            if call.name == "read" and random.random() < 0.4
            else call
            for call in reply.turn.calls
        ]
        turn = reply.turn.model_copy(update={"calls": tuple(calls)})
        turn = self.with_findings(turn) if self.spec.settings.web_search and random.random() < 0.2 else turn
        usage = reply.usage.model_copy(update={"cache_read_tokens": reply.usage.input_tokens // 2 * self.odd(2)})
        changes = {"reply": reply.model_copy(update={"turn": turn, "usage": usage})}
        if self.odd(0.2):
            changes["revision"] = Revision(
                tools={"read": self.spec.tools[0].model_copy(update={"description": "New."})}
            )
        if self.odd():
            files = [file.id for each in state.transcript.messages for file in getattr(each, "files", ())]
            changes["unsent_files"] = tuple(files[:1])
        return outcome.model_copy(update=changes)
