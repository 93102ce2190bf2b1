// The open asks of all conversations and actors, and their count in the side bar.

import { getPages } from "./api.js";
import { AskCards } from "./asks.js";
import { $, coalesced, poll } from "./dom.js";

const POLL_MS = 4000;

export class Inbox {
  #hasActors;
  #pages = 1;
  #cards = null; // while the inbox is shown

  constructor(hasActors) {
    this.#hasActors = hasActors;
    $("inbox-more").onclick = () => {
      this.#pages += 1;
      return this.refresh();
    };
    poll(POLL_MS, null, this.refresh);
  }

  show(signal) {
    this.#cards = new AskCards($("inbox-asks"), $("inbox-note"), { linked: true, signal });
    signal.addEventListener("abort", () => {
      this.#cards = null;
      this.#pages = 1;
    });
    this.refresh();
  }

  refresh = coalesced(async () => {
    const paths = this.#hasActors ? ["asks", "actors/asks"] : ["asks"];
    const lists = await Promise.all(paths.map((path) => getPages(path, { signals: false }, "asks", this.#pages)));
    const items = lists.flatMap((each) => each.items).sort((one, other) => Date.parse(other.since) - Date.parse(one.since));
    const more = lists.some((each) => each.more);
    $("ask-count").textContent = items.length ? `${items.length}${more ? "+" : ""}` : "";
    $("inbox-note").textContent = items.length ? "What waits for a person." : "Nothing waits for a person.";
    $("inbox-more").hidden = !more;
    this.#cards?.update(items);
  });
}
