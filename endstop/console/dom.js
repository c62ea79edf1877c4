// Building elements. A string only ever becomes a text node, so nothing that a model wrote can be markup.

/**
 * `h("a.link.quiet", {href, onclick}, "text", child)`. Attributes are optional. Lists of children are flattened,
 * and children and attributes that are null, undefined or false are left out.
 */
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return build(element, rest);
}

export function svg(tag, ...rest) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), rest);
}

function build(element, children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

const isShown = (value) => value !== null && value !== undefined && value !== false;

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isShown));
  return element;
}

/** Like `fill`, but it leaves the element alone if nothing would change, so that focus and selections last. */
export function refill(element, ...children) {
  const fresh = fill(element.cloneNode(), children);
  if (!fresh.isEqualNode(element)) element.replaceChildren(...fresh.childNodes);
}

export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function button(text, onclick, look = "") {
  return h(look ? `button.${look}` : "button", { type: "button", onclick }, text);
}

export function field(label, control, hint) {
  return h("label.field", h("span", label), control, hint ? h("small", hint) : null);
}

/** `choices` are pairs of a value and its text. A value that isn't among them is added. */
export function select(attributes, choices, value = "") {
  const all = choices.some(([each]) => each === value) ? choices : [...choices, [value, value]];
  return h(
    "select",
    attributes,
    all.map(([each, text]) => h("option", { value: each, selected: each === value }, text)),
  );
}

export function form(name, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h(name, { onsubmit }, children);
}

/** A `<details>` whose body is only made when it is opened. */
export function folded(summary, makeBody) {
  const details = h("details", h("summary", summary));
  details.addEventListener("toggle", () => details.append(h("div.fold", makeBody())), { once: true });
  return details;
}

/** Runs `work` unless `element` is still busy with the last. Disabling its buttons would take the focus away. */
export async function whileBusy(element, work) {
  if (element.ariaBusy) return;
  element.ariaBusy = "true";
  try {
    await work();
  } finally {
    element.ariaBusy = null;
  }
}

/** Tells those who use a screen reader. */
export function announce(text) {
  document.getElementById("announcer").textContent = text;
}

export function setTitle(text) {
  document.title = `${text} · Endstop`;
}
