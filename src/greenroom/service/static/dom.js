// Builds elements. A string that is given as a child is always text.

export const $ = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

export const dollars = (amount) => `$${amount.toFixed(amount < 1 ? 4 : 2)}`;

export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export const pretty = (value) => JSON.stringify(value, null, 2);

export function duration(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** Calls `work` now and then while the tab is in view, until `signal` aborts. A failure waits for the next time. */
export function every(ms, signal, work) {
  const timer = setInterval(async () => {
    try {
      if (!document.hidden) await work();
    } catch (error) {
      if (!error.status && !["AbortError", "TypeError"].includes(error.name)) throw error;
    }
  }, ms);
  signal?.addEventListener("abort", () => clearInterval(timer));
}

/** Keeps what is typed in a field under `key`, for as long as the tab lasts. Returns what clears it. */
export function keepDraft(field, key, signal) {
  const name = `draft:${location.pathname}:${key}`;
  field.value = sessionStorage.getItem(name) ?? "";
  field.addEventListener("input", () => sessionStorage.setItem(name, field.value), { signal });
  return () => {
    sessionStorage.removeItem(name);
    if (!signal?.aborted) field.value = "";
  };
}

export const initial = (name) => ([...name][0] ?? "?").toUpperCase();

/** Wraps async `work` so that calls during it cause one more call afterwards, however many they are. */
export function coalesced(work) {
  let busy = false;
  let again = false;
  return async () => {
    again = true;
    if (busy) return;
    busy = true;
    try {
      while (again) {
        again = false;
        await work();
      }
    } finally {
      busy = false;
    }
  };
}
