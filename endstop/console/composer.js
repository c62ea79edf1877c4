// A box for a message, with attachments.

import { me } from "./account.js";
import { runPath, send as request } from "./api.js";
import { button, fill, form, h, whileBusy } from "./dom.js";
import { bytes } from "./format.js";
import { problemLine } from "./notices.js";
import { withoutLabels } from "./parts.js";
import { draftOf, inputOf, keepDraft, onDraft } from "./sending.js";

const LONGEST_NAME = 120;

/** @typedef {{text: string, files: {file: string, name: string}[]}} Draft Each file is a data URI. */

export class Composer {
  #key;
  #listening = new AbortController();
  #files = [];
  #reading = Promise.resolve();
  #chips = h("div.chips");
  #problem = problemLine();

  /** `send` is given a `Draft`. If it throws, the draft stays. The browser keeps it under `key`, for all tabs. */
  constructor({ key, label, verb, send, signal }, ...buttons) {
    this.signal = signal;
    this.box = h("textarea", {
      rows: 1,
      "aria-label": label,
      placeholder: label,
      onkeydown: (event) => this.#onKey(event),
      oninput: () => this.#keep(),
    });
    const picker = h("input", { type: "file", multiple: true, hidden: true });
    picker.addEventListener("change", () => {
      this.#attach([...picker.files]);
      picker.value = "";
    });
    const actions = h(
      "div.buttons",
      buttons, // These come and go, and so stand first, where no other button slides into their place.
      button("Attach", () => picker.click(), "quiet"),
      h("button.primary", verb),
    );
    this.element = form(
      "form.composer",
      () => this.#submit(send),
      this.#problem,
      this.#chips,
      h("div.entry", this.box, actions),
      picker,
    );
    const takeFiles = (event, { files }) => {
      if (!files.length) return;
      event.preventDefault();
      this.#attach([...files]);
    };
    this.box.addEventListener("paste", (event) => takeFiles(event, event.clipboardData));
    this.element.addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
    this.element.addEventListener("dragover", (event) => event.preventDefault());
    this.#listenAt(key);
    this.#show(draftOf(key));
  }

  /** Keeps the draft under another key from now on, as when a new chat gets its id. */
  moveTo(key) {
    keepDraft(this.#key, {});
    this.#listenAt(key);
    this.#keep();
  }

  /** Leaves the draft for another screen's box, before whatever that has already. */
  passTo(key) {
    const other = draftOf(key);
    this.moveTo(key);
    this.box.value = [this.box.value, other.text].filter(Boolean).join("\n");
    this.#setFiles([...this.#files, ...other.files]);
  }

  get isEmpty() {
    return !this.box.value.trim() && !this.#files.length;
  }

  /** Puts a draft before whatever has been typed since. */
  restore({ text, files = [] }) {
    this.box.value = [text, this.box.value].filter(Boolean).join("\n");
    this.#setFiles([...files, ...this.#files]);
    this.element.hidden = false;
    this.box.focus();
  }

  /** The same for a message that a run has. Its files are fetched, since the message only names them. */
  reopen(runId, { text, files }) {
    this.restore({ text: withoutLabels(text, files) });
    const fetched = async ({ id, name, media_type: type }) => {
      const response = await request("GET", runPath(runId, `/files/${encodeURIComponent(id)}`), {});
      return new File([await response.blob()], name, { type });
    };
    this.#attach(files.map(fetched));
  }

  complain(text) {
    this.#problem.textContent = text;
  }

  #listenAt(key) {
    this.#key = key;
    this.#listening.abort();
    this.#listening = new AbortController();
    onDraft(key, (draft) => this.#show(draft), AbortSignal.any([this.signal, this.#listening.signal]));
  }

  #keep() {
    keepDraft(this.#key, { text: this.box.value, files: this.#files });
  }

  #onKey(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    this.element.requestSubmit();
  }

  #submit(send) {
    return whileBusy(this.element, async () => {
      await this.#reading;
      if (this.isEmpty) return;
      const draft = { text: this.box.value, files: this.#files };
      this.complain("");
      try {
        const size = new Blob([JSON.stringify(inputOf(draft))]).size;
        if (size > me.limits.body_bytes)
          throw new Error(
            `This message takes ${bytes(size)} when it is sent, and the limit is ${bytes(me.limits.body_bytes)}.`,
          );
        await send(draft);
        this.box.value = this.box.value.replace(draft.text, "");
        this.#setFiles(this.#files.filter((file) => !draft.files.includes(file)));
      } catch (error) {
        this.complain(error.message);
      }
    });
  }

  #attach(chosen) {
    const reading = Promise.allSettled(chosen.map(async (file) => read(await file)));
    this.#reading = this.#reading.then(async () => {
      const outcomes = await reading;
      this.#setFiles([...this.#files, ...outcomes.flatMap((each) => each.value ?? [])]);
      this.complain(outcomes.flatMap((each) => each.reason?.message ?? []).join("\n"));
    });
  }

  #setFiles(files) {
    this.#show({ text: this.box.value, files });
    this.#keep();
  }

  #show({ text, files }) {
    if (this.box.value !== text) this.box.value = text;
    this.#files = files;
    const chip = (file) => {
      const remove = () => {
        this.#setFiles(this.#files.filter((other) => other !== file));
        this.box.focus();
      };
      return h(
        "span.label",
        file.name,
        h("button.link", { type: "button", "aria-label": `Remove ${file.name}`, onclick: remove }, "×"),
      );
    };
    fill(this.#chips, files.map(chip));
  }
}

function read(file) {
  return new Promise((resolve, reject) => {
    const refuse = (why) => reject(new Error(`${file.name} ${why}`));
    // The server tells any other kind by its bytes, since browsers often know no type for HEIC or an e-mail.
    if (/^(audio|video)\//.test(file.type)) return refuse("is audio or video, which can't be sent.");
    if (!file.size) return refuse("is empty.");
    if (file.size > me.limits.file_bytes) return refuse(`is over the limit of ${bytes(me.limits.file_bytes)}.`);
    const reader = new FileReader();
    reader.onload = () => resolve({ file: reader.result, name: [...file.name].slice(-LONGEST_NAME).join("") });
    reader.onerror = () => refuse("can't be read.");
    reader.readAsDataURL(file);
  });
}
