// The list of conversations, the most recently changed first.

import { getPages, linkTo } from "./api.js";
import { $, coalesced, count, every, h } from "./dom.js";

const PAGE = 100;
const POLL_MS = 4000;
const STATUSES = [...$("status-filter").options].map((option) => option.value);

export class List {
  entries = [];
  #pages = 1;
  #selected = null;
  #drawn = "";
  #restsUntil = 0;

  constructor() {
    $("filter").oninput = $("status-filter").onchange = () => {
      this.#pages = 1;
      this.refresh();
    };
    $("filter").onkeydown = async ({ key, target }) => {
      if (key !== "Enter" || !target.value.trim()) return;
      await this.refresh();
      const ids = this.entries.map(({ id }) => id);
      const id = ids.length === 1 ? ids[0] : ids.find((each) => each === target.value.trim());
      if (id !== undefined) location.hash = linkTo(id);
    };
    $("more").onclick = () => {
      this.#pages += 1;
      this.refresh();
    };
    // A search may pass over every id in the store, so the longer it takes, the less often it is repeated.
    every(POLL_MS, null, () => Date.now() >= this.#restsUntil && this.refresh());
  }

  refresh = coalesced(async () => {
    const wanted = { ...filters(), order: "newest", limit: PAGE };
    const began = Date.now();
    const { items, more } = await getPages("conversations", wanted, "conversations", this.#pages);
    this.#restsUntil = Date.now() + 10 * (Date.now() - began);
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

/** The name of a status, typed in the box, means that status. */
function filters() {
  const typed = $("filter").value.trim().toLowerCase();
  if (typed && STATUSES.includes(typed)) return { status: typed };
  return { status: $("status-filter").value, contains: typed };
}

function item({ id, team, status, turns, updated, owner }, selected) {
  const link = h(
    "a",
    { href: linkTo(id), "aria-current": selected && "page" },
    h("strong", {}, id),
    h("span", { class: "status", "data-status": status }, status),
    h("small", {}, [owner, team, count(turns, "turn")].filter(Boolean).join(" · ")),
    h("small", {}, updated),
  );
  return h("li", {}, link);
}

function ago(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 60) return minutes < 1 ? "now" : `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}
