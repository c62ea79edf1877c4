// Keeping up with one run, for its own screen and for a chat: its state, its events and what it awaits.

import { get, journal, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { announce, button, h } from "./dom.js";
import { ItemCard, keyOf, subjectOf } from "./item.js";
import { Live } from "./live.js";
import { Presence } from "./presence.js";
import { control, Underway } from "./sending.js";
import { follow, isLive } from "./stream.js";
import { Timeline } from "./timeline.js";
import { UnderwayList } from "./underway.js";

const SLIDE_MS = 700;
const LOOK_BACK = 1000;

/**
 * @param {object} options
 * @param {(detail: {summary, status, pending, accepted, result}) => void} options.onDetail Given the run whenever it may have changed.
 * @param {(event: object, isNew: boolean) => void} options.onEvent Given the journal's last page, and then each new event.
 * @param {(error: Error, hasBegun: boolean) => void} options.onError
 * @param {Underway} [options.underway] For a screen that sends before the run exists, and so has one already.
 * @param {string[]} [options.drawsItself] The kinds of `Sent` that the screen draws. The others are listed here.
 * @param {(sent: object) => void} [options.onEdit] Takes refused steering back into the screen's box.
 * @param {(text: string) => Element} [options.drawQuestion] For a screen that doesn't show a question as plain text.
 * @param {...Element} foot Shown below the events.
 * @returns {{timeline: Timeline, live: Live, refresh: () => void, underway: Underway, presence: Presence, stop: () => Promise}}
 *   `stop` cancels the run, or the turn that this page shows as running, and never a later one.
 */
export function watch(options, ...foot) {
  const { id, signal, label, makeDrawer, liveRow, onDetail, onEvent, onError, onEdit } = options;
  const { underway = new Underway(id, signal), drawsItself = ["message"] } = options;
  const live = new Live(liveRow);
  const items = new Items(id, { signal, drawQuestion: options.drawQuestion });
  // With no worker no event comes, so what others send meanwhile has to be asked for.
  const presence = new Presence(signal, () => {
    live.stall(!presence.isUp);
    refresh();
  });
  const list = new UnderwayList({ onEdit });
  const showList = () => list.show(underway.all.filter((sent) => !drawsItself.includes(sent.kind) && !items.has(sent)));
  const below = [live.element, items.element, foot, list.element, presence.element];
  const timeline = new Timeline({ id, signal, makeDrawer, label }, below);
  let hasBegun = false;
  let isConversation = false;
  // The message whose turn is running, null between turns, and undefined if the events so far don't say.
  let turn;

  underway.run = id;
  underway.addEventListener("change", showList, { signal });
  underway.addEventListener("accepted", () => refresh(), { signal });

  function note(event) {
    live.take(event);
    underway.take(event);
    if (event.type === "turn_started") turn = event.id;
    if (event.type === "turn_ended" && event.ids.includes(turn)) turn = null;
  }

  async function stop() {
    if (!isConversation) return control(id, "cancel");
    for (let through = timeline.latest; turn === undefined && through > 0; through -= LOOK_BACK) {
      const events = await journal(id, Math.max(0, through - LOOK_BACK), through, signal);
      turn ??= events.findLast((event) => event.type === "turn_started")?.id;
    }
    const meant = turn ?? underway.all.find((sent) => sent.kind === "message" && sent.state !== "refused")?.id;
    return meant && control(id, "cancel", meant);
  }

  function take(event) {
    note(event);
    if (isLive(event)) return;
    timeline.add(event);
    if (event.type === "decided") items.settle(event);
    onEvent(event, true);
    refresh();
  }

  async function load() {
    const askedAt = performance.now();
    const detail = await get(runPath(id), {}, signal);
    if (!hasBegun) {
      for (const event of await timeline.showLatest(detail.status.cursor)) {
        note(event);
        onEvent(event, false);
      }
      hasBegun = true;
      if (detail.status.state !== "ended")
        follow(id, timeline.latest, signal, take).then(refresh, (error) => onError(error, true));
    }
    if (detail.status.state === "ended") live.clear();
    // An answer that is older than the stream would bring a settled item back.
    if (detail.status.cursor >= items.settledAt) items.show(detail.pending, askedAt);
    isConversation = detail.summary.kind === "conversation";
    underway.takeAccepted(detail.accepted, askedAt);
    presence.follow(detail.status.state === "ended" ? null : id, detail.status.state === "running" || hasAccepted());
    onDetail(detail);
  }

  const hasAccepted = () => underway.all.some((sent) => sent.state === "accepted");
  const seconds = () => (hasAccepted() ? 4 : 30);
  const refresh = keepFresh(signal, load, { seconds, onError: (error) => onError(error, hasBegun) });
  return { timeline, live, refresh, underway, presence, stop };
}

/** The run's open items. A settled one goes, since the journal has it, unless a person was typing into it. */
class Items {
  element = h("div.items");
  settledAt = 0;
  #cards = new Map();

  constructor(runId, cardOptions) {
    this.runId = runId;
    this.cardOptions = cardOptions;
  }

  /** Whether this is a decision that a card tells of. */
  has({ item }) {
    return [...this.#cards.values()].some((card) => card.item.id === item);
  }

  show(pending, askedAt) {
    const listed = new Map(pending.map((item) => [keyOf(item), { ...item, run_id: this.runId }]));
    for (const [key, item] of listed) {
      if (!this.#cards.has(key)) {
        this.#cards.set(key, new ItemCard(item, this.cardOptions));
        this.element.append(this.#cards.get(key).element);
        announce(
          item.kind === "question" ? "The agent has a question." : `${subjectOf(item)} needs ${item.kind}.`,
        );
      }
      this.#cards.get(key).update(item);
      this.#cards.get(key).confirm(item.decision, askedAt);
    }
    for (const key of this.#cards.keys()) if (!listed.has(key)) this.#close(key, "No longer waiting");
  }

  settle(event) {
    this.settledAt = event.cursor;
    for (const [key, card] of this.#cards)
      if (card.item.id === event.id) this.#close(key, event);
  }

  #close(key, how) {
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
    card.close();
    if (!card.hasUnfinishedWork) return remove();
    card.settle(how);
    card.element.append(h("div", button("Dismiss", remove)));
  }
}
