// The next speaker and each actor's state, at the slider's turn.

import { get, pathOf } from "./api.js";
import { $, coalesced, count, h, initial } from "./dom.js";

export class Actors {
  next = [];
  #view;
  #asked = "";
  #open = new Set(); // the paths that are unfolded, which stay so from turn to turn

  constructor(view) {
    this.#view = view;
    $("actors").replaceChildren();
    $("next").replaceChildren();
    $("actors-title").textContent = "Actors";
  }

  draw() {
    const { summary, turn, live } = this.#view;
    const wanted = `${turn} ${live && summary?.messages} ${summary?.status}`;
    if (!summary || wanted === this.#asked) return;
    this.#asked = wanted;
    this.#fetch().catch(() => (this.#asked = ""));
  }

  #fetch = coalesced(async () => {
    const { id, turn, signal, thread } = this.#view;
    const { next, manager, participants } = await get(pathOf(id, `/actors?turn=${turn}`), signal);
    const actors = Object.entries(participants).map(([name, state]) => this.#actor(name, state, thread.hue(name)));
    // A saved state did not record its choices, but its thread shows them.
    const following = thread.shown.find((entry) => entry.turn === turn + 1)?.message.source;
    this.next = next.length || manager || !following ? next : [following];
    const chips = this.next.map((name) => h("span", { class: "chip", "--hue": thread.hue(name) }, name));
    $("next").replaceChildren(...(chips.length ? chips : ["Not chosen yet"]));
    $("actors-title").textContent = `Actors after turn ${turn.toLocaleString()}`;
    const focused = document.activeElement.dataset.path;
    $("actors").replaceChildren(
      manager ? this.#actor("(manager)", manager) : h("p", {}, "A saved state holds its actors only at its end."),
      ...actors,
    );
    [...$("actors").querySelectorAll("summary")].find((each) => each.dataset.path === focused)?.focus();
    this.#view.redraw();
  });

  #actor(name, state, hue) {
    const lists = [
      [state.message_thread, "in the thread"],
      [state.agent_state?.llm_context?.messages, "in context"],
      [state.message_buffer, "unread"],
    ].filter(([list]) => list);
    const label = [
      h("span", { class: "avatar", "aria-hidden": true }, hue ? initial(name) : "✳"),
      h("strong", {}, hue ? name : "manager"),
      h("small", {}, lists.map(([list, what]) => `${length(list).toLocaleString()} ${what}`).join(" · ")),
    ];
    return h("div", { class: hue ? "actor" : "actor manager", "--hue": hue ?? 0 }, this.#fold(name, label, state));
  }

  #fold(path, label, value) {
    const details = h("details", { open: this.#open.has(path) }, h("summary", { "data-path": path }, label));
    const unfold = () => {
      if (details.children.length === 1) details.append(h("div", { class: "tree" }, this.#branches(path, value)));
    };
    details.ontoggle = () => {
      this.#open[details.open ? "add" : "delete"](path);
      unfold();
    };
    if (details.open) unfold();
    return details;
  }

  #branches(path, value) {
    const skipped = value.$last ? value.$length - value.$last.length : 0;
    const entries = value.$last?.map((item, index) => [skipped + index, item]) ?? Object.entries(value);
    const rows = entries.map(([key, item]) => {
      const name = h("b", {}, `${key} `);
      if (item === null || typeof item !== "object" || !Object.keys(item).length) {
        return h("div", {}, name, JSON.stringify(item));
      }
      const gist = item.$last || Array.isArray(item) ? count(length(item), "item") : String(item.source ?? item.type ?? "");
      return this.#fold(`${path}/${key}`, [name, h("small", {}, gist)], item);
    });
    return skipped ? [h("small", {}, `${skipped.toLocaleString()} earlier`), ...rows] : rows;
  }
}

const length = (list) => list.$length ?? list.length ?? 0;
