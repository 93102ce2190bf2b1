// One conversation: follows its events, and draws it as it stood at the slider's turn.

import { Actors } from "./actors.js";
import { follow, linkTo } from "./api.js";
import { Controls } from "./controls.js";
import { $, count, h } from "./dom.js";
import { drawFlow } from "./flow.js";
import { Thread } from "./thread.js";
import { Transcript } from "./transcript.js";

export class Conversation {
  thread = new Thread();
  summary = null;
  #pinned = null; // the slider's turn, or null to keep up with the latest
  #trouble = "";
  #frame = 0;
  #closing = new AbortController();
  #transcript;
  #actors;
  #controls;
  #changed;

  constructor(id, writable, changed) {
    this.id = id;
    this.signal = this.#closing.signal;
    this.#changed = changed;
    this.#transcript = new Transcript(this);
    this.#actors = new Actors(this);
    this.#controls = new Controls(this, writable);
    $("title").textContent = id;
    $("turn").oninput = () => this.goTo($("turn").valueAsNumber);
    $("latest").onclick = () => this.goTo(null);
    follow(id, this.signal, (kind, data) => this.#hear(kind, data)).catch((error) => this.#lose(error.message));
    this.#draw();
  }

  get turn() {
    return this.#pinned ?? this.summary?.turns ?? 0;
  }

  get live() {
    return this.#pinned === null;
  }

  goTo(turn) {
    this.#pinned = turn === null || turn >= (this.summary?.turns ?? 0) ? null : turn;
    this.#transcript.stickToEnd();
    this.redraw();
  }

  redraw() {
    if (!this.signal.aborted) this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  close() {
    this.#closing.abort();
    cancelAnimationFrame(this.#frame);
  }

  #hear(kind, data) {
    if (kind === "message") {
      this.thread.add(data);
      this.#transcript.dropDrafts(data.message.source);
    } else if (kind === "token") {
      this.#transcript.extendDraft(data);
    } else if (kind === "status") {
      if (data.status !== this.summary?.status) this.#changed();
      if (data.status !== "running") this.#transcript.dropDrafts();
      this.summary = data;
      this.#trouble = "";
    } else if (kind === "deleted") {
      return this.#lose("This conversation was deleted.");
    } else if (kind === "offline") {
      this.#trouble = "reconnecting";
    }
    if (this.summary) this.redraw();
  }

  #lose(why) {
    if (this.signal.aborted) return;
    this.close();
    this.summary = null;
    this.#trouble = "unavailable";
    this.#draw();
    $("facts").textContent = why;
    this.#changed();
  }

  #draw() {
    this.#frame = 0;
    const { summary, thread, live, turn } = this;
    const end = live ? thread.shown.length : thread.lengthAt(turn);
    const status = this.#trouble || summary?.status || "loading";
    if ($("status").dataset.status !== status) $("status").dataset.status = $("status").textContent = status;
    $("facts").replaceChildren(...(summary ? facts(summary) : []));
    $("turn").max = summary?.turns ?? 0;
    $("turn").value = turn;
    $("turn").style.setProperty("--done", `${(100 * turn) / (summary?.turns || 1)}%`);
    const last = (summary?.turns ?? 0).toLocaleString();
    $("position").textContent = `${turn.toLocaleString()} of ${last}`;
    $("position").style.minWidth = `${2 * last.length + 3}ch`; // so that the slider keeps its size
    $("latest").disabled = live;
    const ended = live && ["idle", "failed"].includes(status);
    $("ending").textContent = ended ? (summary.reason ?? "") : "";
    $("ending").className = status;
    this.#controls.draw();
    this.#actors.draw();
    this.#transcript.draw(end);
    drawFlow(thread, end, this.#actors.next);
  }
}

function facts({ team, usage, parent }) {
  const tokens = `${count(usage.prompt_tokens, "token")} in, ${usage.completion_tokens.toLocaleString()} out`;
  const origin = parent && [" · forked from ", h("a", { href: linkTo(parent.id) }, parent.id), ` at turn ${parent.turn}`];
  return [`${team} · ${tokens}`, ...(origin ?? [])];
}
