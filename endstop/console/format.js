// Numbers and times in words.

const whole = new Intl.NumberFormat("en");
const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const moment = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
// A smaller amount of dollars has four digits after the point.
const FINE_BELOW = 0.1;

export const count = (number) => whole.format(number);
export const compact = (number) => short.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const dateTime = (iso) => moment.format(new Date(iso));
export const timeOfDay = (iso) => clock.format(new Date(iso));
export const tokensOf = (usage) => usage.input_tokens + usage.output_tokens;
export const secondsBetween = (from, to) => ((to ? Date.parse(to) : Date.now()) - Date.parse(from)) / 1000;

/** With `digits`, it has just so many after the point, as the lines of a column should. */
export function dollars(amount, digits, roundingMode) {
  if (amount > 0 && amount < 0.0001) return "<$0.0001";
  const most = digits ?? (amount > 0 && amount < FINE_BELOW ? 4 : 2);
  const form = { minimumFractionDigits: digits ?? 2, maximumFractionDigits: most, roundingMode };
  // A sum of doubles may fall a hair short of the true amount.
  return `$${Number(Number(amount).toFixed(10)).toLocaleString("en", form)}`;
}

/** A cost that isn't known is never zero. `isPartial` says that some runs' usage is missing from this one. */
export function cost(usage, isPartial = false, digits = undefined) {
  if (!usage) return "unknown";
  if (usage.cost_usd === null) return usage.llm_calls || isPartial ? "unknown" : "–";
  // "At least" would be false of an amount rounded up to a cent. Finer ones are rounded as usual, so that columns add up.
  const rounding = !digits && usage.cost_usd >= FINE_BELOW ? "floor" : undefined;
  if (usage.unpriced_calls || isPartial) return `≥ ${dollars(usage.cost_usd, digits, rounding)}`;
  return (usage.estimated_calls ? "≈ " : "") + dollars(usage.cost_usd, digits);
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  if (seconds < 7200) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.round(seconds / 3600)} h` : `${Math.round(seconds / 86400)} days`;
}

export function ago(iso) {
  const seconds = secondsBetween(iso);
  if (seconds < 60) return "just now";
  return seconds < 120 ? "1 min ago" : `${duration(seconds)} ago`;
}

export function bytes(size) {
  if (size < 1000) return `${size} B`;
  return size < 1e6 ? `${Math.round(size / 1000)} KB` : `${(size / 1e6).toFixed(1)} MB`;
}
