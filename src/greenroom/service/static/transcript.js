// The transcript. Only a window of it is in the document, so its length does not matter.

import { get, pathOf } from "./api.js";
import { $, coalesced, h } from "./dom.js";
import { heading, showMarkdown } from "./message.js";
import { describe } from "./rows.js";

const STEP = 60; // rows that are added at a time
const MOST = 3 * STEP;
const NEAR = 200; // pixels from an end of the window, at which it moves
const MOST_AT_ONCE = 100; // the server's limit for Markdown

export class Transcript {
  #view;
  #rows = [];
  #drawn = new Map(); // by the row's key, its `look` and its `element`
  #plain = new Set(); // the indexes of messages that still lack their Markdown
  #drafts = new Map();
  #start = 0;
  #size = STEP;
  #stuck = true;

  constructor(view) {
    this.#view = view;
    $("messages").replaceChildren();
    $("drafts").replaceChildren();
    const scroller = $("scroller");
    let top = 0;
    scroller.onscroll = () => {
      const below = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
      const isRising = scroller.scrollTop < top;
      const atEnd = below < 40 && $("later").hidden;
      if (atEnd || isRising) this.#stuck = atEnd;
      if (isRising && !atEnd && scroller.scrollTop < NEAR && !$("earlier").hidden) this.#move(-1);
      else if (!isRising && below < NEAR && !$("later").hidden) this.#move(1);
      top = scroller.scrollTop;
    };
    // Images and Markdown change heights after a draw.
    const observer = new ResizeObserver(() => this.#stuck && scroller.scrollTo(0, scroller.scrollHeight));
    for (const id of ["scroller", "messages", "tail"]) observer.observe($(id));
    view.signal.addEventListener("abort", () => observer.disconnect());
    $("earlier").onclick = () => this.#move(-1);
    $("later").onclick = () => this.#move(1);
  }

  stickToEnd() {
    this.#stuck = true;
    this.#size = STEP;
    $("scroller").scrollTo(0, $("scroller").scrollHeight);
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

  draw(rows = this.#rows) {
    const hadLast = this.#start + this.#size >= this.#rows.length;
    this.#rows = rows;
    if (this.#stuck) this.#start = Math.max(0, rows.length - this.#size);
    else if (hadLast) this.#size = Math.min(MOST, Math.max(this.#size, rows.length - this.#start));
    const wanted = rows.slice(this.#start, this.#start + this.#size).map((row) => describe(this.#view, row));
    const looks = new Map(wanted.map(({ key, look }) => [key, look]));
    for (const [key, { look, element }] of this.#drawn) {
      if (looks.get(key) === look) continue;
      element.remove();
      this.#drawn.delete(key);
      this.#plain.delete(key);
    }
    let following = null;
    for (const { key, look, make } of wanted.reverse()) {
      if (!this.#drawn.has(key)) {
        const element = $("messages").insertBefore(make(), following);
        this.#drawn.set(key, { look, element });
        if (element.querySelector("[data-part]")) this.#plain.add(key);
      }
      following = this.#drawn.get(key).element;
    }
    $("earlier").hidden = this.#start === 0;
    $("later").hidden = this.#start + this.#size >= rows.length;
    $("tail").hidden = !this.#view.live || !$("later").hidden;
    this.#fetchMarkdown().catch(() => {}); // the text stays plain until the next draw
  }

  /** Moves the window a step up or down, and keeps what is on screen where it is. */
  #move(direction) {
    const anchor = direction < 0 ? $("messages").firstElementChild : $("messages").lastElementChild;
    const before = anchor.getBoundingClientRect().top;
    const end = this.#start + this.#size + STEP;
    this.#stuck = false;
    this.#size = Math.min(MOST, this.#size + STEP);
    this.#start = Math.max(0, direction < 0 ? this.#start - STEP : Math.min(end, this.#rows.length) - this.#size);
    this.draw();
    $("scroller").scrollBy(0, anchor.getBoundingClientRect().top - before);
  }

  #fetchMarkdown = coalesced(async () => {
    const { id, signal } = this.#view;
    while (this.#plain.size) {
      const start = Math.min(...this.#plain);
      const limit = Math.min(MOST_AT_ONCE, Math.max(...this.#plain) + 1 - start);
      const rendered = await get(pathOf(id, `/markdown?start=${start}&limit=${limit}`), signal);
      for (let index = start; index < start + limit; index++) {
        if (this.#plain.delete(index)) showMarkdown(this.#drawn.get(index).element, rendered[index - start] ?? []);
      }
    }
  });
}
