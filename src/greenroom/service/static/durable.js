// The store's durable actors: a list, or one with its state, mail, schedules and dead letters.

import { get, getPages, post, query } from "./api.js";
import { ask } from "./dialogs.js";
import { $, every, h, moment, pretty } from "./dom.js";

const POLL_MS = 4000;

export async function showDurable(id, writable, signal) {
  let drawn = "";
  let pages = 1;

  async function draw() {
    const data = id ? await get(`actor?${query({ id })}`, signal) : await getPages("actors", {}, "actors", pages, signal);
    if (drawn === (drawn = JSON.stringify(data))) return;
    const loadMore = () => {
      pages += 1;
      return draw();
    };
    $("durable").replaceChildren(title, ...(id ? actor(data, writable && retry) : overview(data, loadMore)).flat());
  }

  function retry({ id: letter, message }) {
    const text = `${id} gets this ${message.type} again. The steps that it had finished are not repeated.`;
    ask({ title: "Retry this dead letter?", text, verb: "Retry" }, async () => {
      await post(`actor/retry?${query({ id, letter })}`);
      await draw();
    });
  }

  const title = h("h1", {}, h("a", { class: "back", href: id ? "#actors" : "#", "aria-label": "Back" }, "‹"), id || "Durable actors");
  $("durable").replaceChildren(title);
  every(POLL_MS, signal, draw);
  await draw();
}

function overview({ items, more }, loadMore) {
  const link = (id) => h("a", { href: `#${query({ actors: id })}` }, id);
  const rows = items.map((each) => [link(each.id), each.mail, each.schedules, each.dead_letters]);
  const rest = more ? [h("button", { class: "quiet", onclick: loadMore }, "Load more")] : [];
  return [table(["Actor", "Mail", "Schedules", "Dead letters"], rows), ...rest];
}

function actor({ state, mail, schedules, messages, dead_letters: dead }, retry) {
  const part = (title, columns, records, cells) => [h("h2", {}, title), table(columns, records.map(cells))];
  const value = ({ type, data }) => [`${type} `, h("code", {}, JSON.stringify(data))];
  return [
    [h("h2", {}, "State"), state === null ? h("p", {}, "None is saved.") : h("pre", {}, pretty(state))],
    part("Dead letters", ["Message", "Failed", "With", ""], dead, (each) => [
      value(each.message),
      moment(each.at),
      each.error,
      retry && h("button", { onclick: () => retry(each) }, "Retry"),
    ]),
    part("Mail", ["Message", "From", ""], mail, (each) => [value(each.message), each.sender, each.started && "started"]),
    part("Schedules", ["Name", "Message", "Due", "Repeats"], schedules, (each) => [
      each.name,
      value(each.message),
      moment(each.due),
      each.cron ?? (each.every && `every ${each.every.toLocaleString()} s`),
    ]),
    part("Latest messages", ["Message", "From", "At", "Outcome"], messages.toReversed(), (each) => [
      each.type,
      each.sender,
      moment(each.at),
      each.error ? `failed with ${each.error}` : each.status,
    ]),
  ];
}

function table(columns, rows) {
  if (!rows.length) return h("p", {}, "None.");
  const line = (tag, cells) => h("tr", {}, cells.map((cell, at) => h(tag, { "data-column": columns[at] }, cell)));
  return h("table", {}, line("th", columns), rows.map((cells) => line("td", cells)));
}
