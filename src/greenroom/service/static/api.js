// The HTTP API. The token travels only in a header, so event streams use fetch and not EventSource.

import { ask } from "./dialogs.js";
import { h } from "./dom.js";

const TOKEN = `token:${location.pathname}`;
let signingIn = null;

export const keepToken = (token) => sessionStorage.setItem(TOKEN, token);

export const pathOf = (id, rest = "") => `conversations/${encodeURIComponent(id)}${rest}`;

export const linkTo = (id) => `#${new URLSearchParams({ c: id })}`;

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

async function send(path, { body, headers, ...options }) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const reply = await fetch(path, {
      ...options,
      body: body && JSON.stringify(body),
      headers: {
        ...headers,
        ...(body && { "Content-Type": "application/json" }),
        ...(token && { Authorization: `Bearer ${token}` }),
      },
    });
    if (reply.ok) return reply;
    if (reply.status !== 401) {
      const { detail } = await reply.json().catch(() => ({}));
      throw Object.assign(new Error(detail ?? `The server replied ${reply.status}`), { status: reply.status });
    }
    if (token === sessionStorage.getItem(TOKEN)) await signIn();
  }
}

export const get = async (path, signal) => (await send(path, { signal })).json();

export const post = async (path, body, headers) => (await send(path, { method: "POST", body, headers })).json();

export const remove = (path) => send(path, { method: "DELETE" });

/** Calls `on(kind, data)` for each event, reconnecting until `signal` aborts or the server refuses. */
export async function follow(id, signal, on) {
  let last = "0";
  while (!signal.aborted) {
    try {
      const reply = await send(pathOf(id, "/events"), { signal, headers: { "Last-Event-ID": last } });
      for await (const event of events(reply)) {
        if (signal.aborted) return;
        last = event.id ?? last;
        on(event.event, JSON.parse(event.data));
      }
    } catch (error) {
      if (error.status && ![429, 502, 503, 504].includes(error.status)) throw error;
    }
    if (!signal.aborted) on("offline");
    await new Promise((resolve) => setTimeout(resolve, 1000));
  }
}

async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const blocks = (rest + piece.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const event = Object.fromEntries(block.split("\n").map((line) => line.match(/^(\w*):? ?(.*)/).slice(1)));
      if (event.event) yield event;
    }
  }
}
