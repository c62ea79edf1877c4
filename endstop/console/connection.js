// Reading again and again: only while someone is looking, and with a word when the server is away.

import { setText } from "./dom.js";

const LONGEST_BACKOFF_MS = 5000;
const SHORTEST_GAP_MS = 400;

const failing = new Set();
const changes = new EventTarget();
let isSignedOut = false;

document.addEventListener("visibilitychange", () => changes.dispatchEvent(new Event("change")));

export function setSignedOut(value) {
  isSignedOut = value;
  changes.dispatchEvent(new Event("change"));
  show();
}

export function report(source, isWell) {
  if (isWell) failing.delete(source);
  else failing.add(source);
  show();
}

function show() {
  setText(document.getElementById("connection"), failing.size && !isSignedOut ? "Reconnecting…" : "");
}

export const backoff = (failures) => Math.min(250 * 2 ** failures, LONGEST_BACKOFF_MS);

export function sleep(ms, signal) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", wake);
      resolve();
    };
    const timer = setTimeout(wake, signal.aborted ? 0 : ms);
    signal.addEventListener("abort", wake);
  });
}

const nextChange = () => new Promise((resolve) => changes.addEventListener("change", resolve, { once: true }));

/** Waits until someone is signed in. */
export async function isSignedIn() {
  while (isSignedOut) await nextChange();
}

/** Waits until the tab is seen and signed in. It gives false if the screen has been left. */
export async function isWanted(signal) {
  while ((document.hidden || isSignedOut) && !signal.aborted) await nextChange();
  return !signal.aborted;
}

/**
 * Calls `work` now, every `seconds` if they are given, and soon after a failure that may pass, until `signal` aborts.
 * `seconds` may be a function, which is asked after each call.
 * Returns a function that asks for one more call. Calls never overlap, and slow ones are spaced out.
 */
export function keepFresh(signal, work, { seconds = 86_400, onError }) {
  let nudge;
  (async () => {
    let failures = 0;
    while (await isWanted(signal)) {
      nudge = new AbortController();
      const began = performance.now();
      try {
        await work();
        failures = 0;
      } catch (error) {
        if (signal.aborted) break;
        failures = error.isPassing ? failures + 1 : 0;
        onError(error);
      }
      report(work, !failures);
      const gap = Math.max(SHORTEST_GAP_MS, Math.min(performance.now() - began, LONGEST_BACKOFF_MS));
      await sleep(gap, signal);
      const pause = failures ? backoff(failures) : (typeof seconds === "function" ? seconds() : seconds) * 1000;
      await sleep(pause - gap, AbortSignal.any([signal, nudge.signal]));
    }
    report(work, true);
  })();
  return () => nudge?.abort();
}
