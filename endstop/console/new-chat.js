// How a chat begins: whom to talk with, in what context, and what one might say.

import { isCustomer, me } from "./account.js";
import { get } from "./api.js";
import { button, field, fill, h, select } from "./dom.js";
import { parseObject, pretty } from "./json.js";

export class NewChat {
  #offered = { agents: [] };
  #typed = h("input", { autocomplete: "off", spellcheck: "false", oninput: () => this.#suggest() });
  #context = h("textarea.code", { rows: 3, placeholder: '{"customer": "c7"}', spellcheck: "false" });
  #suggestions = h("div.suggestions", { role: "group", "aria-label": "Things to say" });
  #choice;
  #choosing;
  #options;

  /** `agent` and `context` are what has been chosen so far, and `say(text)` sends a suggestion. */
  constructor({ agent, context, say, signal }) {
    this.say = say;
    if (context) this.#context.value = pretty(context);
    this.#choice = select({ name: "agent", onchange: () => this.#suggest() }, [["", "Choose an agent"]], agent);
    this.#choosing = field(isCustomer() ? "Talk with" : "Agent", this.#choice);
    this.#choosing.hidden = isCustomer() && Boolean(agent || me.agents?.length === 1);
    const hint = "A JSON object for the agent's tools and policies. The model doesn't see it.";
    this.#options = h(
      "details",
      { hidden: Boolean(me.agents) || isCustomer() },
      h("summary", "More options"),
      h(
        "div.fold",
        field("An agent that isn't listed", this.#typed),
        !me.is_confined && field("Context", this.#context, hint),
      ),
    );
    const title = h("h2", isCustomer() ? "How can we help?" : "Talk with an agent");
    this.element = h("div.start", title, this.#choosing, this.#suggestions, this.#options);
    // Without the list, one can still name an agent.
    this.loading = get("agents", {}, signal)
      .catch(() => ({ agents: me.agents ?? [] }))
      .then((offered) => this.#offer(offered));
  }

  /** The `agent` and the `context` of the first message. It throws an error that says what is missing. */
  async choices() {
    await this.loading;
    if (!this.#agent) {
      this.#choice.focus();
      throw new Error("Choose an agent first.");
    }
    const context = this.#context.value.trim();
    return { agent: this.#agent, ...(context && { context: parseObject(context, "The context") }) };
  }

  get #agent() {
    return this.#typed.value.trim() || this.#choice.value;
  }

  #offer(offered) {
    const { agents, suggestions = {}, chat_context: context } = (this.#offered = offered);
    const present = [...this.#choice.options].map((option) => option.value);
    this.#choice.append(...agents.filter((name) => !present.includes(name)).map((name) => h("option", name)));
    const likely = Object.keys(suggestions).length ? Object.keys(suggestions) : agents;
    if (likely.length === 1) this.#choice.value ||= likely[0];
    if (isCustomer() && agents.length === 1) this.#choosing.hidden = true;
    if (!agents.length && !this.#agent) Object.assign(this.#options, { hidden: false, open: true });
    if (context) this.#context.value ||= pretty(context);
    this.#suggest();
  }

  #suggest() {
    const [, texts = []] = Object.entries(this.#offered.suggestions ?? {}).find(([name]) => name === this.#agent) ?? [];
    fill(
      this.#suggestions,
      texts.map((text) => button(text, (event) => event.detail < 2 && this.say(text))),
    );
  }
}
