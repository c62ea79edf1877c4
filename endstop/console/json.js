// JSON that keeps each number as it was written, since a double would round a long id.

export const isSupported = "rawJSON" in JSON;

class Exact extends Number {
  #source;

  constructor(source) {
    super(source);
    this.#source = source;
  }

  toJSON() {
    return JSON.rawJSON(this.#source);
  }
}

export function parse(text) {
  return JSON.parse(text, (_, value, { source }) =>
    typeof value === "number" && String(value) !== source ? new Exact(source) : value,
  );
}

export function isObject(value) {
  return value !== null && typeof value === "object" && Object.getPrototypeOf(value) === Object.prototype;
}

/** Throws an error that says what is wrong, calling the text `what`. */
export function parseObject(text, what) {
  let value;
  try {
    value = parse(text);
  } catch (error) {
    throw new Error(`${what} must be JSON. ${error.message}.`);
  }
  if (!isObject(value)) throw new Error(`${what} must be a JSON object, in braces.`);
  return value;
}

/** What a model wrote may not be JSON, and is then returned as it is. */
export function parseOrKeep(text) {
  try {
    return parse(text);
  } catch {
    return text;
  }
}

export function pretty(value) {
  return JSON.stringify(value, null, 2);
}
