// The HTTP API. The token travels only in a header.

import { ask } from "./dialogs.js";
import { h } from "./dom.js";

const TOKEN = `token:${location.pathname}`;
let signingIn = null;

export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);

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

export const query = (fields) =>
  new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null && value !== ""));

export const pathOf = (id, rest = "") => `conversations/${encodeURIComponent(id)}${rest}`;

export const linkTo = (id, turn) => `#${query({ c: id, turn })}`;

export const randomHex = (bytes) =>
  [...crypto.getRandomValues(new Uint8Array(bytes))].map((n) => n.toString(16).padStart(2, "0")).join("");

function signIn() {
  const input = h("input", { name: "token", type: "password", autocomplete: "off", required: true, pattern: "[!-~]+" });
  const text = sessionStorage.getItem(TOKEN) ? "That token was refused." : "This server needs its token.";
  signingIn ??= ask({ title: "Sign in", text, fields: [["Token", input]], verb: "Sign in" }, ({ token }) =>
    keepToken(token),
  ).then(() => (signingIn = null));
  return signingIn;
}

function unreachable(method) {
  const doubt = method ? " It may not have got this, so check once it is back." : "";
  return Object.assign(new Error(`The server did not reply.${doubt}`), { status: 503 });
}

export async function send(path, { body, headers, ...options }) {
  for (;;) {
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
