// The team's chart, the next speakers and each actor's state, at the turn that is shown.

import { get, pathOf, query } from "./api.js";
import { show } from "./dialogs.js";
import { $, coalesced, count, h, initial, pretty } from "./dom.js";
import { drawFlow, innerSpeakers } from "./flow.js";

export class Actors {
  /** The paths of those who speak next, or now. */
  next = [];
  #view;
  #chart = { members: [], edges: [] };
  #asked = "";
  #open = new Set(); // the paths that are unfolded, which stay so from turn to turn

  constructor(view) {
    this.#view = view;
    $("actors").replaceChildren();
    $("next").replaceChildren();
    $("actors-title").textContent = "Actors";
  }

  draw() {
    const { summary, pinned, thread } = this.#view;
    drawFlow(this.#chart, thread.sectionsAt(pinned), this.next, thread);
    const wanted = `${pinned ?? [summary?.messages, summary?.status]} ${thread.sections.length}`;
    if (!summary || wanted === this.#asked) return;
    this.#asked = wanted;
    this.#fetch().catch(() => (this.#asked = ""));
  }

  #fetch = coalesced(async () => {
    const { id, pinned: turn, signal, thread } = this.#view;
    const { next, manager, participants } = await get(pathOf(id, `/actors?${query({ turn })}`), signal);
    // A saved state has its actors only at its end, but its turns say who spoke.
    const following = thread.sections.find((each) => each.kind === "turn" && each.turn === turn + 1);
    if (!this.#chart.members.length) this.#chart = await get(pathOf(id, "/chart"), signal);
    const inner = following ? innerSpeakers(this.#chart, following, thread).slice(0, 1) : [];
    this.next = manager ? next : [...(following?.speakers ?? []), ...inner];
    const chips = this.next.map((name) => h("span", { class: "chip", "--hue": thread.hue(name) }, name));
    $("next").replaceChildren(...(chips.length ? chips : ["Decided when the turn starts"]));
    $("actors-title").textContent = turn === null ? "Actors" : `Actors after turn ${turn.toLocaleString()}`;
    const focused = document.activeElement.dataset.path;
    $("actors").replaceChildren(
      manager ? this.#actor("", manager) : h("p", {}, "No state is on record for this turn."),
      ...Object.entries(participants).map(([name, state]) => this.#actor(name, state, thread.hue(name))),
    );
    [...$("actors").querySelectorAll("summary[data-path]")].find((each) => each.dataset.path === focused)?.focus();
    this.#view.redraw();
  });

  async #showInFull(name) {
    const { id, pinned: turn } = this.#view;
    const state = await get(pathOf(id, `/actors?full=${encodeURIComponent(name)}&${query({ turn })}`));
    show(`The state of ${name || "the manager"}`, h("pre", {}, pretty(state)));
  }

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
    const inFull = h("button", { class: "quiet", onclick: () => this.#showInFull(name) }, "Open in full");
    return h("div", { class: hue ? "actor" : "actor manager", "--hue": hue ?? 0 }, this.#fold(name, label, state, inFull));
  }

  #fold(path, label, value, last) {
    const details = h("details", { open: this.#open.has(path) }, h("summary", { "data-path": path }, label));
    const unfold = () => {
      if (details.children.length === 1) details.append(h("div", { class: "tree" }, this.#branches(path, value), last));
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
      if (item === null || typeof item !== "object" || JSON.isRawJSON?.(item) || !Object.keys(item).length) {
        return h("div", {}, name, JSON.stringify(item));
      }
      const gist = item.$last || Array.isArray(item) ? count(length(item), "item") : String(item.source ?? item.type ?? "");
      return this.#fold(`${path}/${key}`, [name, h("small", {}, gist)], item);
    });
    return skipped ? [h("small", {}, `${skipped.toLocaleString()} earlier`), ...rows] : rows;
  }
}

const length = (list) => list.$length ?? list.length ?? 0;
