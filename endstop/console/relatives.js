// The ways from a run or a turn to what it comes from, and to its retry, its forks and its undos.

import { get, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { h, refill } from "./dom.js";
import { count } from "./format.js";
import { href } from "./router.js";
import { badge, revealed } from "./values.js";

/** A run, or with `message_id` one turn of a conversation. @typedef {{run_id: string, message_id?: string}} Subject */

export const subjectHref = ({ run_id: id, message_id: message }, more) => href("runs", id, { message, ...more });

export function subjectLink(subject, text) {
  const name = subject.message_id ? `${subject.run_id}, turn ${subject.message_id}` : subject.run_id;
  return text
    ? h("a", { href: subjectHref(subject) }, text)
    : h("a.id", { href: subjectHref(subject) }, revealed(name));
}

const compareLink = (fork, text) => h("a", { href: subjectHref(fork, { view: "compare" }) }, text);

export class Relatives {
  /** The answer to `GET /relatives`, or null until it has come. */
  found = null;
  /** What a reader should know first, for the top of the page. */
  banner = h("div.banner");
  element = h("section", { "aria-label": "Related runs", hidden: true });
  #start;
  #refresh;
  #hasEnded;

  constructor(subject, signal, onChange) {
    let isDue = true;
    const load = async () => {
      if (!isDue) return;
      const hadEnded = this.#hasEnded;
      this.found = await get(runPath(subject.run_id, "/relatives"), { message: subject.message_id }, signal);
      // Each reading replays the run, and an open one has neither a retry nor an undo.
      isDue = hadEnded || this.#hasEnded || this.found.forks.some((fork) => !fork.ending);
      this.#show(subject);
      onChange();
    };
    const onError = (error) => {
      this.element.hidden = false;
      refill(this.element, h("h2", "Related runs"), h("p.problem", error.message));
    };
    this.#start = () => {
      const refresh = keepFresh(signal, load, { seconds: 15, onError });
      return () => {
        isDue = true;
        refresh();
      };
    };
  }

  update(status) {
    const hadEnded = this.#hasEnded;
    this.#hasEnded = status.state === "ended";
    if (!this.#refresh) this.#refresh = this.#start();
    else if (hadEnded !== this.#hasEnded) this.#refresh();
  }

  /** A fork counts its model calls from 1, and a reader counts them as the original does. */
  get stepsBefore() {
    return this.found?.steps_before ?? 0;
  }

  #show(subject) {
    const { origin, retry, forks, more_forks: hasMore, undos } = this.found;
    const lastUndo = undos.at(-1);
    refill(
      this.banner,
      origin && h("p", originText(subject, origin, this.stepsBefore)),
      retry && h("p", "It was retried as ", subjectLink(retry), " ", stateBadge(retry)),
      lastUndo &&
        h(
          "p",
          lastUndo.ending ? "It has had an undo. " : "It is being undone. ",
          subjectLink(lastUndo, "See what still stands"),
        ),
    );
    const forkName = ({ origin: { step, message_id: message } }) =>
      `Fork ${message && !subject.message_id ? `of turn ${message} ` : ""}at step ${count(step + this.stepsBefore)}`;
    const rows = [
      origin && h("li", subjectLink(origin, "The original")),
      retry && h("li", subjectLink(retry, "Retry"), stateBadge(retry)),
      undos.map((undo, index) =>
        h("li", subjectLink(undo, index ? `Undo, attempt ${index + 1}` : "Undo"), stateBadge(undo)),
      ),
      forks.map((fork) =>
        h(
          "li",
          subjectLink(fork, forkName(fork)),
          stateBadge(fork),
          h("small", fork.is_rehearsal ? "A rehearsal. " : "With real effects. ", compareLink(fork, "Compare")),
        ),
      ),
      hasMore && h("li", h("a", { href: href("runs", "", { id: `${subject.run_id}/fork-` }) }, "All forks")),
    ]
      .flat()
      .filter(Boolean);
    this.element.hidden = !rows.length;
    refill(this.element, h("h2", "Related runs"), h("ul.plain.related", rows));
  }
}

/** An undo succeeds whatever it left standing, so that word would mislead. */
function stateBadge({ origin, state, ending }) {
  return badge(origin.relation === "undo" && ending === "success" ? "ended" : (ending ?? state));
}

function originText(subject, origin, stepsBefore) {
  if (origin.relation === "retry") return ["A retry of ", subjectLink(origin), "."];
  if (origin.relation === "undo") return ["An undo of ", subjectLink(origin), "."];
  return [
    "A fork of ",
    subjectLink(origin),
    ` at step ${count(stepsBefore + 1)}. `,
    compareLink(subject, "Compare the two"),
  ];
}
