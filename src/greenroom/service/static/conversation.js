// One conversation: follows its events, and draws it as it stands or as it stood after a turn.

import { Actors } from "./actors.js";
import { get, linkTo, pathOf, post } from "./api.js";
import { AskCards } from "./asks.js";
import { Controls } from "./controls.js";
import { $, coalesced, count, dollars, duration, every, h, moment } from "./dom.js";
import { body, heading } from "./message.js";
import { follow } from "./stream.js";
import { Thread } from "./thread.js";
import { Transcript } from "./transcript.js";

export class Conversation {
  thread = new Thread();
  summary = null;
  /** The turn that is shown, or null to keep up with the latest. */
  pinned;
  #allowed = [];
  #queued = [];
  #drawnQueue = null;
  #newsAt = 0;
  #isStale = false; // whether the timeline is behind the events
  #trouble = "";
  #frame = 0;
  #losing = new AbortController();
  #transcript;
  #actors;
  #controls;
  #asks;

  constructor(id, turn, leaving, changed) {
    this.id = id;
    this.pinned = turn;
    const signal = (this.signal = AbortSignal.any([leaving, this.#losing.signal]));
    signal.addEventListener("abort", () => cancelAnimationFrame(this.#frame));
    this.changed = changed;
    this.#transcript = new Transcript(this);
    this.#actors = new Actors(this);
    this.#controls = new Controls(this);
    this.#asks = new AskCards($("asks"), $("scroller"), { signal });
    $("title").textContent = id;
    $("turn").oninput = $("turn-number").onchange = ({ target }) => this.goTo(Math.floor(target.valueAsNumber) || 0);
    $("latest").onclick = () => this.goTo(null);
    this.#follow().catch((error) => this.#lose(error.message));
    every(1000, signal, () => {
      this.#drawEnding();
      return this.#isStale && this.catchUp();
    });
    this.#draw();
  }

  async #follow() {
    const begin = async () => (this.#allowed = await get(pathOf(this.id, "/allowed"), this.signal));
    await follow(this.id, this.signal, begin, (kind, data) => this.#hear(kind, data));
  }

  may(action) {
    return this.#allowed.includes(action);
  }

  get turn() {
    return this.pinned ?? this.summary?.turns ?? 0;
  }

  get live() {
    return this.pinned === null;
  }

  /** The slider has one more stop than there are turns, if anything has happened since the last. */
  get #lastStop() {
    return (this.summary?.turns ?? 0) + (this.thread.hasTail ? 1 : 0);
  }

  goTo(turn) {
    this.pinned = turn === null || turn >= this.#lastStop ? null : Math.max(0, turn);
    history.replaceState(null, "", linkTo(this.id, this.pinned));
    this.#transcript.stickToEnd();
    this.redraw();
  }

  redraw() {
    if (!this.signal.aborted) this.#frame ||= requestAnimationFrame(() => this.#draw());
  }

  /** Learns from the server which turn each message belongs to, and what became of each call. */
  async catchUp() {
    const { thread } = this;
    const start = thread.settled;
    const reply = await get(pathOf(this.id, `/timeline?start=${start}`), this.signal);
    const sections = reply.sections.map((section, index) => ({ ...section, number: start + index }));
    const all = [...thread.sections.slice(0, start), ...sections];
    if (all.length >= thread.sections.length) thread.sections = all; // or a later reply has overtaken this
    this.#queued = reply.queued;
    this.#newsAt = Math.max(this.#newsAt, Date.now() - 1000 * reply.quiet_seconds);
    if (!this.live && this.pinned >= this.#lastStop) this.goTo(null);
    this.redraw();
  }

  #keepUp = coalesced(async () => {
    this.#isStale = await this.catchUp().then(
      () => false,
      () => true,
    );
  });

  #hear(kind, data) {
    if (kind === "message") {
      this.thread.shown.push(data);
      this.thread.hue(data.message.source);
      this.#transcript.dropDrafts(data.message.source);
    } else if (kind === "token") {
      this.#newsAt = Date.now();
      return this.#transcript.extendDraft(data);
    } else if (kind === "status") {
      if (data.status !== this.summary?.status || data.waiting.length) this.changed().catch(() => {});
      if (data.status !== "running") this.#transcript.dropDrafts();
      this.summary = data;
      this.#trouble = "";
      const mayAnswer = ({ kind }) => this.may({ input: "answer", signal: "signal" }[kind] ?? "approve");
      this.#asks.update(data.waiting.map((ask) => ({ conversation: this.id, ask, may_answer: mayAnswer(ask) })));
      this.#keepUp();
    } else if (kind === "deleted") {
      return this.#lose("This conversation was deleted.");
    } else if (kind === "offline") {
      this.#trouble = "reconnecting";
    }
    if (this.summary) this.redraw();
  }

  #lose(why) {
    if (this.signal.aborted) return;
    this.#losing.abort();
    this.summary = null;
    this.#trouble = "unavailable";
    this.#draw();
    $("asks").replaceChildren();
    $("facts").textContent = why;
    this.changed();
  }

  #draw() {
    this.#frame = 0;
    const { summary, thread, live, turn } = this;
    const status = this.#trouble || summary?.status || "loading";
    if ($("status").dataset.status !== status) $("status").dataset.status = $("status").textContent = status;
    $("facts").replaceChildren(...(summary ? facts(summary) : []));
    $("turn").max = this.#lastStop;
    $("turn").value = this.pinned ?? this.#lastStop;
    $("turn").style.setProperty("--done", `${(100 * $("turn").value) / (this.#lastStop || 1)}%`);
    if (document.activeElement !== $("turn-number")) $("turn-number").value = turn;
    $("position").textContent = `of ${(summary?.turns ?? 0).toLocaleString()}`;
    $("latest").disabled = live;
    $("asks").hidden = !live;
    this.#drawQueue();
    this.#drawEnding();
    this.#controls.draw();
    this.#actors.draw();
    this.#transcript.draw(thread.rowsAt(this.pinned));
  }

  #drawQueue() {
    if (this.#drawnQueue === (this.#drawnQueue = this.#queued.map(({ id }) => id).join())) return;
    $("queue").replaceChildren(...this.#queued.map((task) => this.#queuedTask(task)));
  }

  #queuedTask({ id, messages }) {
    const { source } = messages[0];
    // The next task moves up under the pointer, so the second click of a double-click does nothing.
    const onclick = ({ detail }) => detail < 2 && post(pathOf(this.id, `/queue/${id}/remove`));
    const remove = this.may("cancel") && h("button", { class: "quiet", onclick }, "Remove");
    const head = heading(source, h("small", {}, "queued"), remove);
    return h("article", { "--hue": this.thread.hue(source) }, head, messages.map((message) => body(message)));
  }

  #drawEnding() {
    const { status, reason, due } = this.summary ?? {};
    const texts = {
      idle: () => reason,
      failed: () => reason,
      retrying: () => `${reason} The next try is at ${moment(due)}.`,
      running: () => this.#wait(),
    };
    $("ending").textContent = texts[status]?.() ?? "";
    $("ending").className = status ?? "";
  }

  #wait() {
    const seconds = (Date.now() - this.#newsAt) / 1000;
    if (!this.#newsAt || seconds < 2) return "";
    this.#isStale = true; // a call starts with no event
    const open = this.thread.sections[this.thread.settled];
    const calls = open?.effects.filter(({ fate }) => fate === "running").map(({ name }) => name);
    const names = calls?.length ? calls : this.#actors.next;
    return `Waiting ${duration(seconds)} for ${names.join(", ") || "the team"}`;
  }
}

function facts({ team, owner, usage, cost_usd: cost, queued, parent }) {
  const tokens = `${count(usage.prompt_tokens, "token")} in, ${usage.completion_tokens.toLocaleString()} out`;
  const parts = [owner, team, tokens, cost === null ? "cost unknown" : cost && dollars(cost), queued && `${queued} queued`];
  const origin = parent && [" · forked from ", h("a", { href: linkTo(parent.id) }, parent.id), ` at turn ${parent.turn}`];
  return [parts.filter(Boolean).join(" · "), ...(origin ?? [])];
}
