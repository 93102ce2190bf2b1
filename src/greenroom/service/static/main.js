// Starts the page, and shows the conversation that the address names.

import { get, keepToken, linkTo, pathOf, post, randomHex } from "./api.js";
import { Conversation } from "./conversation.js";
import { ask, complain, sendOnEnter } from "./dialogs.js";
import { $, h } from "./dom.js";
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

function route() {
  takeToken();
  const id = address().get("c");
  shown?.close();
  shown = id ? new Conversation(id, teams.length > 0, list.refresh) : null;
  $("welcome").hidden = Boolean(id);
  $("conversation").hidden = $("inspector").hidden = !id;
  document.title = id ? `${id} · greenroom` : "greenroom";
  list.select(id);
}

function startConversation() {
  const fields = [
    ["Task", h("textarea", { name: "task", rows: 4, required: true, onkeydown: sendOnEnter })],
    ["Team", h("select", { name: "team" }, teams.map((name) => h("option", { value: name }, name)))],
    ["Id", h("input", { name: "id", required: true, value: randomHex(4) })],
  ];
  const key = randomHex(16);
  ask({ title: "New conversation", fields, verb: "Start" }, async ({ id, team, task }) => {
    await post(pathOf(id, "/runs"), { team, task }, { "Idempotency-Key": key });
    location.hash = linkTo(id);
  });
}

addEventListener("unhandledrejection", (event) => complain(event.reason));
takeToken();
const teams = await get("teams");
const list = new List();
let shown = null;

$("new").hidden = !teams.length;
$("new").onclick = startConversation;
if (teams.length) $("hint").textContent = "Pick a conversation to watch, or start a new one.";
addEventListener("hashchange", route);
await list.refresh();
if (!address().has("c") && list.entries.length === 1) history.replaceState(null, "", linkTo(list.entries[0].id));
route();
