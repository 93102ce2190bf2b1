// One durable actor: where it stands and why, what can be done about that, and all that it has done.
// Each action names the message and the moment that were shown, and is refused if the actor has moved on.

import { get, post, query, remove } from "./api.js";
import { AskCards } from "./asks.js";
import { EFFECTS, valueFields, valueOf } from "./bulk.js";
import { ask } from "./dialogs.js";
import { $, coalesced, count, h, moment, poll, pretty } from "./dom.js";
import { lastSearch } from "./fleet.js";
import { age, call, failure, redraw, statusBadge, table, why } from "./standing.js";
import { timeline } from "./timeline.js";

const POLL_MS = 1500;
const [FIRST, MOST] = [20, 1000]; // of each kind of record
const ACTIONS = { Retry: ["retry", "retry_actor"], "Give up": ["give-up", "give_up_actor"], Cancel: ["cancel", "cancel_actor"] };
const VERBS = {
  parked: ["Retry", "Give up"],
  retrying: ["Retry", "Cancel", "Give up"],
  waiting: ["Cancel", "Give up"],
  running: ["Cancel"],
  queued: ["Cancel"],
};
const MEANINGS = {
  parked: "It takes no other message until this one is retried or given up.",
  dead: "That message is a dead letter, and holds up no other.",
  queued: "If this lasts, no worker that has its type is running, or all are busy.",
};

export async function showActor(id, { writable }, signal, changed) {
  const [head, cardsBox, rest] = [h("div", { id: "standing" }), h("div"), h("div")];
  const cards = new AskCards(cardsBox, head, { signal });
  let limit = FIRST;
  let actor = null; // as it is shown

  const may = (right) => actor.allowed.includes(right);

  const draw = coalesced(async () => {
    const before = actor?.summary.status;
    try {
      actor = await get(`actor?${query({ id, limit })}`, signal);
    } catch (error) {
      if (![404, 422].includes(error.status)) throw error;
      cards.update([]);
      redraw(rest);
      return redraw(head, title(), h("p", {}, error.message));
    }
    const { summary, waiting } = actor;
    const asks = waiting.filter(({ kind }) => !["signal", "reply"].includes(kind));
    cards.update(asks.map((ask) => ({ actor: id, ask, may_answer: may("answer_actor") })));
    // A button that looks the same may be for another message, so these count as a change too.
    head.dataset.about = JSON.stringify([summary.message, summary.since, waiting.map((each) => each.id)]);
    rest.dataset.about = JSON.stringify(actor.dead_letters.map((each) => [each.id, each.at]));
    redraw(head, standing());
    redraw(rest, records());
    if (before && before !== summary.status) changed();
  });

  const title = (...more) => h("h1", {}, h("a", { class: "back up", href: lastSearch.get(), "aria-label": "Back" }, "‹"), id, more);

  function standing() {
    const { status, since, message, fields } = actor.summary;
    const facts = Object.entries(fields).map(([name, value]) => `${name}: ${value ?? "none"}`);
    const signals = actor.waiting.filter((each) => each.signal && may("signal_actor"));
    const isStuck = actor.summary.error !== null;
    return [
      title(statusBadge(status)),
      h("p", {}, since && [`${status[0].toUpperCase()}${status.slice(1)} for `, age(since)], facts.map((each) => ` · ${each}`)),
      status !== "idle" && h("p", { class: isStuck ? "why problem" : "why" }, why(actor.summary)),
      MEANINGS[status] && h("p", {}, MEANINGS[status]),
      h(
        "menu",
        {},
        signals.map((wait) => h("button", { onclick: () => sendSignal(wait) }, `Send "${wait.signal}"`)),
        buttons(VERBS[status] ?? [], message, since, actor.summary.title),
        may("delete_actor") && h("button", { class: "quiet danger", onclick: erase }, "Delete the actor"),
      ),
      !writable && h("p", {}, "This server is a read-only viewer. To act on actors, start it with --actors or --writable."),
    ];
  }

  function buttons(verbs, letter, since, name) {
    const act = (verb) =>
      ask({ title: `${verb} ${name}?`, text: EFFECTS[verb], verb }, () =>
        post(`actor/${ACTIONS[verb][0]}?${query({ id, letter, since })}`).finally(draw),
      );
    const allowed = verbs.filter((verb) => may(ACTIONS[verb][1]));
    return allowed.map((verb) => h("button", { class: verb === "Retry" && "primary", onclick: () => act(verb) }, verb));
  }

  function sendSignal({ id: wait, signal: name }) {
    ask({ title: `Send "${name}" to ${id}`, fields: valueFields(), verb: "Send" }, (form) =>
      post(`actor/signal?${query({ id })}`, { name, value: valueOf(form), ask: wait }).finally(draw),
    );
  }

  function erase() {
    const text = "Its state, mail, schedules and records go, whatever it is doing. This cannot be undone.";
    ask({ title: `Delete ${id}?`, text, verb: "Delete" }, async () => {
      await remove(`actor?${query({ id })}`);
      location.hash = lastSearch.get();
    });
  }

  function part(name, shown, total, body) {
    const showMore = () => draw((limit = Math.min(MOST, limit * 5)));
    const more = limit < MOST ? h("button", { class: "quiet", onclick: showMore }, "Show more") : " greenroom actors shows them all.";
    const cut = total > shown && h("p", {}, `${shown.toLocaleString()} of ${total.toLocaleString()} are shown.`, more);
    return shown > 0 && [h("h2", {}, name), cut, body];
  }

  function records() {
    const { summary, state, mail, schedules, messages, dead_letters: all, earlier_messages: earlier } = actor;
    const dead = all.filter((each) => !each.is_parked); // the one that parks it is at the top
    const behind = mail.filter((each) => !each.started);
    const texts = new Map([...mail, ...all].map((each) => [each.id, each.message]));
    const code = (message) => h("code", { class: "clamped" }, call(message));
    const deadRow = (each) => [
      code(each.message),
      moment(each.at),
      failure(each),
      h("menu", {}, buttons(VERBS.parked, each.id, each.at, each.message.data?.method ?? each.message.type)),
    ];
    const timerRow = ({ name, message, due, cron, timezone, every }) => [
      name,
      code(message),
      moment(due),
      cron ? `${cron} in ${timezone ?? "UTC"}` : every && `every ${count(every, "second")}`,
    ];
    const mailRows = behind.map((each) => [code(each.message), each.sender]);
    return [
      part("Dead letters", dead.length, summary.dead_letters - (all.length - dead.length), table(["Message", "Failed", "With", ""], dead.map(deadRow))),
      part("Timeline", messages.length, messages.length + earlier, h("div", { id: "history" }, timeline(messages, texts, summary))),
      part("Mail", behind.length, summary.mail - (mail.length - behind.length), table(["Message", "From"], mailRows)),
      part("Schedules", schedules.length, summary.schedules, table(["Name", "Message", "Due", "Repeats"], schedules.map(timerRow))),
      h("h2", {}, "State"),
      state === null ? h("p", {}, "None is saved.") : stateOf(state),
    ];
  }

  $("durable").replaceChildren(head, cardsBox, rest);
  redraw(head, title());
  poll(POLL_MS, signal, draw);
  await draw();
}

/** The agents and teams that it holds are long, so they start folded. */
function stateOf(state) {
  const { $held: held, ...own } = state;
  const whole = (value) => h("pre", { class: "state" }, pretty(value));
  const fold = ([name, value]) => h("details", { "data-key": `held ${name}` }, h("summary", {}, name), whole(value));
  return held ? [whole(own), Object.entries(held).map(fold)] : whole(state);
}
