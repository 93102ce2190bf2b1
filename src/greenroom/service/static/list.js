// The list of conversations, the most recently changed first.

import { getPages, linkTo } from "./api.js";
import { eraseOwner, retryConversations } from "./bulk.js";
import { $, coalesced, count, h, poll } from "./dom.js";

const PAGE = 100;
const POLL_MS = 4000;
const STATUSES = [...$("status-filter").options].map((option) => option.value);

export class List {
  entries = [];
  #pages = 1;
  #selected = null;
  #drawn = "";
  #writable;

  constructor(writable) {
    this.#writable = writable;
    $("filter").oninput = $("status-filter").onchange = () => {
      this.#pages = 1;
      this.refresh();
    };
    $("filter").onkeydown = async ({ key, target }) => {
      if (key !== "Enter" || !target.value.trim()) return;
      const { hash } = location;
      await this.refresh();
      const ids = this.entries.map(({ id }) => id);
      const id = ids.length === 1 ? ids[0] : ids.find((each) => each === target.value.trim());
      if (id !== undefined && location.hash === hash) location.hash = linkTo(id);
    };
    $("more").onclick = () => {
      this.#pages += 1;
      this.refresh();
    };
    $("erase-owner").onclick = () => eraseOwner(filters().owner).then(this.refresh);
    $("retry-all").onclick = () => retryConversations(this.entries).then(this.refresh);
    poll(POLL_MS, null, this.refresh);
  }

  refresh = coalesced(async () => {
    const wanted = { ...filters(), order: "newest", limit: PAGE };
    const { items, more } = await getPages("conversations", wanted, "conversations", this.#pages);
    $("erase-owner").hidden = !(this.#writable && wanted.owner);
    $("retry-all").hidden = !(this.#writable && wanted.status === "failed" && items.length);
    this.entries = items;
    $("more").hidden = !more;
    $("no-match").hidden = items.length > 0;
    this.#draw();
  });

  select(id) {
    this.#selected = id;
    this.#draw();
  }

  #draw() {
    const rows = this.entries.map((entry) => ({ ...entry, updated: ago(entry.updated) }));
    if (this.#drawn === (this.#drawn = JSON.stringify([rows, this.#selected]))) return;
    const focused = $("list").contains(document.activeElement) && document.activeElement.hash;
    $("list").replaceChildren(...rows.map((row) => item(row, row.id === this.#selected)));
    [...$("list").querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
  }
}

/** The box takes a part of an id, the name of a status, or `name=value` for labels and the owner, with commas between. */
function filters() {
  const typed = $("filter").value.trim();
  const status = $("status-filter").value;
  if (typed && STATUSES.includes(typed.toLowerCase())) return { status: typed.toLowerCase() };
  if (!/^[^=,]+=/.test(typed)) return { status, contains: typed };
  const { owner, ...labels } = Object.fromEntries(typed.split(/,\s*(?=[^=,]+=)/).map((each) => each.split(/=(.*)/s)));
  return { status, owner, where: Object.entries(labels).map((pair) => pair.join("=")) };
}

function item({ id, team, status, turns, updated, owner, labels, reason }, selected) {
  const link = h(
    "a",
    { href: linkTo(id), "aria-current": selected && "page" },
    h("strong", {}, id),
    h("span", { class: "status", "data-status": status }, status),
    h("small", {}, [owner, team, count(turns, "turn")].filter(Boolean).join(" · ")),
    h("small", {}, updated),
    Object.keys(labels).length > 0 && h("small", { class: "more" }, labelText(labels, " · ")),
    reason && h("small", { class: "more", title: reason }, reason),
  );
  return h("li", {}, link);
}

export const labelText = (labels, between) => Object.entries(labels).map((pair) => pair.join("=")).join(between);

function ago(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 60) return minutes < 1 ? "now" : `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}
