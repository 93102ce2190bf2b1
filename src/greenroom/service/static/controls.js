// What a person can do to a conversation: send, answer, cancel, fork, replay and delete.

import { linkTo, pathOf, post, randomHex, remove } from "./api.js";
import { ask, sendOnEnter } from "./dialogs.js";
import { $, h } from "./dom.js";

const ASKS = {
  approval: { title: "needs your approval", choices: [["Approve", true], ["Deny", false]] },
  input: { title: "is waiting for an answer", typed: true, choices: [] },
  outcome: {
    title: "needs to know what happened",
    typed: true,
    choices: [["It took effect", true], ["Run it again", false]],
  },
};

export class Controls {
  #view;
  #writable;
  #cards = new Map();
  #key = randomHex(16);

  constructor(view, writable) {
    this.#view = view;
    this.#writable = writable;
    $("verdict").hidden = true;
    $("asks").replaceChildren();
    $("task").value = "";
    $("task").onkeydown = sendOnEnter;
    $("task").oninput = () => (this.#key = randomHex(16)); // sending the same text twice starts one run
    $("composer").onsubmit = (event) => this.#send(event);
    $("carry-on").onclick = () => this.#post("/runs", {});
    $("cancel").onclick = () => this.#post("/cancel");
    $("replay").onclick = () => this.#replay();
    $("fork").onclick = () => this.#fork();
    $("delete").onclick = () => this.#delete();
  }

  draw() {
    const { summary, live } = this.#view;
    const atRest = ["idle", "failed"].includes(summary?.status);
    const asks = summary?.waiting ?? [];
    $("actions").hidden = !this.#writable || !summary;
    $("composer").hidden = $("actions").hidden || asks.length > 0;
    $("send").disabled = !atRest;
    $("carry-on").hidden = !atRest;
    $("cancel").hidden = summary?.status === "idle";
    $("asks").hidden = !live;
    for (const [id, card] of this.#cards) {
      if (asks.some((each) => each.id === id)) continue;
      if (card.contains(document.activeElement)) $("scroller").focus();
      card.remove();
      this.#cards.delete(id);
    }
    for (const each of asks.filter(({ id }) => !this.#cards.has(id))) {
      this.#cards.set(each.id, $("asks").appendChild(this.#card(each)));
    }
  }

  #post(path, body, headers) {
    return post(pathOf(this.#view.id, path), body, headers);
  }

  #card({ id, kind, prompt, actor }) {
    const { title, typed, choices } = ASKS[kind];
    const answer = (value) => this.#post(`/answers/${id}`, { answer: value });
    const text = h("textarea", { rows: 1, "aria-label": "Answer", onkeydown: sendOnEnter });
    const inputs = [
      typed && [text, h("button", { class: "primary" }, "Answer")],
      choices.map(([label, value]) =>
        h("button", { type: "button", class: value && !typed && "primary", onclick: () => answer(value) }, label),
      ),
    ];
    const onsubmit = (event) => {
      event.preventDefault();
      answer(text.value);
    };
    return h(
      "form",
      { class: "ask", onsubmit },
      h("h2", { role: "alert" }, `${actor} ${title}`),
      h("p", { class: kind, tabindex: 0 }, prompt),
      this.#writable && h("footer", {}, ...inputs),
    );
  }

  async #send(event) {
    event.preventDefault();
    if ($("send").disabled) return;
    await this.#post("/runs", { task: $("task").value }, { "Idempotency-Key": this.#key });
    if (this.#view.signal.aborted) return;
    $("task").value = "";
    this.#view.goTo(null);
  }

  async #replay() {
    showVerdict("", "Replaying today's team on the record…");
    const { same, turn, actor, difference } = await this.#post("/replay").catch((error) => {
      $("verdict").hidden = true;
      throw error;
    });
    if (this.#view.signal.aborted) return;
    if (same) return showVerdict("same", "Today's team does just what was recorded.");
    const [summary, ...lines] = difference.split("\n");
    const marks = { "+": "ins", "-": "del" };
    const diff = lines.length > 0 && h("pre", {}, lines.map((line) => h(marks[line[0]] ?? "span", {}, line)));
    showVerdict("diverged", turn === null ? summary : `Diverged at turn ${turn}, in ${actor}: ${summary}`, diff);
    if (turn !== null) this.#view.goTo(turn);
  }

  #fork() {
    const { id, turn } = this.#view;
    const fields = [["New id", h("input", { name: "to", required: true, value: `${id}-turn-${turn}` })]];
    const text = "The fork starts just after this turn, and repeats no earlier effect.";
    ask({ title: `Fork at turn ${turn}`, text, fields, verb: "Fork" }, async ({ to }) => {
      await this.#post("/fork", { to, turn });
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

function showVerdict(kind, text, diff) {
  const dismiss = h("button", { class: "quiet", onclick: () => ($("verdict").hidden = true) }, "Dismiss");
  $("verdict").replaceChildren(h("strong", {}, text), dismiss, diff || "");
  $("verdict").className = kind;
  $("verdict").hidden = false;
}
