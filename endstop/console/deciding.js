// The buttons and forms by which a person decides an item. What is typed into them is kept as a draft.

import { isCustomer } from "./account.js";
import { budgetFields } from "./budget-item.js";
import { button, field, form, h } from "./dom.js";
import { parseObject } from "./json.js";
import { draftOf, keepDraft } from "./sending.js";
import { editable } from "./values.js";

const boxesIn = (element) => [...element.querySelectorAll("textarea, input")];
const isChanged = (box) => box.value !== box.defaultValue;

export class Choices {
  buttons = [];
  /** A question's box, which stands above the buttons. The `forms` open below them. */
  answer = null;
  forms = [];
  #key;
  #onOpen;
  // After a reload, the form whose draft has been accepted. The card shows that edit, so the form is put away.
  #sentForm = null;

  /** `decide(verb, makeFields)` is called for a choice. `makeFields` throws if what was typed won't do. */
  constructor(item, decide, onOpen) {
    this.#key = `item/${JSON.stringify([item.run_id, item.id])}`;
    this.#onOpen = onOpen;
    const edit = item.kind === "question" ? this.#offerAnswer(decide) : this.#offerApproval(item, decide);
    const reason = h("textarea", { name: "reason", rows: 2 });
    const [verb, told] = isCustomer() ? ["Skip", "You needn't give one."] : ["Deny", "The model is told this."];
    const hint = item.kind === "budget" ? "The run keeps the budget that it has." : told;
    const deny = () => decide("deny", () => ({ reason: reason.value }));
    this.#addForm(`${verb}…`, deny, field("Reason", reason, hint), h("button.danger", verb));
    for (const box of this.#boxes) {
      const key = `${this.#key}/${box.name}`;
      box.value = draftOf(key).text || box.defaultValue;
      box.addEventListener("input", () => keepDraft(key, { text: isChanged(box) ? box.value : "" }));
    }
    this.#open(this.forms.find((each) => boxesIn(each).some(isChanged)));
    if (edit && !edit.form.hidden && gives(edit.read, item.decision?.arguments)) this.#sentForm = edit.form;
  }

  get hasTypedText() {
    return this.#boxes.some((box) => isChanged(box) && !this.#sentForm?.contains(box));
  }

  lock(isLocked) {
    for (const box of this.#boxes) box.readOnly = isLocked;
    if (this.#sentForm) this.#open(isLocked ? null : this.#sentForm);
    if (!isLocked) this.#sentForm = null;
  }

  forgetDrafts() {
    for (const box of this.#boxes) keepDraft(`${this.#key}/${box.name}`, {});
  }

  get #boxes() {
    return [this.answer, ...this.forms].filter(Boolean).flatMap(boxesIn);
  }

  #offerAnswer(decide) {
    const text = h("textarea", { name: "answer", rows: 2 });
    const read = () => {
      if (!text.value.trim()) throw new Error("Write an answer first.");
      return { text: text.value };
    };
    this.answer = field("Your answer", text);
    this.buttons.push(button("Answer", () => decide("answer", read), "primary"));
  }

  #offerApproval(item, decide) {
    const { fields, read } = item.kind === "budget" ? budgetFields(item) : argumentFields(item);
    const unedited = () => {
      if (editing.hidden || !boxesIn(editing).some(isChanged)) return {};
      const what = item.kind === "budget" ? "limits" : "arguments";
      throw new Error(`You have changed the ${what}. Approve them as edited, or close the edit first.`);
    };
    this.buttons.push(button("Approve", () => decide("approve", unedited), "primary"));
    const approve = () => decide("approve", () => ({ arguments: read() }));
    const editing = this.#addForm("Edit…", approve, fields, h("button.primary", "Approve as edited"));
    return { form: editing, read };
  }

  /** With a button that shows it, in place of any other. */
  #addForm(name, submit, ...content) {
    const own = form("form", submit, content);
    own.opener = button(name, () => {
      this.#open(own.hidden ? own : null);
      this.#onOpen();
      if (!own.hidden) boxesIn(own)[0].focus();
    });
    this.buttons.push(own.opener);
    this.forms.push(own);
    return own;
  }

  #open(chosen) {
    for (const each of this.forms) {
      each.hidden = each !== chosen;
      each.opener.ariaExpanded = String(each === chosen);
    }
  }
}

function gives(read, edited) {
  try {
    return JSON.stringify(read()) === JSON.stringify(edited);
  } catch {
    return false; // A draft may not be JSON yet.
  }
}

function argumentFields(item) {
  const json = editable(item.arguments);
  const rows = Math.min(json.split("\n").length + 1, 16);
  const box = h("textarea.code", { name: "arguments", rows, spellcheck: "false" }, json);
  return { fields: field("Arguments", box), read: () => parseObject(box.value, "The arguments") };
}
