// The HTTP API. The token travels only in a header.

import { ask } from "./dialogs.js";
import { $, h } from "./dom.js";

const TOKEN = `token:${location.pathname}`;
let signingIn = null;
let isReloading = false;
let hasHeard = false; // whether the page has been given any data

/** Another token may be another tenant's, so nothing that was shown or typed under the last one stays. */
export function keepToken(token) {
  const last = sessionStorage.getItem(TOKEN);
  if (token === last) return;
  if (last !== null || hasHeard) sessionStorage.clear();
  sessionStorage.setItem(TOKEN, token);
  if (!hasHeard) return document.querySelector("dialog[aria-label='Sign in']")?.close();
  isReloading = true;
  document.body.hidden = true;
  location.reload();
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** Drafts go with the token. */
export function signOut() {
  sessionStorage.clear();
  history.replaceState(null, "", location.pathname);
  location.reload();
}

/** Like `JSON.parse`, but an integer that a number would round is kept as it was written. */
export function parse(text) {
  if (!JSON.rawJSON || !/[^.\d]\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, { source }) => (/^-?\d{16,}$/.test(source) ? JSON.rawJSON(source) : value));
}

/** A list gives its name once for each item. */
export function query(fields) {
  const pairs = Object.entries(fields).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  return new URLSearchParams(pairs.filter(([, value]) => value != null && value !== ""));
}

export const pathOf = (id, rest = "") => `conversations/${encodeURIComponent(id)}${rest}`;

export const linkTo = (id, turn) => `#${query({ c: id, turn })}`;

/** A browser would take these for a part of the path. */
export function requireId(id) {
  if ([".", ".."].includes(id) || !id.trim()) throw new Error(`"${id}" can't be an id, since no link could lead to it.`);
  return id;
}

export const randomHex = (bytes) =>
  [...crypto.getRandomValues(new Uint8Array(bytes))].map((n) => n.toString(16).padStart(2, "0")).join("");

function signIn() {
  const input = h("input", { name: "token", type: "password", autocomplete: "off", required: true, pattern: " *[!-~]+ *" });
  const text = sessionStorage.getItem(TOKEN) ? "That token was refused." : "This server needs its token.";
  signingIn ??= ask({ title: "Sign in", text, fields: [["Token", input]], verb: "Sign in" }, ({ token }) =>
    keepToken(token.trim()),
  ).then(() => (signingIn = null));
  return signingIn;
}

function unreachable(method) {
  $("offline").hidden = false;
  const doubt = method ? " It may not have got this, so check once it is back." : "";
  return Object.assign(new Error(`The server did not reply.${doubt}`), { status: 503 });
}

export async function send(path, { body, headers, ...options }) {
  for (;;) {
    if (isReloading) throw new DOMException("The token has changed", "AbortError");
    const token = sessionStorage.getItem(TOKEN);
    const request = fetch(path, {
      ...options,
      body: body && JSON.stringify(body),
      headers: {
        ...headers,
        ...(body && { "Content-Type": "application/json" }),
        ...(token && { Authorization: `Bearer ${token}` }),
      },
    });
    const reply = await request.catch((error) => {
      throw error.name === "TypeError" ? unreachable(options.method) : error;
    });
    // A proxy answers for a server that is gone, and a server for a store that is.
    if (!options.method || reply.ok) $("offline").hidden = ![502, 503, 504].includes(reply.status);
    hasHeard ||= reply.ok;
    if (reply.ok) return reply;
    if (reply.status !== 401) {
      const { detail } = await reply.json().catch(() => ({}));
      throw Object.assign(new Error(detail ?? `The server replied ${reply.status}`), { status: reply.status });
    }
    if (token === sessionStorage.getItem(TOKEN)) await signIn();
  }
}

export const get = async (path, signal) => parse(await (await send(path, { signal })).text());

/** The first `pages` of a listing, whose items are under `key`, and whether there are `more`. */
export async function getPages(path, fields, key, pages, signal) {
  const items = [];
  let after = null;
  do {
    const reply = await get(`${path}?${query({ ...fields, after })}`, signal);
    items.push(...reply[key]);
    after = reply.next;
  } while (after && --pages);
  return { items, more: after !== null };
}

export const post = async (path, body, headers) =>
  parse(await (await send(path, { method: "POST", body, headers })).text());

export const remove = (path) => send(path, { method: "DELETE" });
