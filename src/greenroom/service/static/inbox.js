// The open asks of all conversations, and their count in the side bar.

import { getPages } from "./api.js";
import { AskCards } from "./asks.js";
import { $, coalesced, every } from "./dom.js";

const POLL_MS = 4000;

export class Inbox {
  #pages = 1;
  #cards = null; // while the inbox is shown

  constructor() {
    $("inbox-more").onclick = () => {
      this.#pages += 1;
      return this.refresh();
    };
    every(POLL_MS, null, this.refresh);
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
    const { items, more } = await getPages("asks", { signals: false }, "asks", this.#pages);
    $("ask-count").textContent = items.length ? `${items.length}${more ? "+" : ""}` : "";
    $("inbox-note").textContent = items.length ? "What waits for a person." : "Nothing waits for a person.";
    $("inbox-more").hidden = !more;
    this.#cards?.update(items);
  });
}
