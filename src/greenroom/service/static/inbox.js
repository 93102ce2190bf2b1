// The open asks of all conversations, and their count in the side bar.

import { get } from "./api.js";
import { AskCards } from "./asks.js";
import { $, coalesced, every } from "./dom.js";

const POLL_MS = 4000;

export class Inbox {
  #writable;
  #cards = null; // while the inbox is shown

  constructor(writable) {
    this.#writable = writable;
    every(POLL_MS, null, this.refresh);
  }

  show(signal) {
    this.#cards = new AskCards($("inbox-asks"), $("inbox-note"), { writable: this.#writable, linked: true, signal });
    signal.addEventListener("abort", () => (this.#cards = null));
    this.refresh();
  }

  refresh = coalesced(async () => {
    const { asks, more } = await get("asks");
    const forPeople = asks.filter(({ ask }) => ask.kind !== "signal");
    $("ask-count").textContent = forPeople.length || more ? `${forPeople.length}${more ? "+" : ""}` : "";
    if (more) $("inbox-note").textContent = "Of the newest 100 conversations that wait. Others follow as these end.";
    else $("inbox-note").textContent = forPeople.length ? "All that waits for a person." : "Nothing waits for a person.";
    this.#cards?.update(forPeople);
  });
}
