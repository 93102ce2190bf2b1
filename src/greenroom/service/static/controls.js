// What a person can do to a conversation. Each action names the moment that the person saw, its `as_of`,
// and the server refuses it if that has passed.

import { get, linkTo, pathOf, post, query, randomHex, remove, requireId } from "./api.js";
import { Composer } from "./composer.js";
import { ask } from "./dialogs.js";
import { $, count, every, h } from "./dom.js";
import { effectList, hasStarted } from "./fates.js";
import { labelText } from "./list.js";
import { replay } from "./verdict.js";

const MOST_NAMED = 20; // forks, in a dialog

export class Controls {
  #view;

  constructor(view) {
    this.#view = view;
    $("verdict").hidden = true;
    new Composer(view, (task, then) => this.#fork({ task }, then));
    $("carry-on").onclick = ({ detail }) => detail < 2 && this.#carryOn();
    $("cancel").onclick = ({ detail }) => detail < 2 && this.#cancel();
    $("replay").onclick = () => replay(view);
    $("fork").onclick = () => this.#fork();
    $("label").onclick = () => this.#label();
    $("delete").onclick = () => this.#delete();
  }

  draw() {
    const { summary, live } = this.#view;
    const may = (action) => this.#view.may(action);
    const status = summary?.status;
    const maySend = may("send") && (live || may("fork"));
    const isRetry = live && status === "failed";
    $("actions").hidden = !summary;
    // Beside a box for an answer, a second box would take the answer for a task.
    $("composer").hidden = !summary || !maySend || (live && summary.waiting.some(({ kind }) => kind === "input"));
    $("send").textContent = status === "idle" || !live ? "Send" : "Queue";
    $("carry-on").hidden = !maySend || (live && !["idle", "failed"].includes(status));
    $("carry-on").textContent = isRetry ? "Retry" : "Carry on";
    $("carry-on").className = isRetry ? "primary" : "";
    $("cancel").hidden = status === "idle" || !may("cancel");
    for (const action of ["replay", "fork", "label", "delete"]) $(action).hidden = !may(action);
  }

  #post(path, body) {
    return post(pathOf(this.#view.id, path), body);
  }

  #carryOn() {
    return this.#view.live ? this.#post("/runs", { as_of: this.#view.summary.as_of }) : this.#fork({});
  }

  async #cancel() {
    const view = this.#view;
    const { as_of } = view.summary;
    let run = view.thread.latestTask;
    const body = h("div", { class: "stack" });

    async function describe() {
      await view.catchUp();
      if (run < 0) run = view.thread.latestTask; // the timeline had yet to load
      const hasEnded = view.summary.status === "idle" || view.thread.latestTask !== run;
      const done = view.thread.effectsSince(run).filter(hasStarted);
      const text = [
        done.length ? "These calls have already been made, and will not be undone." : "It has made no call so far.",
        view.summary.status === "running" && "It is still running, and may make more.",
        view.summary.queued && `${count(view.summary.queued, "queued task")} will then start.`,
      ];
      if (hasEnded) body.replaceChildren(h("p", {}, "This run has ended meanwhile, so there is nothing to cancel."));
      else body.replaceChildren(h("p", {}, text.filter(Boolean).join(" ")), effectList(done) || "");
    }

    await describe();
    const closing = new AbortController();
    every(1000, AbortSignal.any([closing.signal, view.signal]), describe);
    await ask({ title: "Cancel this run?", body, verb: "Cancel the run" }, () => this.#post("/cancel", { as_of }));
    closing.abort();
  }

  /** With a `run`, the fork is started with that: a task, or nothing to carry on. */
  async #fork(run, then) {
    const { id, turn, live, summary } = this.#view;
    // At rest, the latest moment includes whatever ended the run. While it runs, only a number stays put.
    const from = live && summary.status !== "running" ? { as_of: summary.as_of } : { turn };
    const { forks } = await get(pathOf(id, "/forks"), this.#view.signal);
    let offered = `${id}-turn-${turn}`;
    for (let number = 2; forks.includes(offered); number++) offered = `${id}-turn-${turn}-${number}`;
    const fields = [["New id", h("input", { name: "to", required: true, value: offered })]];
    const [what, verb] = run?.task ? ["the task goes to", "Fork and send"] : ["it carries on in", "Fork and carry on"];
    const text = run
      ? `You are looking at turn ${turn}, so ${what} a fork from there. To go on from the end, choose Latest.`
      : "The fork starts just after this turn, and repeats no earlier effect.";
    const key = randomHex(16);
    let made = null; // so that a run that was refused, or whose reply was lost, can be asked for again
    ask({ title: `Fork at turn ${turn}`, text, fields, verb: run ? verb : "Fork" }, async ({ to }) => {
      if (made?.id !== to) made = await this.#post("/fork", { to: requireId(to), ...from });
      if (run?.task) await post(pathOf(to, "/runs"), run, { "Idempotency-Key": key });
      else if (run) await post(pathOf(to, "/runs"), { as_of: made.as_of });
      then?.();
      location.hash = linkTo(to);
    });
  }

  /** Only what was changed is sent, so that a label which someone else has set meanwhile stays. */
  async #label() {
    const old = await get(pathOf(this.#view.id, "/labels"), this.#view.signal);
    const fields = [["One name=value on each line", h("textarea", { name: "text", class: "code" }, labelText(old, "\n"))]];
    ask({ title: "Labels", fields, verb: "Save" }, async ({ text }) => {
      const lines = text.split("\n").filter((line) => line.trim());
      if (!lines.every((line) => /^[^=]+=./.test(line))) throw new Error("Each line is name=value.");
      const typed = Object.fromEntries(lines.map((line) => line.split(/=(.*)/s).map((part) => part.trim())));
      const changed = Object.keys({ ...old, ...typed }).filter((name) => old[name] !== typed[name]);
      await this.#post("/labels", Object.fromEntries(changed.map((name) => [name, typed[name] ?? null])));
      await this.#view.changed();
    });
  }

  async #delete() {
    const { id, summary, signal } = this.#view;
    const { forks, others } = await get(pathOf(id, "/forks"), signal);
    const total = forks.length + others;
    const named = forks.slice(0, MOST_NAMED);
    const rest = total > named.length && h("li", {}, `and ${(total - named.length).toLocaleString()} more`);
    const body = total > 0 && [
      h("p", {}, `Its text stays in ${count(total, "fork")}:`),
      h("ul", {}, named.map((each) => h("li", {}, each)), rest),
      !others && h("label", { class: "check" }, h("input", { type: "checkbox", name: "forks" }), "Delete the forks too"),
    ];
    ask({ title: `Delete ${id}?`, text: "This cannot be undone.", body, verb: "Delete" }, async (form) => {
      await remove(pathOf(id, `?${query({ forks: "forks" in form, as_of: summary.as_of })}`));
      location.hash = "";
      await this.#view.changed();
    });
  }
}
