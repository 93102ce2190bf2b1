// A conversation's events. They are read with fetch, since an EventSource can't send the token.
//
// A browser keeps at most six connections to a server, for all its tabs together. So only the tab that was
// last used holds a stream. Any other asks for the summary now and then, and catches up when it has changed.

import { get, parse, pathOf, send } from "./api.js";

const POLL_MS = 1500;
const PASSING = [429, 502, 503, 504];

const tabs = new BroadcastChannel("greenroom");
let turn = null; // while this tab may hold the stream, what takes that away
let takenAt = 0;
let wake = () => {};

function takeTurn() {
  if (turn || document.hidden) return;
  turn = new AbortController();
  takenAt = Date.now() + Math.random(); // so that of two tabs that ask at once, one yields
  tabs.postMessage(takenAt);
  wake();
}

function yieldTurn() {
  turn?.abort();
  turn = null;
}

tabs.onmessage = ({ data }) => data > takenAt && yieldTurn();
addEventListener("focus", takeTurn);
addEventListener("pointerdown", takeTurn);
addEventListener("keydown", takeTurn);
document.addEventListener("visibilitychange", () => (document.hidden ? yieldTurn() : takeTurn()));

/** Calls `begin` on connecting, and `on(kind, data)` for each event, until `signal` aborts or the server refuses. */
export async function follow(id, signal, begin, on) {
  let cursor = "0";
  let known = null; // the last summary, as text

  async function read(until, isBrief) {
    if (!known) await begin();
    const headers = { "Last-Event-ID": cursor };
    const reply = await send(pathOf(id, "/events"), { signal: AbortSignal.any([signal, until.signal]), headers });
    for await (const event of events(reply)) {
      if (signal.aborted) return;
      cursor = event.id ?? cursor;
      const data = parse(event.data);
      on(event.event, data);
      if (event.event !== "status") continue;
      known = JSON.stringify(data);
      if (isBrief) return until.abort();
    }
    throw new Error("The stream has ended");
  }

  takeTurn();
  while (!signal.aborted) {
    try {
      if (turn) await read(turn, false);
      else if (!known || (!document.hidden && known !== JSON.stringify(await get(pathOf(id), signal)))) {
        await read(new AbortController(), true);
      }
    } catch (error) {
      if (error.status && !PASSING.includes(error.status)) throw error;
      if (error.name === "AbortError") continue;
      known = null;
      if (!signal.aborted) on("offline");
    }
    if (signal.aborted) return;
    await new Promise((resolve) => setTimeout((wake = resolve), POLL_MS));
  }
}

export async function* events(reply) {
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
