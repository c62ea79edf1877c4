// What the browser keeps for us. It may refuse, when it is full or set to keep nothing, and the console then forgets.

import { parse } from "./json.js";

/** `area` is "localStorage" or "sessionStorage". */
export function recall(area, key) {
  try {
    return parse(window[area].getItem(`endstop:${key}`) ?? "null");
  } catch {
    return null;
  }
}

export function remember(area, key, value) {
  try {
    window[area].removeItem(`endstop:${key}`);
    if (value) window[area].setItem(`endstop:${key}`, JSON.stringify(value));
  } catch {
    // It still lasts as long as the page.
  }
}

export function forgetAll(area) {
  try {
    const ours = Object.keys(window[area]).filter((key) => key.startsWith("endstop:"));
    for (const key of ours) window[area].removeItem(key);
  } catch {
    // Then nothing was kept.
  }
}
