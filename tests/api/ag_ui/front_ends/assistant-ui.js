// assistant-ui's runtime for AG-UI, in React with no page, called as its composer and buttons call it.
import { HttpAgent } from "@ag-ui/client";
import { AssistantRuntimeProvider } from "@assistant-ui/core/react";
import { useAgUiRuntime } from "@assistant-ui/react-ag-ui";
import { createElement, useEffect } from "react";
import { create } from "react-test-renderer";
import { agentOf, callAsShown, drive } from "./driver.js";

drive(async (options, { onChange, onError }) => {
  const agent = agentOf(HttpAgent, options);
  const runtime = await new Promise((resolve) => {
    function Chat() {
      const runtime = useAgUiRuntime({ agent, onError });
      useEffect(() => resolve(runtime), []);
      return createElement(AssistantRuntimeProvider, { runtime });
    }
    create(createElement(Chat));
  });
  const { thread } = runtime;
  const tools = { paint: { description: "A front-end tool.", parameters: { type: "object" }, execute: () => "Painted." } };
  runtime.registerModelContextProvider({ getModelContext: () => ({ tools }) });
  thread.subscribe(onChange);

  const messages = () => thread.getState().messages;
  const buttons = () => messages().at(-1)?.content.filter(({ approval }) => approval && approval.approved === undefined) ?? [];
  const shown = (part) => (part.type === "tool-call" ? callAsShown(part.toolName, part.result) : part.text);
  const lastOfUser = () => messages().findLastIndex(({ role }) => role === "user");

  // Most of its actions return nothing to wait for.
  function untilOver(act) {
    return new Promise((resolve) => {
      let hasBegun = false;
      const stop = thread.subscribe(() => {
        if (thread.getState().isRunning) hasBegun = true;
        else if (hasBegun) resolve(stop());
      });
      act();
    });
  }

  return {
    view: () => ({
      shown: messages().flatMap(({ content }) => content.map(shown)).filter(Boolean),
      asked: runtime.unstable_getPendingInterrupts(),
      buttons: buttons().length,
    }),
    send(text, files = []) {
      const attachments = files.map(({ name, mimeType, value }) => ({
        id: name,
        name,
        type: "file",
        status: { type: "complete" },
        content: [{ type: "file", filename: name, mimeType, data: `data:${mimeType};base64,${value}` }],
      }));
      return untilOver(() => thread.append({ content: [{ type: "text", text }], attachments }));
    },
    decide(payloads) {
      const last = thread.getMessageByIndex(messages().length - 1);
      if (buttons().length && !payloads.some((it) => it.editedArgs)) {
        const parts = buttons().map(({ toolCallId }) => last.getMessagePartByToolCallId(toolCallId));
        return untilOver(() => parts.forEach((part, at) => part.respondToToolApproval(payloads[at])));
      }
      const entry = ({ id }, at) => ({ interruptId: id, status: "resolved", payload: payloads[at] });
      return untilOver(() => runtime.unstable_submitInterruptResponses(runtime.unstable_getPendingInterrupts().map(entry)));
    },
    regenerate: () => untilOver(() => thread.getMessageByIndex(messages().length - 1).reload()),
    edit(text) {
      const { composer } = thread.getMessageByIndex(lastOfUser());
      composer.beginEdit();
      composer.setText(text);
      return untilOver(() => composer.send());
    },
    stop: () => thread.cancelRun(),
  };
});
