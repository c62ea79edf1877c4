// A conversation's turns: the failed ones among many, and one of them shown as a run.

import { get, journal, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { button, h, refill } from "./dom.js";
import { isLong } from "./effects.js";
import { ago, dateTime } from "./format.js";
import { Presence } from "./presence.js";
import { subjectLink } from "./relatives.js";
import { Timeline } from "./timeline.js";
import { badge } from "./values.js";

const GLIMPSE = 60;

/**
 * Like `watch`, for one turn. A running one is only read now and then, since its conversation's page is live.
 * `onNotBegun` is called for as long as its message may be waiting for a worker, or for the turns before it.
 */
export function watchTurn({ id, message, signal, label, makeDrawer, onDetail, onEvent, onError, onNotBegun }, ...foot) {
  const presence = new Presence(signal);
  const timeline = new Timeline({ id, signal, makeDrawer, label }, foot);
  let turn;

  async function load() {
    if (turn?.result) return;
    const [whole, { turns }] = await Promise.all([
      get(runPath(id), {}, signal),
      get(runPath(id, "/turns"), { message }, signal),
    ]);
    const [latest] = turns;
    const isAwaited = latest ? !latest.result : whole.status.state !== "idle" || whole.accepted.length > 0;
    const isOpen = isAwaited && whole.status.state !== "ended";
    presence.follow(isOpen ? id : null, isOpen);
    if (!latest && isOpen) return onNotBegun();
    if (!latest) throw new Error("This message has had no turn. It was withdrawn, or the conversation ended first.");
    timeline.floor = latest.after;
    const events = await (turn
      ? journal(id, timeline.latest, latest.through, signal)
      : timeline.showLatest(latest.through));
    for (const event of events) {
      if (turn) timeline.add(event);
      onEvent(event, Boolean(turn));
    }
    turn = latest;
    onDetail(asRun(turn, whole));
  }

  const refresh = keepFresh(signal, load, { seconds: 2, onError: (error) => onError(error, Boolean(turn)) });
  return { timeline, refresh, presence };
}

function asRun({ result = null, started_at, ended_at, agent, model, budget, steps, after, through }, whole) {
  const own = { agent, model, budget, step: steps, cursor: through - after };
  const ended = result && { state: "ended", ending: result.error?.category ?? "success", usage: result.usage };
  return {
    summary: { ...whole.summary, kind: "turn", started_at, ended_at },
    status: { ...(ended ?? whole.status), ...own },
    pending: [],
    // A turn has no result of its own if its conversation was terminated.
    result: result ?? whole.result,
  };
}

/** The list beside a conversation's steps. It takes the whole journal, so a long one's is only read on request. */
export class FailedTurns {
  element = h("section", { "aria-label": "Failed turns", hidden: true });
  #refresh;
  #start;
  #offer;

  constructor(id, signal) {
    const show = (...content) => {
      this.element.hidden = false;
      refill(this.element, h("h2", "Failed turns"), content);
    };
    const row = ({ message_id, input, ended_at: time, result, is_retried: isRetried }) =>
      h(
        "li",
        subjectLink({ run_id: id, message_id }, input.slice(0, GLIMPSE) || message_id),
        badge(result.error.category),
        h("small", { title: dateTime(time) }, ago(time), isRetried && ". It has been retried."),
      );
    const load = async () => {
      const { turns, more } = await get(runPath(id, "/turns"), { failed: true }, signal);
      show(
        turns.length ? h("ul.plain.related", turns.reverse().map(row)) : h("p.muted", "None."),
        more && h("p.muted", "Earlier ones aren't listed."),
      );
    };
    this.#start = () => {
      show(h("p.muted", "Loading…"));
      this.#refresh = keepFresh(signal, load, { onError: (error) => show(h("p.problem", error.message)) });
    };
    this.#offer = () => show(button("Find the failed turns", this.#start));
  }

  update({ summary, status }) {
    if (summary.kind !== "conversation" || this.#refresh) return;
    if (isLong(status)) this.#offer();
    else this.#start();
  }

  take(event) {
    const isRetry = event.type === "turn_started" && event.id.startsWith("retry@");
    if (isRetry || (event.type === "turn_ended" && event.result.error)) this.#refresh?.();
  }
}
