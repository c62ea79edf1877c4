// A window on a run's journal. However long that is, only a few hundred events are in the page.

import { journal } from "./api.js";
import { button, fill, h, setText, whileBusy } from "./dom.js";
import { problemLine } from "./notices.js";

const PAGE = 250;
const MOST_ROWS = 500;
const NEAR_END_PX = 60;

export class Timeline {
  // The window has the events after one cursor, through another. `latest` is the last that the run is known to have.
  #after = 0;
  #through = 0;
  latest = 0;
  /** Only the events after this cursor are ever shown, as for one turn of a conversation. */
  floor = 0;
  #isAtEnd = true;
  #lastTop = 0;
  /** For what came before the first event. It is shown only while the window begins there. */
  head = h("div.before");
  #rows = h("ol.rows");
  #problem = problemLine();
  #run;
  #draw;

  /**
   * `makeDrawer()` returns a function from an event to its row, its rows or null. That may remember the events before it.
   * `foot` is shown below the latest event.
   */
  constructor({ id, signal, makeDrawer, label }, ...foot) {
    this.#run = { id, signal, makeDrawer };
    this.#draw = makeDrawer();
    const move = (text, work) => button(text, () => this.#move(work));
    this.above = h(
      "div.buttons.more",
      { hidden: true },
      move("Show earlier", () => this.#showEarlier()),
      move("Go to the start", () => this.#showStart()),
    );
    this.below = h(
      "div.buttons.more",
      { hidden: true },
      move("Show later", () => this.#showLater()),
      move("Go to the latest", () => this.showLatest(this.latest)),
    );
    const content = h("div.content", this.head, this.above, this.#rows, this.below, this.#problem, foot);
    this.element = h("section.timeline", { tabindex: 0, "aria-label": label }, content);
    this.element.addEventListener("scroll", () => this.#noteScroll());
    const observer = new ResizeObserver(() => this.#isAtEnd && this.scrollToEnd());
    for (const each of [content, this.element]) observer.observe(each);
    signal.addEventListener("abort", () => observer.disconnect());
    // What a person has just opened must not scroll away.
    this.#rows.addEventListener("click", ({ target }) => target.closest("summary, button") && (this.#isAtEnd = false));
  }

  scrollToEnd() {
    this.#isAtEnd = true;
    this.element.scrollTop = this.element.scrollHeight;
    this.#lastTop = this.element.scrollTop;
  }

  /** Shows the page that ends at this cursor, and returns its events. */
  async showLatest(cursor) {
    const [after, events] = await this.#pageBefore(cursor);
    this.#restart(after, events);
    this.latest = Math.max(this.latest, this.#through);
    // The run may have gone on meanwhile.
    while (this.#through < this.latest && (await this.#showLater()));
    this.#showEdges();
    this.scrollToEnd();
    return events;
  }

  /** Takes the run's next event. One who is reading further up isn't disturbed, and can ask for the rest. */
  add(event) {
    const isFollowing = this.#through === this.latest && (this.#isAtEnd || this.#rows.childElementCount < MOST_ROWS);
    this.latest = event.cursor;
    if (isFollowing) this.#append([event]);
    this.#showEdges();
  }

  #noteScroll() {
    const { scrollTop, scrollHeight, clientHeight } = this.element;
    if (scrollHeight - scrollTop - clientHeight < NEAR_END_PX) this.#isAtEnd = true;
    else if (scrollTop < this.#lastTop) this.#isAtEnd = false;
    this.#lastTop = scrollTop;
  }

  #move(work) {
    return whileBusy(this.element, async () => {
      this.#isAtEnd = false;
      setText(this.#problem, "");
      await work().catch((error) => {
        setText(this.#problem, error.message);
        this.#problem.scrollIntoView({ block: "nearest" });
      });
      this.#showEdges();
      if (document.activeElement === document.body || document.activeElement.closest("[hidden]"))
        this.element.focus({ preventScroll: true });
    });
  }

  #read(after, through) {
    return journal(this.#run.id, after, through, this.#run.signal);
  }

  /** A page begins with a round or a conversation's turn, so that each result has its call. */
  async #pageBefore(through) {
    const after = Math.max(this.floor, through - PAGE);
    const events = await this.#read(after, through);
    const beginsRound = (event) => ["model_started", "turn_started"].includes(event.type);
    const start = after > this.floor ? events.findIndex(beginsRound) : -1;
    return start < 0 ? [after, events] : [events[start].cursor - 1, events.slice(start)];
  }

  #restart(after, events) {
    this.#after = this.#through = after;
    this.#draw = this.#run.makeDrawer();
    fill(this.#rows);
    this.#append(events);
  }

  async #showStart() {
    const through = Math.min(this.floor + PAGE, this.latest);
    this.#restart(this.floor, await this.#read(this.floor, through));
    this.#through = through;
    if (!this.#rows.firstChild) throw new Error("The start of this run is no longer kept.");
    this.element.scrollTop = 0;
  }

  async #showEarlier() {
    const before = this.#after;
    const [after, events] = await this.#pageBefore(before);
    if (!events.length) throw new Error("The events before these are no longer kept.");
    if (before !== this.#after) return;
    this.#keepingPlace(this.#rows.firstChild, () => {
      this.#rows.prepend(...rowsOf(events, this.#run.makeDrawer()));
      this.#after = after;
      while (this.#rows.childElementCount > MOST_ROWS) this.#through = drop(this.#rows.lastChild) - 1;
      this.#showEdges();
    });
  }

  /** Returns whether there were any. */
  async #showLater() {
    const through = Math.min(this.#through + PAGE, this.latest);
    const events = await this.#read(this.#through, through);
    this.#keepingPlace(this.#rows.lastChild, () =>
      this.#append(events.filter((event) => event.cursor > this.#through)),
    );
    this.#through = Math.max(this.#through, through);
    return events.length > 0;
  }

  #append(events) {
    this.#rows.append(...rowsOf(events, this.#draw));
    this.#through = events.at(-1)?.cursor ?? this.#through;
    while (this.#rows.childElementCount > MOST_ROWS) this.#after = drop(this.#rows.firstChild);
  }

  #keepingPlace(row, change) {
    const top = row?.getBoundingClientRect().top;
    change();
    if (row?.isConnected) this.element.scrollTop += row.getBoundingClientRect().top - top;
  }

  #showEdges() {
    this.above.hidden = this.#after <= this.floor;
    this.head.hidden = !this.above.hidden;
    this.below.hidden = this.#through >= this.latest;
  }
}

function rowsOf(events, draw) {
  return events.flatMap((event) => {
    const rows = [draw(event) ?? []].flat();
    for (const row of rows) row.dataset.cursor = event.cursor;
    return rows;
  });
}

/** Returns the row's cursor. */
function drop(row) {
  row.remove();
  return Number(row.dataset.cursor);
}
