// Starts the page, and shows what the address names.

import { showActor } from "./actor.js";
import { get, hasToken, keepToken, linkTo, signOut } from "./api.js";
import { Conversation } from "./conversation.js";
import { closeDialogs, complain } from "./dialogs.js";
import { $, keepDraft, poll } from "./dom.js";
import { showFleet } from "./fleet.js";
import { Inbox } from "./inbox.js";
import { List } from "./list.js";
import { startConversation } from "./start.js";

const POLL_MS = 4000;

const address = () => new URLSearchParams(location.hash.slice(1));

// A fragment never reaches a server or its log. It is taken out of the history too.
function takeToken() {
  const rest = address();
  if (!rest.has("token")) return;
  const token = rest.get("token").replaceAll(" ", "+");
  rest.delete("token");
  history.replaceState(null, "", `#${rest}`);
  keepToken(token);
}

function pageAt(place) {
  if (place.get("c")) return "conversation";
  if (place.has("inbox")) return "inbox";
  return place.has("actors") ? "durable" : "welcome";
}

function route() {
  const place = address();
  const page = pageAt(place);
  const id = place.get("c");
  const turn = /^\d+$/.test(place.get("turn")) ? Number(place.get("turn")) : null;
  if (id && id === conversation?.id && !conversation.signal.aborted) return conversation.goTo(turn);
  leaving.abort();
  closeDialogs();
  leaving = new AbortController();
  conversation = page === "conversation" ? new Conversation(id, turn, leaving.signal, refresh) : null;
  if (page === "inbox") inbox.show(leaving.signal);
  if (page === "durable" && place.get("actors")) showActor(place.get("actors"), session, leaving.signal, refresh);
  else if (page === "durable") showFleet(place, session, leaving.signal);
  for (const each of ["welcome", "inbox", "durable", "conversation"]) $(each).hidden = each !== page;
  for (const each of ["inbox", "durable"]) $(`to-${each}`).ariaCurrent = each === page ? "page" : null;
  $("inspector").hidden = !conversation;
  $("sign-out").hidden = !hasToken();
  document.title = [id || place.get("actors"), "greenroom"].filter(Boolean).join(" · ");
  list.select(id);
}

async function countStuck() {
  if (!reachesActors) return;
  const { count, is_all: isAll } = await get("actors/count?status=stuck&up_to=999");
  $("stuck-count").textContent = count ? `${count}${isAll ? "" : "+"} stuck` : "";
  $("to-durable").href = count ? "#actors&status=stuck" : "#actors";
}

addEventListener("unhandledrejection", (event) => {
  complain(event.reason);
  if (event.reason.status || event.reason.name === "AbortError") event.preventDefault(); // not the page's fault
});
addEventListener("hashchange", takeToken); // from the start, since the next line may wait for a token
takeToken();
const session = await get("session");
const { teams, may_create: mayCreate, writable, knows_user: knowsUser, actors: reachesActors } = session;
const list = new List(writable);
const inbox = new Inbox(reachesActors);
const refresh = () => Promise.all([list.refresh(), inbox.refresh(), countStuck()]);
let conversation = null;
let leaving = new AbortController();

keepDraft($("user"), "user");
$("user").hidden = knowsUser || !writable;
$("new").onclick = startConversation;
$("to-durable").hidden = !reachesActors;
$("sign-out").onclick = signOut;
$("inspect").onclick = $("close-inspector").onclick = () => {
  $($("inspector").classList.toggle("open") ? "close-inspector" : "inspect").focus();
};
if (mayCreate) $("hint").textContent = "Pick a conversation to watch, or start a new one.";
addEventListener("hashchange", route);
poll(POLL_MS, null, countStuck);
await refresh().catch(complain); // the polls try again
const hasOnlyActors = reachesActors && !teams.length && !list.entries.length;
$("conversations").hidden = hasOnlyActors;
// A phone shows the side bar only at the page's start, so it stays there.
if (!location.hash && hasOnlyActors && matchMedia("(width >= 700px)").matches) history.replaceState(null, "", $("to-durable").hash);
if (hasOnlyActors) $("hint").textContent = "Choose Actors or the Inbox.";
if (!location.hash && list.entries.length === 1) history.replaceState(null, "", linkTo(list.entries[0].id));
route();
$("new").hidden = !mayCreate; // only now, since `route` closes any dialog
