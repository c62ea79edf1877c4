// A chat with any agent. Its conversation is on the server, so its address takes it up again anywhere.

import { isCustomer, may, mayStop } from "./account.js";
import { randomId } from "./api.js";
import { forEnding, forRequest } from "./apologies.js";
import { bubbleDrawer, liveBubble } from "./bubbles.js";
import { RecentChats } from "./chats.js";
import { Composer } from "./composer.js";
import { ask } from "./dialog.js";
import { announce, button, fill, h, refill, select, setText, setTitle } from "./dom.js";
import { markdown } from "./markdown.js";
import { NewChat } from "./new-chat.js";
import { empty, failure, loading } from "./notices.js";
import { Outbox } from "./outbox.js";
import { withoutLabels } from "./parts.js";
import { href } from "./router.js";
import { control, send, Underway } from "./sending.js";
import { Story } from "./story.js";
import { badge } from "./values.js";
import { watch } from "./watch.js";

const WHEN_BUSY = [
  ["queue", "Queue"],
  ["steer", "Steer"],
  ["interrupt", "Interrupt"],
];
// The next turn may begin between the two clicks of a double click, and the second isn't meant for it.
const DOUBLE_CLICK_MS = 1000;

const draftKey = (id) => `chat/${id || ""}`;
const explained = (error) => (isCustomer() ? forRequest(error) : error.message);

export function chatScreen(route, signal) {
  const chat = new Chat(route, signal);
  return h(`div.page.chat${isCustomer() ? ".for-customer" : ""}`, chat.recent.element, chat.element);
}

class Chat {
  #title = h("h1", { tabindex: -1, dir: "auto" });
  #state = h("span.chat-state");
  #links = h("div.buttons.controls");
  #body = h("div.talk");
  #closed = h("p.closed", { hidden: true });
  #whenBusy = select(
    { "aria-label": "While the agent is busy", title: "Wait for this turn, join it, or end it", hidden: true },
    WHEN_BUSY,
    "queue",
  );
  #stop = button("Stop", (event) => this.#stopTurn(event));
  #stoppedAt = -Infinity;
  // Only one of these is there at a time: the form that begins a chat, or the watch on one that has begun.
  #beginning = null;
  #watching = null;

  /** An address with an agent and an id is that of a chat whose first message may not have arrived. */
  constructor({ id, query }, signal) {
    Object.assign(this, { id: id || `chat-${randomId()}`, agent: query.get("agent") ?? "", signal });
    this.recent = new RecentChats(this.id, signal, (title) => this.#name(title));
    this.story = new Story(this.id);
    this.underway = new Underway(this.id, signal);
    this.underway.addEventListener("accepted", ({ detail }) => this.#beginning && this.#hasBegun(detail));
    this.outbox = new Outbox(this.story, this.underway, (sent) => this.composer.restore(sent));
    this.composer = new Composer(
      { key: draftKey(id), label: "Message", verb: "Send", send: (draft) => this.#send(draft), signal },
      this.#whenBusy,
      this.#stop,
    );
    this.composer.element.hidden = !may("start");
    this.#stop.hidden = true;
    this.element = h(
      "div.panel.conversation",
      h("header.heading", this.#title, this.#state, this.#links),
      this.#body,
      this.#closed,
      this.composer.element,
    );
    this.#name("Chat");
    const first = this.agent && this.underway.all.find((sent) => sent.isFirst);
    if (id && !first) this.#watch();
    else this.#showStart(first?.body?.context);
  }

  #name(title) {
    setText(this.#title, title);
    setTitle(title);
  }

  #showStart(context) {
    this.#name("New chat");
    if (!may("start"))
      return fill(this.#body, empty("You may read chats, but not begin one", "Choose one of the recent ones."));
    const say = (text) => this.#say(text);
    this.#beginning = new NewChat({ agent: this.agent, context, say, signal: this.signal });
    const content = h("div.content", this.#beginning.element, this.outbox.element);
    fill(this.#body, h("section.timeline", { tabindex: -1 }, content));
  }

  #hasBegun({ reply }) {
    this.#beginning = null;
    this.story.runId = this.id = reply.run_id;
    this.#setAddress({});
    this.#watch();
  }

  #setAddress(query) {
    history.replaceState(null, "", href("chat", this.id, query));
    this.composer.moveTo(draftKey(this.id));
  }

  async #send(draft) {
    // A message to a deleted chat would begin another under its id, with none of its context.
    if (!this.#closed.hidden) throw new Error("This chat takes no more messages. Your draft goes with you to a new one.");
    const choices = await this.#beginning?.choices();
    this.agent = choices?.agent ?? this.agent;
    if (!this.agent) throw new Error("The chat has yet to load.");
    if (this.#beginning) this.#setAddress({ agent: this.agent });
    const whenBusy = this.#whenBusy.hidden ? "queue" : this.#whenBusy.value;
    const body = choices ?? { agent: this.agent };
    send({ kind: "message", run: this.id, ...draft, when_busy: whenBusy, body, isFirst: Boolean(this.#beginning) });
    this.#watching?.timeline.scrollToEnd();
  }

  /** Sends a text from a button, and leaves the draft as it is. */
  #say(text) {
    this.composer.complain("");
    this.composer.box.focus();
    this.#send({ text, files: [] }).catch((error) => this.composer.complain(error.message));
  }

  #stopTurn({ timeStamp }) {
    this.composer.box.focus();
    if (timeStamp - this.#stoppedAt < DOUBLE_CLICK_MS) return;
    this.#stoppedAt = timeStamp;
    this.#watching.stop().catch((error) => this.composer.complain(explained(error)));
  }

  /** The buttons for a turn that failed or was stopped. Only staff may retry one, so a customer says it again. */
  #offer(message, { error, set_aside: setAside = [] }) {
    if (!may("start")) return [];
    const isStopped = error.category === "cancelled";
    const isSetAside = setAside.includes(message.id);
    const retry = () => {
      control(this.id, "retry", message.id);
      this.composer.box.focus();
      this.#watching.timeline.scrollToEnd();
    };
    // The model still has the files of a message that wasn't set aside.
    const { text, files } = message.original;
    const again = (event) => event.detail < 2 && this.#say(withoutLabels(text, files) || text);
    const edit = () => this.composer.reopen(this.id, message.original);
    return [
      may("control") && button("Retry", retry, isStopped ? "link.if-last" : ""),
      text !== null && [
        !may("control") && !isStopped && !isSetAside && button("Try again", again, "if-last"),
        isSetAside && button("Edit the message", edit),
      ],
    ];
  }

  #watch() {
    const { id, story, underway } = this;
    const giveUp = new AbortController();
    const signal = AbortSignal.any([this.signal, giveUp.signal]);
    const onError = (error, hasBegun) => {
      if (hasBegun && error.status !== 404) return error.isPassing || this.composer.complain(explained(error));
      if (error.status === 404) giveUp.abort();
      if (error.status === 404 && this.agent && !hasBegun) {
        this.#watching = null;
        return this.#showStart();
      }
      const title = error.status === 404 ? "There is no such chat" : "The chat can't be read";
      const retry = error.status !== 404 && this.#watching.refresh;
      fill(this.#body, failure(title, { message: explained(error) }, retry), this.outbox.element);
      if (error.status === 404) this.#showGone();
    };
    const outgoing = h("div");
    const onDetail = (detail) => {
      const { element } = this.#watching.timeline;
      if (!element.isConnected) {
        outgoing.append(this.outbox.element);
        fill(this.#body, element);
        this.#catchUp(detail.status, signal);
      }
      this.#showDetail(detail);
    };
    const offer = (message, result) => this.#offer(message, result);
    const makeDrawer = () => bubbleDrawer(story, { offer });
    const onEvent = (event, isNew) => this.#take(event, isNew);
    const options = { id, signal, underway, label: "Messages", makeDrawer, liveRow: liveBubble, drawQuestion: markdown };
    this.#watching = watch({ ...options, onDetail, onEvent, onError }, outgoing);
    if (!this.#body.firstChild) fill(this.#body, loading());
  }

  #catchUp({ state }, signal) {
    if (state === "idle" || state === "ended") return;
    this.story.findEarlierWaiting(signal).then(
      () => this.outbox.show(),
      (error) => signal.aborted || this.composer.complain(explained(error)),
    );
  }

  #take(event, isNew) {
    this.story.take(event);
    this.outbox.show();
    if (event.type !== "turn_ended" || !isNew) return;
    const { error, parsed } = event.result;
    if (!error) announce(`Reply: ${(typeof parsed === "string" ? parsed : JSON.stringify(parsed)).slice(0, 1000)}`);
    else if (error.category === "cancelled") announce("Stopped.");
    else announce(error.message ? `The turn failed: ${error.message}` : forEnding(error.category));
  }

  #showDetail({ summary, status }) {
    const isChat = summary.kind === "conversation";
    const isOpen = isChat && status.state !== "ended";
    const isBusy = isOpen && status.state !== "idle";
    this.agent = summary.agent || this.agent;
    this.recent.include({ ...summary, state: status.state });
    this.#stop.hidden = !isBusy || !mayStop();
    this.#whenBusy.hidden = !isBusy || !may("start") || isCustomer();
    if (isChat && !isOpen) this.#showOver("This chat is closed. ", "Begin a new one");
    this.element.classList.toggle("is-over", !isOpen);
    this.composer.element.hidden = !may("start") || (!isOpen && this.composer.isEmpty);
    if (isCustomer()) return;
    const state = isOpen ? badge(status.state) : h("span.badge.calm", isChat ? "closed" : "not a conversation");
    refill(this.#state, h("span.muted", status.agent || this.agent), state);
    const resume = status.state === "paused" && button("Resume", () => control(this.id, "resume"));
    const close = isOpen && button("Close…", () => this.#askClose(), "quiet");
    const steps = h("a.button.quiet", { href: href("runs", this.id) }, "Steps");
    refill(this.#links, may("control") && [resume, close], steps);
  }

  #showOver(why, invitation) {
    const onclick = () => this.composer.passTo(draftKey());
    refill(this.#closed, why, h("a", { href: "#/chat", onclick }, invitation));
    this.#closed.hidden = false;
  }

  #showGone() {
    this.#showOver("", "Begin a new chat");
    this.#name("Chat");
    this.recent.forget(this.id);
    this.#stop.hidden = this.#whenBusy.hidden = true;
    this.composer.element.hidden = this.composer.isEmpty;
    fill(this.#state);
    fill(this.#links);
  }

  #askClose() {
    const text = "It takes no more messages, and can't be opened again. Those that it has accepted are still answered.";
    const act = () => control(this.id, "close");
    return ask({ title: "Close this conversation?", body: h("p", text), verb: "Close it", act, isGrave: true });
  }
}
