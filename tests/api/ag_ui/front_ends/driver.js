// Runs one chat of a front end. Each line of input is something that its user does. Each line of output is what the
// chat shows: at each change, and with `isDone` once the run that the user began is over.
import { createInterface } from "node:readline";

export function drive(open) {
  const write = (line) => process.stdout.write(`${JSON.stringify(line)}\n`);
  const realFetch = fetch;
  globalThis.fetch = (url, options) => {
    if (new URL(url).hostname === "127.0.0.1") return realFetch(url, options);
    process.stderr.write(`A front end asked for ${url}.\n`);
    process.exit(1);
  };
  console.log = console.info = console.warn = console.error = () => {};
  // assistant-ui reports a failed run to `onError`, and also rejects a promise that nobody holds.
  process.on("unhandledRejection", (error) => errors.includes(error.message) || errors.push(error.message));

  let chat;
  let errors = [];
  const report = { onChange: () => chat && write(chat.view()), onError: (error) => errors.push(error.message) };
  createInterface({ input: process.stdin }).on("line", async (line) => {
    const [action, ...given] = JSON.parse(line);
    if (action === "stop") return chat.stop();
    errors = [];
    try {
      if (action === "open") chat = await open(...given, report);
      else await chat[action](...given);
    } catch (error) {
      if (!errors.includes(error.message)) errors.push(error.message);
    }
    write({ ...chat?.view(), errors, isDone: true });
  });
}

// `source` is the class that the guide gives, or else empty.
export function agentOf(HttpAgent, { url, token, threadId, source }) {
  const Agent = source ? new Function("HttpAgent", `return ${source}`)(HttpAgent) : HttpAgent;
  return new Agent({ url, threadId, headers: { Authorization: `Bearer ${token}` } });
}

export const callAsShown = (name, result) => (result === undefined ? name : `${name}: ${result}`);
