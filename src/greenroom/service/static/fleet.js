// The store's durable actors: how many stand where, and those that match a search. The address holds the search
// and the page, so that a link and Back both lead to the same place.

import { get, query } from "./api.js";
import { actOnAll, eraseOwner, verbsFor } from "./bulk.js";
import { $, coalesced, count, h, kept, poll } from "./dom.js";
import { age, linkToActor, redraw, statusBadge, STUCK, table, why } from "./standing.js";

const PAGE = 50;
const POLL_MS = 4000;
const COUNTED = [...STUCK, "waiting", "running", "queued"];

export const lastSearch = kept("search", "#actors");

const linkToSearch = (fields) => `#actors&${query(fields)}`.replace(/&$/, "");

export async function showFleet(place, { writable, limits: showsLimits }, signal) {
  const search = { type: place.get("type"), status: place.get("status"), where: place.getAll("where") };
  const after = place.get("after");
  const [totalsBox, formBox, actionsBox, listBox, limitsBox] = ["totals", "search", "matching", "found", "limits"].map((id) =>
    h("div", { id }),
  );
  let counted = null;

  const draw = coalesced(async () => {
    // The count comes first, so that whatever is older than its `as_of` has been shown.
    const [total, { totals, indexed, is_all: isAll }] = await Promise.all([
      get(`actors/count?${query(search)}`, signal),
      get("actors/totals", signal),
    ]);
    const { actors, next } = await get(`actors?${query({ ...search, after, limit: PAGE })}`, signal);
    counted = total;
    redraw(totalsBox, totalsTable(totals, isAll));
    const types = new Set([...Object.keys(indexed), ...totals.map(({ type }) => type), ...actors.map(typeOf)]);
    if (!formBox.firstChild) formBox.append(searchForm(search, types, indexed));
    redraw(actionsBox, h("strong", {}, amount(total)), writable && actions());
    redraw(listBox, actors.length > 0 && table(["Actor", "Status", "For", "Why"], actors.map(row)), pages(next));
    if (showsLimits) redraw(limitsBox, limitsTable(await get("limits", signal)));
  });

  function actions() {
    const owner = search.where.find((each) => each.startsWith("owner="))?.slice("owner=".length);
    const act = (verb) => h("button", { onclick: () => actOnAll(verb, search, counted).then(draw) }, `${verb} all`);
    const erase = owner && h("button", { class: "quiet danger", onclick: () => eraseOwner(owner).then(draw) }, "Erase this owner");
    return [counted.count > 0 && verbsFor(search.status).map(act), erase || null];
  }

  const pages = (next) =>
    h(
      "p",
      { class: "pages" },
      after && h("a", { href: linkToSearch(search) }, "First page"),
      next && h("a", { href: linkToSearch({ ...search, after: next }) }, "Next page"),
    );

  const title = h("h1", {}, h("a", { class: "back", href: "#", "aria-label": "Back" }, "‹"), "Durable actors");
  $("durable").replaceChildren(title, totalsBox, formBox, actionsBox, listBox, limitsBox);
  const scrolled = kept("scrolled", {});
  const here = location.hash;
  lastSearch.set(here);
  try {
    await draw();
  } catch (error) {
    if (error.status !== 422) throw error;
    formBox.append(searchForm(search, new Set(), {}), h("p", { class: "problem" }, error.message));
    return;
  }
  $("durable").scrollTop = scrolled.get()[here] ?? 0;
  $("durable").addEventListener("scroll", ({ target }) => scrolled.set({ [here]: target.scrollTop }), { signal });
  poll(POLL_MS, signal, draw);
}

const typeOf = ({ id }) => id.slice(0, id.indexOf("/"));

const amount = ({ count: number, is_all: isAll }) => `${isAll ? "" : "Over "}${count(number, "actor")}`;

function totalsTable(totals, isAll) {
  const cell = (type, status) => {
    const { actors, since } = totals.find((each) => each.type === type && each.status === status) ?? {};
    const label = `${actors} ${status} of the type ${type}`;
    const link = { href: linkToSearch({ type, status }), class: STUCK.includes(status) && "stuck", "aria-label": label };
    return actors ? [h("a", link, actors.toLocaleString()), " ", h("small", {}, age(since))] : null;
  };
  const rows = [...new Set(totals.map(({ type }) => type))].map((type) => [
    h("a", { href: linkToSearch({ type }) }, type),
    ...COUNTED.map((status) => cell(type, status)),
  ]);
  if (!rows.length) return h("p", {}, "No actor has any work.");
  return [table(["Type", ...COUNTED], rows), !isAll && h("p", {}, "These count only the first 1,000 that have work.")];
}

function searchForm({ type, status, where }, types, indexed) {
  const given = Object.fromEntries(where.map((each) => each.split(/=(.*)/s)));
  const choice = (name, chosen, none, values) =>
    h(
      "select",
      { "aria-label": name, onchange: () => form.requestSubmit() },
      h("option", { value: "" }, none),
      [...new Set([...values, chosen])].filter(Boolean).map((value) => h("option", { selected: value === chosen }, value)),
    );
  const typeBox = choice("Type", type, "Any type", [...types].sort());
  const statusBox = choice("Actor's status", status, "Any status", ["stuck", ...COUNTED, "idle"]);
  const fieldsOf = (type) => (type ? (indexed[type] ?? []) : Object.values(indexed).flat());
  const names = [...new Set([...fieldsOf(type), ...Object.keys(given)])];
  const inputs = names.map((name) => h("input", { value: given[name], placeholder: name, "aria-label": `Field ${name}` }));
  const key = h("input", { placeholder: type ? "key" : "type/key", "aria-label": "Open an actor by its id" });
  const onsubmit = (event) => {
    event.preventDefault();
    const typed = key.value.trim();
    const fits = (name) => !typeBox.value || fieldsOf(typeBox.value).includes(name);
    const where = names.flatMap((name, at) => (inputs[at].value && fits(name) ? [`${name}=${inputs[at].value}`] : []));
    const id = type && !typed.startsWith(`${type}/`) ? `${type}/${typed}` : typed;
    location.hash = typed ? linkToActor(id) : linkToSearch({ type: typeBox.value, status: statusBox.value, where });
  };
  const form = h("form", { onsubmit, role: "search" }, typeBox, statusBox, inputs, key, h("button", {}, "Find"));
  return form;
}

function row(actor) {
  const { id, status, since, fields, dead_letters: dead, mail } = actor;
  const known = Object.entries(fields).filter(([, value]) => value);
  const aside = [mail > 1 && `${mail.toLocaleString()} in its inbox`, dead > (STUCK.includes(status) ? 1 : 0) && count(dead, "dead letter")];
  return [
    [h("a", { href: linkToActor(id) }, id), h("small", {}, known.map(([name, value]) => `${name}: ${value}`).join(" · "))],
    statusBadge(status),
    age(since),
    [h("span", { class: "clamped" }, why(actor)), h("small", {}, aside.filter(Boolean).join(" · "))],
  ];
}

function limitsTable(uses) {
  const rule = ({ concurrent, per_minute: rate, holders, started }) =>
    [concurrent && `${holders.length} of ${concurrent} at once`, rate && `${started} of ${rate} a minute`].filter(Boolean).join(", ");
  const waiting = ({ waiters }) => waiters.length > 0 && [waiters.length.toLocaleString(), " ", h("small", {}, age(waiters[0].since))];
  const rows = uses.map((use) => [use.name, use.per, rule(use), waiting(use)]);
  return rows.length > 0 && [h("h2", {}, "Limits"), table(["Limit", "For", "In use", "Waiting"], rows)];
}
