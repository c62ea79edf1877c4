// What is known of a conversation's messages, whichever pages of its journal have been read, and in whatever order.
//
// A message stands where the model read it, which may be long after it came. Until then it waits below all else. Each
// message has one row, which is moved and never made again, so that no page of the journal can draw it a second time.

import { journal } from "./api.js";
import { fill, h } from "./dom.js";
import { dateTime } from "./format.js";
import { message as content } from "./parts.js";
import { prose } from "./values.js";

const LOOK_BACK = 1000;
const FILE_LABEL = /^\[file: ([^\n]*)\]$/gm;
// No message's id can have a control character.
const STAFF = "\0staff@";

export function bubble(who, ...content) {
  return h(`li.bubble.${who}`, h("span.unseen", who === "user" ? "Message: " : "Agent: "), content);
}

/** A message that the model hasn't read has only the names of its files. */
export function unreadContent(words, names) {
  const chips = names.map((name) => h("span.label", name));
  return [words !== "" && prose(words), chips.length > 0 && h("div.chips", chips)];
}

/** Until a conversation has stored a message's files, its text has a label for each. */
export function messageContent(runId, text, files) {
  if (files.length) return content(runId, text, files);
  const names = [...text.matchAll(FILE_LABEL)].map(([, name]) => name);
  return unreadContent(text.replace(FILE_LABEL, "").trim(), names);
}

/** If this is the id of a turn's retry, the cursor after which that turn began. No other message can have such an id. */
export function retriedTurn(id) {
  const [, cursor] = id.match(/^retry@(\d+)(?:-\d+)?$/) ?? [];
  return cursor === undefined ? null : Number(cursor);
}

class Message {
  text = null;
  files = [];
  whenBusy = null;
  /** For a retry, the message that it takes up again. */
  original = this;
  #isWhole = false;
  #placedAt = 0;
  #fateAt = 0;
  #body = h("div", h("span.muted", "An earlier message"));
  #fate = h("small.fate");
  #row = bubble("user", this.#body, this.#fate);

  constructor(runId, id) {
    Object.assign(this, { runId, id, isFromStaff: id.startsWith(STAFF) });
  }

  /** As it is accepted, a message has no files yet, and a long text is cut. */
  receive({ text, time, when_busy: whenBusy }) {
    this.whenBusy = whenBusy;
    this.#row.title = dateTime(time);
    if (!this.#isWhole) this.#show(text, [], messageContent);
  }

  complete(text, files = []) {
    if (!this.#isWhole) this.#show(text, files, content);
    this.#isWhole = true;
  }

  /** Says what became of it at this event, unless a later one has said so. */
  tell({ cursor }, fate, tone = "calm") {
    if (cursor < this.#fateAt) return;
    this.#fateAt = cursor;
    fill(this.#fate, fate).className = `fate ${tone}`;
  }

  get isPlaced() {
    return this.#placedAt > 0;
  }

  /** Its row, to be put at this event, or null if it belongs to a later one. */
  placeAt({ cursor }) {
    if (cursor < this.#placedAt) return null;
    this.#placedAt = cursor;
    return this.#row;
  }

  #show(text, files, draw) {
    Object.assign(this, { text, files });
    fill(this.#body, draw(this.runId, text, files));
  }
}

export class Story {
  /** The message whose turn is running. It is null between turns, and if that turn began before the first page. */
  turn = null;
  /** The messages that the model has yet to read, by their ids and oldest first, each with `hasJoined` if it steers. */
  waiting = new Map();
  #earliest = 0;
  #latest = 0;
  // The messages that an event so far has taken out of the queue.
  #moved = new Set();
  #steering = new Map();
  #previous = null;
  #isMidReply = false;
  #messages = new Map();
  #turns = new Map();

  constructor(runId) {
    this.runId = runId;
  }

  message(id) {
    if (!this.#messages.has(id)) this.#messages.set(id, new Message(this.runId, id));
    return this.#messages.get(id);
  }

  /** The message that a `steered` event is of. What the staff tell the model has no id, and gets one here. */
  steering({ message_id: id, token, text, cursor }) {
    // Release 0.2.0 didn't name the message, so there it is known by its text.
    const isIt = (each) => each.whenBusy === "steer" && !each.isPlaced && text.startsWith(each.text.slice(0, 100));
    id ||= this.#steering.get(cursor) ?? ((!token && [...this.#messages.values()].find(isIt)?.id) || STAFF + cursor);
    this.#steering.set(cursor, id);
    return this.message(id);
  }

  /** A message may wait through a turn that is longer than a page. None that waits came before that turn's own. */
  async findEarlierWaiting(signal) {
    let [events, turn] = [[], this.turn];
    const hasCome = () =>
      turn && (this.message(turn).whenBusy || events.some((each) => isReceipt(each) && each.id === turn));
    for (let through = this.#earliest - 1; through > 0 && !hasCome(); through -= LOOK_BACK) {
      events = [...(await journal(this.runId, Math.max(0, through - LOOK_BACK), through, signal)), ...events];
      turn ??= events.findLast((event) => event.type === "turn_started")?.id;
    }
    const past = new Story(this.runId);
    for (const event of events) past.take(event);
    const queued = events
      .filter(isReceipt)
      .filter(({ id }) => past.waiting.get(id)?.hasJoined === false && !this.#moved.has(id));
    for (const event of queued) this.message(event.id).receive(event);
    this.waiting = new Map([...queued.map(({ id }) => [id, { hasJoined: false }]), ...this.waiting]);
  }

  /** The record of the turn that began after this cursor: its message's `id`, its `offer` of a retry, and `isRetried`. */
  turnAfter(cursor) {
    if (!this.#turns.has(cursor)) this.#turns.set(cursor, {});
    return this.#turns.get(cursor);
  }

  /** Follows the running turn and the messages that wait. An event that isn't the newest so far changes neither. */
  take(event) {
    if (event.cursor <= this.#latest) return;
    const { waiting } = this;
    switch (event.type) {
      case "message_received":
        this.message(event.id).receive(event);
        waiting.set(event.id, { hasJoined: false });
        break;
      case "steered": {
        const message = this.steering(event);
        message.complete(event.text, event.files);
        waiting.set(message.id, { hasJoined: true, isFromStaff: message.isFromStaff });
        this.#moved.add(message.id);
        break;
      }
      case "decided":
        if (isReply(this.#previous, event)) waiting.delete(this.#previous.message_id);
        break;
      case "turn_started":
        waiting.delete((this.turn = event.id));
        this.#moved.add(event.id);
        break;
      case "model_replied":
        this.#isMidReply = goesOn(event);
        break;
      case "model_started":
        for (const [id, { hasJoined }] of waiting) if (hasJoined && !this.#isMidReply) waiting.delete(id);
        break;
      case "turn_ended":
        for (const id of event.ids) {
          waiting.delete(id);
          this.#moved.add(id);
        }
        if (this.turn !== null && !event.ids.includes(this.turn)) break; // A message was only withdrawn.
        this.turn = null;
        this.#isMidReply = false;
        // A message that steered too late waits for a turn of its own. What the staff said goes unread.
        for (const [id, each] of waiting) each.isFromStaff ? waiting.delete(id) : (each.hasJoined = false);
    }
    this.#earliest ||= event.cursor;
    this.#latest = event.cursor;
    this.#previous = event;
  }
}

const isReceipt = (event) => event.type === "message_received";

/** A reply that its provider paused goes on in the next call, which reads no new message. */
export function goesOn({ kind, turn }) {
  return kind === "paused" || (turn.provider_calls ?? []).some((call) => call.status === "unfinished");
}

/** A message that answers an open question joins the turn, and settles the question in the very next event. */
export function isReply(before, decided) {
  const isNext = before?.type === "steered" && before.cursor + 1 === decided.cursor;
  return isNext && Boolean(before.message_id) && decided.decision === "answered";
}
