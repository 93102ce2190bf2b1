// The list of conversations, the most recently changed first.

import { get, linkTo } from "./api.js";
import { $, coalesced, count, h } from "./dom.js";

const PAGE = 200;
const POLL_MS = 4000;

export class List {
  entries = [];
  #pages = 1;
  #selected = null;
  #drawn = "";

  constructor() {
    $("filter").oninput = () => this.#draw();
    $("filter").onkeydown = ({ key, target }) => {
      if (key === "Enter" && target.value) location.hash = linkTo(this.#best(target.value));
    };
    $("more").onclick = () => {
      this.#pages += 1;
      this.refresh();
    };
    // While the server is away the list just stays as it was.
    setInterval(() => document.hidden || this.refresh().catch(() => {}), POLL_MS);
  }

  refresh = coalesced(async () => {
    const entries = [];
    let after = null;
    for (let page = 0; page < this.#pages && (after || !page); page++) {
      const reply = await get(`conversations?${new URLSearchParams({ limit: PAGE, ...(after && { after }) })}`);
      entries.push(...reply.conversations);
      after = reply.next;
    }
    this.entries = entries.sort((a, b) => Date.parse(b.updated) - Date.parse(a.updated));
    $("more").hidden = !after;
    this.#draw();
  });

  select(id) {
    this.#selected = id;
    this.#draw();
  }

  #matches() {
    const wanted = $("filter").value.toLowerCase();
    return this.entries.filter(({ id, team, status }) => `${id} ${team} ${status}`.toLowerCase().includes(wanted));
  }

  #best(typed) {
    const matches = this.#matches();
    return matches.length === 1 ? matches[0].id : typed;
  }

  #draw() {
    const rows = this.#matches().map((entry) => ({ ...entry, updated: ago(entry.updated) }));
    if (this.#drawn === (this.#drawn = JSON.stringify([rows, this.#selected]))) return;
    const focused = $("list").contains(document.activeElement) && document.activeElement.hash;
    $("list").replaceChildren(...rows.map((row) => item(row, row.id === this.#selected)));
    [...$("list").querySelectorAll("a")].find((link) => link.hash === focused)?.focus();
  }
}

function item({ id, team, status, turns, updated }, selected) {
  const link = h(
    "a",
    { href: linkTo(id), "aria-current": selected && "page" },
    h("strong", {}, id),
    h("span", { class: "status", "data-status": status }, status),
    h("small", {}, `${team} · ${count(turns, "turn")}`),
    h("small", {}, updated),
  );
  return h("li", {}, link);
}

function ago(time) {
  const minutes = Math.floor((Date.now() - Date.parse(time)) / 60_000);
  if (minutes < 60) return minutes < 1 ? "now" : `${minutes} min`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h` : `${Math.floor(minutes / 1440)} d`;
}
