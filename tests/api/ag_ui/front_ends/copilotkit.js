// CopilotKit's core, called as its `CopilotChat` and `useInterrupt` call it. Those come with a thousand packages.
import { CopilotKitCore, ɵInterruptState as InterruptState } from "@copilotkit/core";
import { HttpAgent } from "@copilotkit-client";
import { agentOf, callAsShown, drive } from "./driver.js";

drive((options, { onChange, onError }) => {
  const agent = agentOf(HttpAgent, options);
  const core = new CopilotKitCore({ agents__unsafe_dev_only: { default: agent } });
  core.addTool({ name: "paint", description: "A front-end tool.", handler: async () => "Painted." });
  core.subscribe({ onError: ({ error }) => onError(error) });
  const asked = new InterruptState();
  agent.subscribe({
    onMessagesChanged: () => void onChange(),
    onRunStartedEvent: () => asked.clear(),
    onRunFailed: () => asked.clear(),
    onRunFinishedEvent: ({ outcome, interrupts }) => void (outcome === "interrupt" && asked.setStandard(interrupts)),
  });
  const add = (message) => agent.addMessage({ id: crypto.randomUUID(), ...message });
  const dropFromLastMessage = (keep) =>
    agent.setMessages(agent.messages.slice(0, agent.messages.findLastIndex(({ role }) => role === "user") + keep));

  function shown({ role, content, toolCalls = [] }) {
    if (role === "tool") return [];
    const resultOf = (id) => agent.messages.find((each) => each.toolCallId === id)?.content;
    const calls = toolCalls.map((call) => callAsShown(call.function.name, resultOf(call.id)));
    return [Array.isArray(content) ? content[0].text : content, ...calls].filter(Boolean);
  }

  return {
    view: () => ({ shown: agent.messages.flatMap(shown), asked: asked.pending?.interrupts ?? [] }),
    send(text, files = []) {
      const parts = files.map(({ name, mimeType, value }) => ({
        type: /^(image|audio|video)/.exec(mimeType)?.[0] ?? "document",
        source: { type: "data", mimeType, value },
        metadata: { filename: name },
      }));
      add({ role: "user", content: parts.length ? [{ type: "text", text }, ...parts] : text });
      return core.runAgent({ agent });
    },
    decide(payloads) {
      const { interrupts } = asked.pending;
      const { resume, toolResults } = payloads.map((it, at) => asked.resolve(it, interrupts[at].id, agent.messages)).at(-1);
      for (const result of toolResults) add({ role: "tool", ...result });
      return core.runAgent({ agent, resume });
    },
    regenerate() {
      dropFromLastMessage(1);
      return core.runAgent({ agent });
    },
    edit(text) {
      dropFromLastMessage(0);
      return this.send(text);
    },
    stop: () => core.stopAgent({ agent }),
  };
});
