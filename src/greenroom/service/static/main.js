// Starts the page, and shows what the address names.

import { get, hasToken, keepToken, linkTo, pathOf, post, randomHex, signOut } from "./api.js";
import { Conversation } from "./conversation.js";
import { ask, complain, sendOnEnter } from "./dialogs.js";
import { $, h } from "./dom.js";
import { showDurable } from "./durable.js";
import { Inbox } from "./inbox.js";
import { List } from "./list.js";

const address = () => new URLSearchParams(location.hash.slice(1));

// A fragment never reaches a server or its log. It is taken out of the history too.
function takeToken() {
  const rest = address();
  if (!rest.has("token")) return;
  keepToken(rest.get("token").replaceAll(" ", "+"));
  rest.delete("token");
  history.replaceState(null, "", `#${rest}`);
}

function pageAt(place) {
  if (place.get("c")) return "conversation";
  if (place.has("inbox")) return "inbox";
  return place.has("actors") ? "durable" : "welcome";
}

function route() {
  takeToken();
  const place = address();
  const page = pageAt(place);
  const id = place.get("c");
  const turn = /^\d+$/.test(place.get("turn")) ? Number(place.get("turn")) : null;
  if (id && id === conversation?.id && !conversation.signal.aborted) return conversation.goTo(turn);
  leaving.abort();
  leaving = new AbortController();
  conversation = page === "conversation" ? new Conversation(id, turn, writable, leaving.signal, refresh) : null;
  if (page === "inbox") inbox.show(leaving.signal);
  if (page === "durable") showDurable(place.get("actors"), writable, leaving.signal);
  for (const each of ["welcome", "inbox", "durable", "conversation"]) $(each).hidden = each !== page;
  for (const each of ["inbox", "durable"]) $(`to-${each}`).ariaCurrent = each === page ? "page" : null;
  $("inspector").hidden = !conversation;
  $("sign-out").hidden = !hasToken();
  document.title = id ? `${id} · greenroom` : "greenroom";
  list.select(id);
}

async function startConversation() {
  const { new_id: offered } = await get("session");
  const fields = [
    ["Task", h("textarea", { name: "task", rows: 4, required: true, onkeydown: sendOnEnter })],
    ["Team", h("select", { name: "team" }, teams.map((name) => h("option", { value: name }, name)))],
    ["Id", h("input", { name: "id", required: true, value: offered })],
  ];
  const key = randomHex(16);
  ask({ title: "New conversation", fields, verb: "Start" }, async ({ id, team, task }) => {
    await post(pathOf(id, "/runs"), { team, task, new: true }, { "Idempotency-Key": key }).catch((error) => {
      throw error.status === 404 ? new Error(`The id ${id} is taken, or is not yours to use.`) : error;
    });
    location.hash = linkTo(id);
  });
}

addEventListener("unhandledrejection", (event) => {
  complain(event.reason);
  if (event.reason.status || event.reason.name === "AbortError") event.preventDefault(); // not the page's fault
});
takeToken();
const { teams, actors: reachesActors } = await get("session");
const writable = teams.length > 0;
const list = new List();
const inbox = new Inbox(writable);
const refresh = () => Promise.all([list.refresh(), inbox.refresh()]);
let conversation = null;
let leaving = new AbortController();

$("new").hidden = !writable;
$("new").onclick = startConversation;
$("to-durable").hidden = !reachesActors;
$("sign-out").onclick = signOut;
$("inspect").onclick = $("close-inspector").onclick = () => {
  $($("inspector").classList.toggle("open") ? "close-inspector" : "inspect").focus();
};
if (writable) $("hint").textContent = "Pick a conversation to watch, or start a new one.";
addEventListener("hashchange", route);
await refresh();
if (!location.hash && list.entries.length === 1) history.replaceState(null, "", linkTo(list.entries[0].id));
route();
