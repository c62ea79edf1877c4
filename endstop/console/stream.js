// Following a run's events. `EventSource` hides the status of a refusal and then gives up, so this reads the stream.

import { runPath, send, unreachable } from "./api.js";
import { backoff, isWanted, report, sleep } from "./connection.js";
import { parse } from "./json.js";

// The server sends a comment more often than this, so a longer silence is a dead connection.
const SILENCE_MS = 45_000;
const LIVE = ["text_delta", "answer_delta", "reasoning_delta", "text_reset"];

export const isLive = (event) => LIVE.includes(event.type);

/**
 * Gives `take` each event after the cursor, with no gap or repeat, until the run has ended or `signal` aborts.
 * A hidden tab lets go of its stream, since a browser has only six connections to a host.
 * It throws an `ApiError` that won't pass, as when the run has been deleted.
 */
export async function follow(id, after, signal, take) {
  let failures = 0;
  try {
    while (await isWanted(signal)) {
      const attempt = new AbortController();
      const both = AbortSignal.any([signal, attempt.signal]);
      document.addEventListener("visibilitychange", () => attempt.abort(), { signal: both });
      try {
        const response = await send("GET", runPath(id, "/events"), { query: { after }, signal: both });
        if (response.status === 204) return;
        report(take, true);
        for await (const event of eventsIn(response, attempt)) {
          if (event.type === "stream_error") throw unreachable(); // If it won't pass, the next request says so.
          failures = 0;
          if (!isLive(event)) {
            if (event.cursor <= after) continue;
            after = event.cursor;
          }
          take(event);
        }
      } catch (error) {
        if (!error.isPassing) throw error;
        if (!both.aborted) report(take, false);
        failures += 1;
      } finally {
        attempt.abort();
      }
      await sleep(backoff(failures), signal);
    }
  } finally {
    report(take, true);
  }
}

async function* eventsIn(response, attempt) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const timer = setTimeout(() => attempt.abort(), SILENCE_MS);
    const chunk = await reader.read().catch(() => null);
    clearTimeout(timer);
    if (!chunk) throw unreachable();
    if (chunk.done) return;
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop();
    // An event's JSON is on one line, and has its own type and cursor.
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => parse(line.slice(5)));
  }
}
