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

/** A small amount keeps two digits that are not zero. */
export function dollars(amount) {
  const places = amount >= 1 || amount <= 0 ? 2 : Math.max(4, 1 - Math.floor(Math.log10(amount)));
  return `$${amount.toFixed(Math.min(places, 12))}`;
}

export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

export const pretty = (value) => JSON.stringify(value, null, 2);

export function duration(seconds) {
  if (seconds < 60) return `${Math.floor(seconds)} s`;
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return hours < 24 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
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

/** Like `every`, for work whose cost grows with the store. The longer it takes, the less often it is done. */
export function poll(ms, signal, work) {
  let restsUntil = 0;
  every(ms, signal, async () => {
    const began = Date.now();
    if (began < restsUntil) return;
    restsUntil = Infinity;
    await work().finally(() => (restsUntil = Date.now() + Math.min(60_000, 4 * (Date.now() - began))));
  });
}

/** A value that is kept under `key` for as long as the tab lasts. */
export function kept(key, initially) {
  const name = `kept:${location.pathname}:${key}`;
  return {
    get: () => JSON.parse(sessionStorage.getItem(name)) ?? initially,
    set: (value) => sessionStorage.setItem(name, JSON.stringify(value)),
  };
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

/** Wraps async `work` so that calls during it cause one more call afterwards. Each waits for that one too. */
export function coalesced(work) {
  let busy = null;
  let again = false;
  async function drain() {
    try {
      while (again) {
        again = false;
        await work();
      }
    } finally {
      busy = null;
    }
  }
  return () => {
    again = true;
    return (busy ??= Promise.resolve().then(drain));
  };
}
