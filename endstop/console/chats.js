// The recent conversations, beside a chat.

import { get } from "./api.js";
import { keepFresh } from "./connection.js";
import { h, refill } from "./dom.js";
import { ago } from "./format.js";
import { href } from "./router.js";
import { revealed } from "./values.js";

const MOST = 30;

/** `include(summary)` adds the open chat, which a listing may not have yet. */
export function recentChats(currentId, signal) {
  const list = h("ul.plain", h("li.muted", "Loading…"));
  let listed = null;
  let current = null;

  function show() {
    if (!listed || list.querySelector(":hover, :focus")) return;
    const all = new Map(
      [...listed, ...(current?.kind === "conversation" ? [current] : [])].map((run) => [run.id, run]),
    );
    const newest = [...all.values()].sort((a, b) => Date.parse(b.started_at) - Date.parse(a.started_at)).slice(0, MOST);
    const row = (run) => {
      const link = { href: href("chat", run.id), "aria-current": run.id === (current?.id ?? currentId) && "page" };
      return h(
        "li",
        h(
          "a",
          link,
          h("b", run.agent),
          h("small", run.state === "ended" ? "closed" : ago(run.started_at)),
          h("small.id", revealed(run.id)),
        ),
      );
    };
    refill(list, newest.length ? newest.map(row) : h("li.muted", "No recent chats."));
  }

  // Runs can't be filtered by kind. But only a conversation is ever idle, and a busy one is likely to be recent.
  async function load() {
    const pages = await Promise.all(
      [
        { state: "idle", limit: MOST },
        { top_level: true, limit: 100 },
      ].map((query) => get("runs", query, signal)),
    );
    listed = pages.flatMap((page) => page.runs).filter((run) => run.kind === "conversation");
    show();
  }

  keepFresh(signal, load, { seconds: 30, onError: (error) => listed ?? refill(list, h("li.muted", error.message)) });
  const include = (summary) => {
    current = summary;
    show();
  };
  return {
    include,
    element: h("nav.chats", { "aria-label": "Recent chats" }, h("a.button", { href: "#/chat" }, "New chat"), list),
  };
}
