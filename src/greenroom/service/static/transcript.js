// The transcript. Only a window of it is in the document, so its length does not matter.

import { get, pathOf } from "./api.js";
import { $, coalesced, h } from "./dom.js";
import { heading, messageElement, showMarkdown } from "./message.js";

const WINDOW = 40;
const MOST_AT_ONCE = 100; // the server's limit for Markdown

export class Transcript {
  #view;
  #elements = new Map(); // by the message's index
  #plain = new Set(); // the indexes that still lack their Markdown
  #drafts = new Map();
  #start = 0;
  #stuck = true;

  constructor(view) {
    this.#view = view;
    $("messages").replaceChildren();
    $("drafts").replaceChildren();
    const scroller = $("scroller");
    let top = 0;
    scroller.onscroll = () => {
      const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
      if (atEnd || scroller.scrollTop < top) this.#stuck = atEnd;
      top = scroller.scrollTop;
    };
    // Images and Markdown change heights after a draw.
    const observer = new ResizeObserver(() => this.#stuck && scroller.scrollTo(0, scroller.scrollHeight));
    for (const id of ["scroller", "messages", "drafts", "ending"]) observer.observe($(id));
    view.signal.addEventListener("abort", () => observer.disconnect());
    $("earlier").onclick = () => {
      const first = $("messages").firstElementChild;
      this.#stuck = false;
      this.#start = Math.max(0, this.#start - WINDOW);
      this.draw(Math.max(...this.#elements.keys()) + 1);
      first.scrollIntoView({ block: "center" });
    };
  }

  stickToEnd() {
    this.#stuck = true;
  }

  extendDraft({ draft, source, text }) {
    if (this.#drafts.get(source)?.key !== draft) {
      this.dropDrafts(source);
      const body = h("div", { class: "text plain" });
      const element = h("article", { class: "draft", "--hue": this.#view.thread.hue(source) }, heading(source), body);
      this.#drafts.set(source, { key: draft, body, element: $("drafts").appendChild(element) });
    }
    this.#drafts.get(source).body.append(text);
  }

  /** Those of one speaker, or all. */
  dropDrafts(source) {
    for (const [name, { element }] of this.#drafts) {
      if (source !== undefined && name !== source) continue;
      element.remove();
      this.#drafts.delete(name);
    }
  }

  draw(end) {
    if (this.#stuck) this.#start = Math.max(0, end - WINDOW);
    for (const [index, element] of this.#elements) {
      if (index >= this.#start && index < end) continue;
      element.remove();
      this.#elements.delete(index);
      this.#plain.delete(index);
    }
    for (let index = end - 1; index >= this.#start; index--) {
      if (this.#elements.has(index)) continue;
      const element = messageElement(this.#view.thread, index);
      this.#elements.set(index, $("messages").insertBefore(element, this.#elements.get(index + 1) ?? null));
      if (element.querySelector("[data-part]")) this.#plain.add(index);
    }
    $("earlier").hidden = this.#start === 0;
    $("drafts").hidden = !this.#view.live;
    if (this.#stuck) $("scroller").scrollTo(0, $("scroller").scrollHeight);
    this.#fetchMarkdown().catch(() => {}); // the text stays plain until the next draw
  }

  #fetchMarkdown = coalesced(async () => {
    while (this.#plain.size) {
      const start = Math.min(...this.#plain);
      const limit = Math.min(MOST_AT_ONCE, Math.max(...this.#plain) - start + 1);
      const { id, signal } = this.#view;
      const rendered = await get(pathOf(id, `/markdown?start=${start}&limit=${limit}`), signal);
      for (let index = start; index < start + limit; index++) {
        if (this.#plain.delete(index)) showMarkdown(this.#elements.get(index), rendered[index - start] ?? []);
      }
    }
  });
}
