// Filters, which live in the address so that a view can be shared.

import { get } from "./api.js";
import { field, form, h, select } from "./dom.js";
import { href } from "./router.js";

let knownAgents = [];

/** A choice among the agents. Their names are added as they come. */
export function agentSelect(attributes, first, value, signal) {
  const element = select(attributes, [["", first], ...knownAgents.map((name) => [name, name])], value);
  const add = ({ agents }) => {
    knownAgents = agents;
    const present = [...element.options].map((option) => option.value);
    element.append(...agents.filter((name) => !present.includes(name)).map((name) => h("option", name)));
  };
  // The screen's own request says what is wrong.
  get("agents", {}, signal).then(add, () => {});
  return element;
}

export function agentFilter(query, signal) {
  return field("Agent", agentSelect({ name: "agent" }, "Any", query.get("agent") ?? "", signal));
}

export function labelFilter(query) {
  const value = query.getAll("label").join(", ");
  return field(
    "Labels",
    h("input", { name: "label", value, placeholder: "tenant=acme", autocomplete: "off", spellcheck: "false" }),
  );
}

/** Any change goes to the address, and so shows the screen anew. Times are kept there in UTC. */
export function filterForm(screen, ...fields) {
  const apply = () => {
    const query = Object.fromEntries(new FormData(element));
    // A comma only parts two labels where a key follows it, since a value may have one too.
    query.label = query.label.split(/,\s*(?=[^,=\s]+=)/).map((each) => each.trim());
    for (const { name, value } of element.querySelectorAll("[type=datetime-local]")) {
      query[name] = value && new Date(value).toISOString();
    }
    location.hash = href(screen, "", query);
  };
  const element = form("form.filters", apply, fields, h("button", { name: "apply" }, "Apply"));
  element.role = "search";
  element.addEventListener("change", ({ target }) => target.matches("select") && apply());
  return element;
}
