// What stands in for content that isn't there.

import { button, h } from "./dom.js";

export function loading() {
  return h("p.notice.loading", { role: "status" }, "Loading…");
}

export function empty(title, ...text) {
  return h("div.notice", h("strong", title), h("p", text));
}

export function failure(title, error, retry) {
  return h(
    "div.notice.failure",
    { role: "alert" },
    h("strong", title),
    h("p", error.message),
    retry && button("Try again", retry),
  );
}

/** A line for why something was refused. It takes no room while it is empty. */
export function problemLine() {
  return h("p.problem", { role: "alert" });
}
