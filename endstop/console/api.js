// Requests to the server. Every URL is relative, so that the console works under any prefix.

import { parse } from "./json.js";

const PATIENCE_MS = 120_000;

/** Sends "refused" when the server no longer knows the caller. */
export const auth = new EventTarget();

let principal = null;

/** From now on the server refuses this page's requests if the cookie has become another user's. */
export const actAs = (id) => (principal = id);

/** `status` is 0 if no answer came. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  /** Whether the same request may work later. */
  get isPassing() {
    return [0, 401, 408, 429].includes(this.status) || this.status >= 500;
  }
}

export const unreachable = () => new ApiError("The server can't be reached.", 0);
export const runPath = (id, rest = "") => `runs/${encodeURIComponent(id)}${rest}`;

/** A list gives its name once for each value, and empty values are left out. */
export function queryString(query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const text = String(new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")));
  return text && `?${text}`;
}

/** Returns the `Response` if it is a success, and otherwise throws an `ApiError`. */
export async function send(method, path, { query, body, signal }) {
  const headers = { "X-Endstop": "1", ...(body && { "Content-Type": "application/json" }) };
  if (principal && path !== "me") headers["X-Endstop-Principal"] = principal;
  const options = { method, headers, signal, cache: "no-store", body: body && JSON.stringify(body) };
  const response = await fetch(`v1/${path}${queryString(query)}`, options).catch(() => null);
  if (!response) throw unreachable();
  if (response.ok) return response;
  if (response.status === 401 && !["session", "me"].includes(path)) auth.dispatchEvent(new Event("refused"));
  const { detail } = await response.json().catch(() => ({}));
  throw new ApiError(typeof detail === "string" ? detail : `The server answered ${response.status}.`, response.status);
}

async function request(method, path, { signal, ...options }) {
  const timeout = AbortSignal.timeout(PATIENCE_MS);
  const response = await send(method, path, { ...options, signal: AbortSignal.any([timeout, signal ?? timeout]) });
  const text = await response.text().catch(() => null);
  if (text === null) throw unreachable();
  return text ? parse(text) : null;
}

export const get = (path, query, signal) => request("GET", path, { query, signal });
export const post = (path, body = {}, query = {}) => request("POST", path, { body, query });
export const remove = (path) => request("DELETE", path, {});

/** The events after one cursor, through another. There are fewer if some are no longer kept. */
export async function journal(id, after, through, signal) {
  const events = [];
  while (after < through) {
    const page = await get(runPath(id, "/journal"), { after, limit: Math.min(through - after, 1000) }, signal);
    events.push(...page.events.filter((event) => event.cursor <= through));
    if (!page.more || !page.events.length) break;
    after = page.events.at(-1).cursor;
  }
  return events;
}

export function randomId() {
  return [...crypto.getRandomValues(new Uint8Array(8))].map((byte) => byte.toString(16).padStart(2, "0")).join("");
}
