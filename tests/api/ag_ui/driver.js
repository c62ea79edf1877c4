// Runs the official client. Each line of input is one `runAgent()` or an abort. Each line of output is one of its
// events, or what the client holds at the end.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const { HttpAgent } = createRequire(`${process.cwd()}/`)("@ag-ui/client");
const write = (line) => process.stdout.write(`${JSON.stringify(line)}\n`);
const agents = new Map();
let warnings = [];
console.warn = (...parts) => warnings.push(parts.join(" "));

async function run({ name, url, token, threadId, add, parameters }) {
  if (!agents.has(name)) agents.set(name, new HttpAgent({ url, threadId }));
  const agent = agents.get(name);
  Object.assign(agent, { url, headers: { Authorization: `Bearer ${token}` } });
  agent.addMessages(add);
  warnings = [];
  let ending;
  try {
    const { result } = await agent.runAgent(parameters, { onEvent: ({ event }) => void write({ event }) });
    ending = { result };
  } catch (error) {
    ending = { thrown: error.message };
  }
  write({ ...ending, messages: agent.messages, interrupts: agent.pendingInterrupts, warnings });
}

createInterface({ input: process.stdin }).on("line", (line) => {
  const command = JSON.parse(line);
  if (command.abort) agents.get(command.name).abortRun();
  else run(command);
});
