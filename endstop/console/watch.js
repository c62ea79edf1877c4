// Keeping up with one run, for its own screen and for a chat: its state, its events and what it awaits.

import { get, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { announce, button, h } from "./dom.js";
import { ItemCard, keyOf, subjectOf, verdict } from "./item.js";
import { Live } from "./live.js";
import { follow, isLive } from "./stream.js";
import { Timeline } from "./timeline.js";

const SLIDE_MS = 700;

/**
 * @param {object} options
 * @param {(detail: {summary, status, pending, result}) => void} options.onDetail Given the run whenever it may have changed.
 * @param {(event: object, isNew: boolean) => void} options.onEvent Given the journal's last page, and then each new event.
 * @param {(error: Error, hasBegun: boolean) => void} options.onError
 * @param {...Element} foot Shown below all else.
 * @returns {{timeline: Timeline, refresh: () => void}}
 */
export function watch({ id, signal, label, makeDrawer, liveRow, onDetail, onEvent, onError }, ...foot) {
  const live = new Live(liveRow);
  const items = new Items(id, () => refresh());
  const timeline = new Timeline({ id, signal, makeDrawer, label }, live.element, items.element, foot);
  let hasBegun = false;

  function take(event) {
    live.take(event);
    if (isLive(event)) return;
    timeline.add(event);
    if (event.type === "decided") items.settle(event);
    onEvent(event, true);
    refresh();
  }

  async function load() {
    const detail = await get(runPath(id), {}, signal);
    if (!hasBegun) {
      for (const event of await timeline.showLatest(detail.status.cursor)) {
        live.take(event);
        onEvent(event, false);
      }
      hasBegun = true;
      if (detail.status.state !== "ended")
        follow(id, timeline.latest, signal, take).then(refresh, (error) => onError(error, true));
    }
    if (detail.status.state === "ended") live.clear();
    // An answer that is older than the stream would bring a settled item back.
    if (detail.status.cursor >= items.settledAt) items.show(detail.pending);
    onDetail(detail);
  }

  const refresh = keepFresh(signal, load, { seconds: 30, onError: (error) => onError(error, hasBegun) });
  return { timeline, refresh };
}

/** The run's open items. A settled one goes, since the journal has it, unless a person was typing into it. */
class Items {
  element = h("div.items");
  settledAt = 0;
  #cards = new Map();

  constructor(runId, onSettled) {
    this.runId = runId;
    this.onSettled = onSettled;
  }

  show(pending) {
    const listed = new Map(pending.map((item) => [keyOf(item), { ...item, run_id: this.runId }]));
    for (const [key, item] of listed) {
      if (!this.#cards.has(key)) {
        this.#cards.set(key, new ItemCard(item, { onSettled: this.onSettled }));
        this.element.append(this.#cards.get(key).element);
        announce(
          item.kind === "question" ? "The agent has a question." : `${subjectOf(item)} needs ${item.kind}.`,
        );
      }
      this.#cards.get(key).update(item);
    }
    for (const key of this.#cards.keys()) if (!listed.has(key)) this.#close(key, "Settled elsewhere", "ended");
  }

  settle(event) {
    this.settledAt = event.cursor;
    for (const [key, card] of this.#cards)
      if (card.item.id === event.id) this.#close(key, verdict(event), event.decision);
  }

  #close(key, text, decision) {
    const card = this.#cards.get(key);
    const remove = () => {
      if (card.element.contains(document.activeElement))
        this.element.closest(".timeline").focus({ preventScroll: true });
      card.element.remove();
      // Another card may slide under the pointer, and mustn't take a click that was meant for this one.
      if (!this.element.firstChild) return;
      this.element.style.pointerEvents = "none";
      setTimeout(() => (this.element.style.pointerEvents = ""), SLIDE_MS);
    };
    this.#cards.delete(key);
    if (card.isSettled || card.element.ariaBusy || !card.hasTypedText) return remove();
    card.settle(text, decision);
    card.element.append(h("div", button("Dismiss", remove)));
  }
}
