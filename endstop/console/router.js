// The address after `#`: `/SCREEN/ID?QUERY`.

import { queryString } from "./api.js";
import { h } from "./dom.js";
import { revealed } from "./values.js";

/** @typedef {{screen: string, id: string, query: URLSearchParams}} Route */

/** @returns {Route} */
export function currentRoute() {
  const [, path, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const [screen, ...rest] = path.split("/");
  return { screen: screen || "inbox", id: decoded(rest.join("/")), query: new URLSearchParams(query) };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

export function href(screen, id, query) {
  return `#/${screen}${id ? `/${encodeURIComponent(id)}` : ""}${queryString(query)}`;
}

export function runLink(id, text = id) {
  return h("a.id", { href: href("runs", id) }, revealed(text));
}

/** Takes the token out of `#token=T` or `#/ROUTE?token=T`, so that it stays out of the address bar and the history. */
export function takeToken() {
  const found = location.hash.match(/([#?&])token=([^&]*)&?/);
  if (!found) return null;
  const rest = location.hash.replace(found[0], found[1]).replace(/[?&]$/, "");
  history.replaceState(null, "", rest === "#" ? "#/" : rest);
  return decoded(found[2]);
}
