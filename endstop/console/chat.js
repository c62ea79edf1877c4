// A chat with any agent. Its conversation is on the server, so its address takes it up again anywhere.

import { may, mayStop, me } from "./account.js";
import { post, randomId, runPath } from "./api.js";
import { bubbleDrawer, liveBubble } from "./bubbles.js";
import { recentChats } from "./chats.js";
import { Composer, inputOf } from "./composer.js";
import { ask } from "./dialog.js";
import { announce, button, field, fill, folded, h, refill, select, setText, setTitle } from "./dom.js";
import { agentSelect } from "./filters.js";
import { parseObject } from "./json.js";
import { empty, failure, loading } from "./notices.js";
import { Outbox } from "./outbox.js";
import { href } from "./router.js";
import { badge } from "./values.js";
import { watch } from "./watch.js";

const WHEN_BUSY = [
  ["queue", "Queue"],
  ["steer", "Steer"],
  ["interrupt", "Interrupt"],
];

export function chatScreen(route, signal) {
  const chat = new Chat(route, signal);
  return h("div.page.chat", chat.recent.element, chat.element);
}

class Chat {
  #title = h("h1", { tabindex: -1 }, "Chat");
  #state = h("span");
  #links = h("div.buttons.controls");
  #body = h("div.talk");
  #whenBusy = select(
    { "aria-label": "While the agent is busy", title: "Wait for this turn, join it, or end it", hidden: true },
    WHEN_BUSY,
    "queue",
  );
  #stop = button("Stop", () => this.#control("cancel"));
  #context = h("textarea.code", { rows: 2, placeholder: '{"customer": "c7"}', spellcheck: "false" });
  #watching = null;

  /** An address with an agent and an id is that of a chat whose first message may not have arrived. */
  constructor({ id, query }, signal) {
    Object.assign(this, { id: id || `chat-${randomId()}`, agent: query.get("agent") ?? "", signal });
    this.recent = recentChats(this.id, signal);
    this.outbox = new Outbox(
      this.id,
      (message) => this.#post(message),
      (message) => this.#edit(message),
    );
    const send = (draft) => this.#send(draft);
    this.composer = new Composer(
      { key: `chat/${id}`, label: "Message", verb: "Send", send, signal },
      this.#whenBusy,
      this.#stop,
    );
    this.composer.element.hidden = !may("start");
    this.#stop.hidden = true;
    this.element = h(
      "div.panel.conversation",
      h("header.heading", this.#title, this.#state, this.#links),
      this.#body,
      this.composer.element,
    );
    setTitle("Chat");
    if (id) this.#watch();
    else this.#showStart();
  }

  #showStart() {
    setText(this.#title, "New chat");
    if (!may("start"))
      return fill(this.#body, empty("You may read chats, but not begin one", "Choose one of the recent ones."));
    this.choice = agentSelect(
      { name: "agent", onchange: () => (this.agent = this.choice.value) },
      "Choose an agent",
      this.agent,
      this.signal,
    );
    const typed = h("input", {
      autocomplete: "off",
      spellcheck: "false",
      oninput: () => (this.agent = typed.value.trim() || this.choice.value),
    });
    const options = () => [
      field("An agent that isn't listed", typed),
      !me.is_confined &&
        field("Context", this.#context, "A JSON object for the agent's tools and policies. The model doesn't see it."),
    ];
    const start = h(
      "div.start",
      h("h2", "Talk with an agent"),
      field("Agent", this.choice),
      !me.agents && folded("More options", options),
    );
    fill(this.#body, h("section.timeline", { tabindex: -1 }, h("div.content", start, this.outbox.element)));
  }

  #send(draft) {
    if (!this.agent) {
      this.choice?.focus();
      throw new Error(this.choice ? "Choose an agent first." : "The conversation has yet to load.");
    }
    if (!this.#watching) {
      if (this.#context.value.trim()) draft.context = parseObject(this.#context.value, "The context");
      this.#setAddress({ agent: this.agent });
    }
    this.outbox.add({ ...draft, whenBusy: this.#whenBusy.hidden ? "queue" : this.#whenBusy.value });
    this.#watching?.timeline.scrollToEnd();
  }

  async #post(message) {
    const body = {
      agent: this.agent,
      input: inputOf(message),
      id: message.id,
      when_busy: message.whenBusy,
      context: message.context,
    };
    const reply = await post(`conversations/${encodeURIComponent(this.id)}/messages`, body);
    if (this.#watching || this.signal.aborted) return;
    this.id = reply.run_id;
    this.#setAddress({});
    this.#watch();
  }

  #setAddress(query) {
    history.replaceState(null, "", href("chat", this.id, query));
    this.composer.key = `chat/${this.id}`;
  }

  #edit(message) {
    this.composer.restore(message);
    this.composer.box.focus();
  }

  async #control(verb) {
    this.composer.complain("");
    this.composer.box.focus();
    await post(runPath(this.id, `/${verb}`)).catch((error) => this.composer.complain(error.message));
  }

  #watch() {
    const { id } = this;
    const giveUp = new AbortController();
    const onError = (error, hasBegun) => {
      if (hasBegun) return error.isPassing || this.composer.complain(error.message);
      if (error.status === 404 && this.agent) {
        giveUp.abort();
        this.#watching = null;
        return this.#showStart();
      }
      const title = error.status === 404 ? "There is no such conversation" : "The conversation can't be read";
      fill(this.#body, failure(title, error, this.#watching.refresh), this.outbox.element);
    };
    const outgoing = h("div");
    const unread = h("p.notice", "No worker has taken this conversation yet. Its messages are kept until one does.");
    const onDetail = (detail) => {
      const { element, latest } = this.#watching.timeline;
      unread.hidden = latest > 0 || detail.status.state === "ended" || this.outbox.element.hasChildNodes();
      if (!element.isConnected) {
        outgoing.append(this.outbox.element);
        fill(this.#body, element);
      }
      this.#showDetail(detail);
    };
    const signal = AbortSignal.any([this.signal, giveUp.signal]);
    const onEvent = (event, isNew) => this.#take(event, isNew);
    this.#watching = watch(
      {
        id,
        signal,
        label: "Messages",
        makeDrawer: () => bubbleDrawer(id),
        liveRow: liveBubble,
        onDetail,
        onEvent,
        onError,
      },
      unread,
      outgoing,
    );
    if (!this.#body.firstChild) fill(this.#body, loading());
  }

  #take(event, isNew) {
    if (event.type === "message_received") this.outbox.remove(event.id);
    if (event.type !== "turn_ended" || !isNew) return;
    const { error, parsed } = event.result;
    announce(
      error
        ? `The turn ended: ${error.message ?? error.category}`
        : `Reply: ${(typeof parsed === "string" ? parsed : JSON.stringify(parsed)).slice(0, 1000)}`,
    );
  }

  #showDetail({ summary, status }) {
    const isOpen = status.state !== "ended" && summary.kind === "conversation";
    const isBusy = isOpen && status.state !== "idle";
    this.agent = summary.agent || this.agent;
    setText(this.#title, status.agent || this.agent);
    setTitle(`Chat with ${status.agent || this.agent}`);
    refill(
      this.#state,
      isOpen
        ? badge(status.state)
        : h("span.badge.calm", summary.kind === "conversation" ? "closed" : "not a conversation"),
    );
    const resume = status.state === "paused" && button("Resume", () => this.#control("resume"));
    const close = isOpen && button("Close…", () => this.#askClose(), "quiet");
    refill(
      this.#links,
      may("control") && [resume, close],
      h("a.button.quiet", { href: href("runs", this.id) }, "Steps"),
    );
    this.#stop.hidden = !isBusy || !mayStop();
    this.#whenBusy.hidden = !isBusy || !may("start");
    this.composer.element.hidden = !may("start") || (!isOpen && this.composer.isEmpty);
    this.recent.include({ ...summary, state: status.state });
  }

  #askClose() {
    const body = h(
      "p",
      "It takes no more messages, and can't be opened again. Those that it has accepted are still answered.",
    );
    return ask({
      title: "Close this conversation?",
      body,
      verb: "Close it",
      act: () => post(runPath(this.id, "/close")),
      isGrave: true,
    });
  }
}
