// Whether a worker is there, and the one way in which a page says that none is.

import { may } from "./account.js";
import { get, runPath } from "./api.js";
import { keepFresh } from "./connection.js";
import { h, setText } from "./dom.js";

const OFTEN = 4;
const SELDOM = 30;

const FOR_STAFF = "No worker is running, so nothing moves on. What you send is kept, and takes effect when one is back.";
const FOR_CUSTOMERS = "The agent is away just now. What you send is kept until it is back.";

export class Presence {
  element = h("p.no-worker", { role: "status" });
  isUp = true;
  #run = null;
  #isAwaited = false;
  #check;

  /** `onAnswer` is called after each answer that says that no worker is there, and when one is back. */
  constructor(signal, onAnswer = () => {}) {
    const ask = async () => {
      const run = this.#run;
      const isUp = !run || (await get(runPath(run, "/worker"), {}, signal)).is_up || !this.#run;
      const wasUp = this.isUp;
      this.#show(isUp);
      if (!isUp || !wasUp) onAnswer();
    };
    const seconds = () => (this.#isAwaited || !this.isUp ? OFTEN : SELDOM);
    // The page's own reading says what is wrong with the run or the server.
    this.#check = keepFresh(signal, ask, { seconds, onError: () => this.#show(true) });
  }

  /** Asks about the workers of this run, or of none. It asks more often while something `isAwaited` of them. */
  follow(run, isAwaited) {
    const isNews = Boolean(run) && (!this.#run || (isAwaited && !this.#isAwaited));
    [this.#run, this.#isAwaited] = [run, isAwaited];
    if (!run) this.#show(true);
    if (isNews) this.#check();
  }

  #show(isUp) {
    this.isUp = isUp;
    setText(this.element, isUp ? "" : may("inspect") || may("decide") ? FOR_STAFF : FOR_CUSTOMERS);
  }
}
