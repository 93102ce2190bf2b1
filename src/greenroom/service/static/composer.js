// The box for a task. A task leaves the box as it is sent, and is kept with its idempotency key until the server
// has confirmed it. So the next can be typed at once, and one whose reply was lost can be sent again safely.

import { pathOf, post, randomHex } from "./api.js";
import { sendOnEnter } from "./dialogs.js";
import { $, h, keepDraft, kept } from "./dom.js";

const sending = new Set(); // the keys of the tasks that are on their way
let line = Promise.resolve(); // tasks go out one at a time, to arrive in order
let shown = null;

export class Composer {
  #view;
  #unconfirmed;
  #clearDraft;

  /** `fork(text, then)` is for a task that is sent from an earlier turn. */
  constructor(view, fork) {
    shown = this;
    this.#view = view;
    this.#unconfirmed = kept(`unconfirmed:${view.id}`, []);
    this.#clearDraft = keepDraft($("task"), `task:${view.id}`, view.signal);
    $("task").onkeydown = sendOnEnter;
    $("task").oninput = () => this.#draw();
    $("composer").onsubmit = (event) => {
      event.preventDefault();
      const text = $("task").value;
      if (!text.trim()) return;
      if (!view.live) return fork(text, this.#clearDraft);
      this.#clearDraft();
      return this.#send(this.#doubtful.find((each) => each.text === text) ?? { text, key: randomHex(16) });
    };
    this.#restore(this.#doubtful[0]);
  }

  get #doubtful() {
    return this.#unconfirmed.get().filter(({ key }) => !sending.has(key));
  }

  async #send(task) {
    const { id } = this.#view;
    const { key, text } = task;
    this.#unconfirmed.set([...this.#others(task), task]);
    sending.add(key);
    this.#draw();
    const sent = line.then(() => post(pathOf(id, "/runs"), { task: text, if_busy: "queue" }, { "Idempotency-Key": key }));
    line = sent.catch(() => {});
    let failed;
    try {
      await sent;
      this.#unconfirmed.set(this.#others(task));
    } catch (error) {
      failed = task;
      throw error;
    } finally {
      sending.delete(key);
      if (shown.#view.id === id) shown.#restore(failed); // the conversation may have been left and opened again
    }
  }

  #others({ key }) {
    return this.#unconfirmed.get().filter((each) => each.key !== key);
  }

  #restore(task) {
    if (task && !$("task").value) $("task").value = task.text;
    this.#draw();
  }

  #draw() {
    const discard = (task) => {
      this.#unconfirmed.set(this.#others(task));
      this.#draw();
    };
    const row = (task) =>
      h(
        "p",
        {},
        h("span", {}, task.text),
        sending.has(task.key)
          ? h("small", {}, "sending")
          : [
              h("small", {}, "not confirmed"),
              h("button", { class: "quiet", onclick: () => this.#send(task) }, "Send again"),
              h("button", { class: "quiet", onclick: () => discard(task) }, "Discard"),
            ],
      );
    const apart = this.#unconfirmed.get().filter(({ key, text }) => sending.has(key) || text !== $("task").value);
    $("unconfirmed").replaceChildren(...apart.map(row));
  }
}
