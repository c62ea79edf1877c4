// What the browser keeps for the one who is signed in. All tabs share it, and it goes when the user changes.
// It is read from a copy in memory, so nothing waits for the disk.

import { parse } from "./json.js";

// Consoles under two prefixes of one host have two cookies, and so two users.
const NAME = `endstop:${location.pathname}`;
const STORE = "kept";

const otherTabs = new BroadcastChannel(`${NAME}:kept`);
const changes = new EventTarget();
const values = new Map();
// The keys that the browser wouldn't store, as when it is full. They last only as long as the page.
const unsaved = new Set();
let owner = null;
let database = null;

/** Reads what is kept for this principal, and removes whatever another has left. */
export async function openFor(id) {
  database ??= await connect().catch(() => null);
  const rows = await transact((store) => {
    store.delete(IDBKeyRange.upperBound([id]));
    store.delete(IDBKeyRange.lowerBound([id, []]));
    return store.getAll();
  }).catch(() => []);
  owner = id;
  for (const { key, json } of rows) values.set(key, parse(json));
}

/** Removes all that is kept for the user, and keeps nothing more. */
export async function forgetUser() {
  const id = owner;
  owner = null;
  values.clear();
  unsaved.clear();
  if (id) await transact((store) => store.delete(IDBKeyRange.bound([id], [id, []]))).catch(() => null);
}

export const kept = (key) => values.get(key) ?? null;
export const allKept = (prefix) => [...values].filter(([key]) => key.startsWith(prefix)).map(([, value]) => value);

/** Keeps JSON data, or with null removes it. `kept` has it at once, and the promise is of its being on the disk. */
export async function keep(key, value) {
  if (!owner) return;
  const row = { owner, key, json: JSON.stringify(value) };
  const writing = transact((store) => (value === null ? store.delete([owner, key]) : store.put(row)));
  otherTabs.postMessage(row);
  take(key, value, false);
  await writing.then(
    () => unsaved.delete(key),
    () => (value === null ? unsaved.delete(key) : unsaved.add(key)),
  );
}

/** Like `kept`, but sure to have what another tab has finished writing, whose word of that may still be on its way. */
export async function keptOnDisk(key) {
  const read = transact((store) => store.get([owner, key]));
  return read.then((row) => (row ? parse(row.json) : null), () => kept(key));
}

/** Calls `listener(value, isFromOtherTab)` at each change of a key that begins so, until `signal` aborts. */
export function onKept(prefix, listener, signal) {
  const hear = ({ detail }) => detail.key.startsWith(prefix) && listener(detail.value, detail.isFromOtherTab);
  changes.addEventListener("change", hear, { signal });
}

function take(key, value, isFromOtherTab) {
  if (value === null) values.delete(key);
  else values.set(key, value);
  changes.dispatchEvent(new CustomEvent("change", { detail: { key, value, isFromOtherTab } }));
}

otherTabs.onmessage = ({ data }) => data.owner === owner && take(data.key, parse(data.json), true);
window.addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());

function connect() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open(NAME, 1);
    request.onupgradeneeded = () => request.result.createObjectStore(STORE, { keyPath: ["owner", "key"] });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function transact(work) {
  return new Promise((resolve, reject) => {
    const transaction = database.transaction(STORE, "readwrite");
    const request = work(transaction.objectStore(STORE));
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
    transaction.commit(); // Otherwise a reload that comes at once could drop it.
  });
}
