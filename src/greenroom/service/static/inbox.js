// The open asks of all conversations, and their count in the side bar.

import { getPages } from "./api.js";
import { AskCards } from "./asks.js";
import { $, coalesced, every } from "./dom.js";

const POLL_MS = 4000;

export class Inbox {
  #writable;
  #pages = 1;
  #cards = null; // while the inbox is shown

  constructor(writable) {
    this.#writable = writable;
    $("inbox-more").onclick = () => {
      this.#pages += 1;
      return this.refresh();
    };
    every(POLL_MS, null, this.refresh);
  }

  show(signal) {
    this.#cards = new AskCards($("inbox-asks"), $("inbox-note"), { writable: this.#writable, linked: true, signal });
    signal.addEventListener("abort", () => {
      this.#cards = null;
      this.#pages = 1;
    });
    this.refresh();
  }

  refresh = coalesced(async () => {
    const { items, more } = await getPages("asks", {}, "asks", this.#pages);
    const forPeople = items.filter(({ ask }) => ask.kind !== "signal");
    $("ask-count").textContent = forPeople.length || more ? `${forPeople.length}${more ? "+" : ""}` : "";
    $("inbox-note").textContent = forPeople.length || more ? "What waits for a person." : "Nothing waits for a person.";
    $("inbox-more").hidden = !more;
    this.#cards?.update(forPeople);
  });
}
