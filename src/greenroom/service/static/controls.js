// What a person can do to a conversation: send, cancel, fork, replay and delete.

import { linkTo, pathOf, post, randomHex, remove } from "./api.js";
import { ask, sendOnEnter } from "./dialogs.js";
import { $, count, h, keepDraft } from "./dom.js";
import { effectList, hasStarted } from "./fates.js";

export class Controls {
  #view;
  #key = randomHex(16);
  #clearDraft;

  constructor(view) {
    this.#view = view;
    $("verdict").hidden = true;
    this.#clearDraft = keepDraft($("task"), `task:${view.id}`, view.signal);
    $("task").onkeydown = sendOnEnter;
    $("task").oninput = () => (this.#key = randomHex(16)); // sending the same text twice starts one run
    $("composer").onsubmit = (event) => this.#send(event);
    $("carry-on").onclick = ({ detail }) => detail < 2 && this.#post("/runs", {});
    $("cancel").onclick = ({ detail }) => detail < 2 && this.#cancel();
    $("replay").onclick = () => this.#replay();
    $("fork").onclick = () => this.#fork();
    $("delete").onclick = () => this.#delete();
  }

  draw() {
    const { summary, writable } = this.#view;
    const status = summary?.status;
    $("actions").hidden = !writable || !summary;
    // Beside a box for an answer, a second box would take the answer for a task.
    $("composer").hidden = $("actions").hidden || summary.waiting.some(({ kind }) => kind === "input");
    $("send").textContent = status === "idle" ? "Send" : "Queue";
    $("carry-on").hidden = !["idle", "failed"].includes(status);
    $("carry-on").textContent = status === "failed" ? "Retry" : "Carry on";
    $("carry-on").className = status === "failed" ? "primary" : "";
    $("cancel").hidden = status === "idle";
  }

  #post(path, body, headers) {
    return post(pathOf(this.#view.id, path), body, headers);
  }

  async #send(event) {
    event.preventDefault();
    const task = $("task").value;
    if (!task.trim()) return;
    if (!this.#view.live) return this.#fork(task);
    await this.#post("/runs", { task, if_busy: "queue" }, { "Idempotency-Key": this.#key });
    this.#clearDraft();
    if (!this.#view.signal.aborted) this.#view.goTo(null);
  }

  async #cancel() {
    const view = this.#view;
    await view.catchUp();
    const done = view.thread.effectsOfRun().filter(hasStarted);
    const text = [
      done.length ? "These calls have already been made, and will not be undone." : "It has made no call so far.",
      view.summary.status === "running" && "It is still running, and may make more.",
      view.summary.queued && `${count(view.summary.queued, "queued task")} will then start.`,
    ];
    const form = { title: "Cancel this run?", text: text.filter(Boolean).join(" "), body: effectList(done) };
    ask({ ...form, verb: "Cancel the run" }, () => this.#post("/cancel"));
  }

  async #replay() {
    showVerdict("", "Replaying today's team on the record…");
    const { same, turn, actor, difference, checked } = await this.#post("/replay").catch((error) => {
      $("verdict").hidden = true;
      throw error;
    });
    if (this.#view.signal.aborted) return;
    if (same) return showVerdict(...agreement(checked));
    const [summary, ...lines] = difference.split("\n");
    const marks = { "+": "ins", "-": "del" };
    const diff = lines.length > 0 && h("pre", {}, lines.map((line) => h(marks[line[0]] ?? "span", {}, line)));
    showVerdict("diverged", turn === null ? summary : `Diverged at turn ${turn}, in ${actor}: ${summary}`, diff);
    if (turn !== null) this.#view.goTo(turn);
  }

  /** With a `task`, the fork is given it. */
  #fork(task) {
    const { id, turn, live } = this.#view;
    const fields = [["New id", h("input", { name: "to", required: true, value: `${id}-turn-${turn}` })]];
    const text = task
      ? `You are looking at turn ${turn}, so the task goes to a fork from there. To add it at the end, choose Latest.`
      : "The fork starts just after this turn, and repeats no earlier effect.";
    let made = null; // so that a task that was refused can be sent again
    ask({ title: `Fork at turn ${turn}`, text, fields, verb: task ? "Fork and send" : "Fork" }, async ({ to }) => {
      if (made !== to) await this.#post("/fork", { to, turn: live ? null : turn });
      made = to;
      if (task) {
        await post(pathOf(to, "/runs"), { task }, { "Idempotency-Key": this.#key });
        this.#clearDraft();
      }
      location.hash = linkTo(to);
    });
  }

  #delete() {
    const { id } = this.#view;
    ask({ title: `Delete ${id}?`, text: "This cannot be undone. Its forks stay.", verb: "Delete" }, async () => {
      await remove(pathOf(id));
      location.hash = "";
    });
  }
}

function agreement({ turns, steps, open_turn: hasOpenTurn, model_changes: changed }) {
  if (!turns && !steps) return ["unsure", "There is nothing on record to check yet."];
  const extent = `${count(turns, "turn")}${hasOpenTurn ? " and the open one" : ""}, with ${count(steps, "step")}`;
  const text = `Today's team does just what was recorded: ${extent}.`;
  if (!changed.length) return ["same", text];
  return ["unsure", `${text} But ${changed.join(", ")} now has another model or settings, which only a rerun tries.`];
}

function showVerdict(kind, text, diff) {
  const dismiss = h("button", { class: "quiet", onclick: () => ($("verdict").hidden = true) }, "Dismiss");
  $("verdict").replaceChildren(h("strong", {}, text), dismiss, diff || "");
  $("verdict").className = kind;
  $("verdict").hidden = false;
}
