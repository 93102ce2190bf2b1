// Cards for asks. A click must never land on a card that the person did not aim at, so:
//
// - A card that is settled keeps its place and its size, and says how it ended.
// - Whenever cards may have moved, they take no click until they have been still for a moment.
// - The second click of a double-click does nothing.

import { get, linkTo, parse, pathOf, post, query } from "./api.js";
import { valueFields, valueOf } from "./bulk.js";
import { ask as openForm, sendOnEnter } from "./dialogs.js";
import { $, every, h, keepDraft, moment, pretty } from "./dom.js";
import { approvalText } from "./fates.js";
import { linkToActor } from "./standing.js";

// A click must not land on a card that it was not aimed at. So a settled card keeps its place, a new one goes
// last while the pointer is on the cards, and none takes a click for this long after any card has moved.
const STILL_MS = 700;
const LINGER_MS = 8000;
const TITLES = {
  approval: "needs your approval",
  input: "is waiting for an answer",
  outcome: "needs to know what happened",
  signal: "is waiting for a signal",
};
const ENDS = {
  answered: "Answered",
  expired: "Expired with no answer",
  gone: "Withdrawn: it is no longer asked",
  refused: "The tool refused the edited arguments",
};
// A tool checks edited arguments only as it is about to run. If it refuses them, it asks again.
const REFUSAL = /^(The tool refused the edited arguments: .*?)\n(Run .*)$/s;

export class AskCards {
  #cards = new Map(); // by the ask's id
  #box;
  #linked;
  #sizes = new ResizeObserver(() => this.#holdStill());
  #timer;

  /** `above` is the element whose size decides where `box` is. If `linked`, a card names its conversation. */
  constructor(box, above, { linked, signal }) {
    this.#box = box;
    this.#linked = linked;
    box.replaceChildren();
    for (const element of [box, above]) this.#sizes.observe(element);
    signal.addEventListener("abort", () => {
      this.#sizes.disconnect();
      clearTimeout(this.#timer);
    });
    every(1000, signal, () => this.#sweep());
  }

  /** `open` is all that is open now, in order, each as `{conversation or actor, owner, ask, may_answer}`. */
  update(open) {
    const ids = new Set(open.map(({ ask }) => ask.id));
    for (const [id, card] of this.#cards) {
      card.isListed = ids.has(id);
      if (!card.isListed) card.learnFate().catch(() => {}); // the next sweep asks again
    }
    for (const [at, entry] of open.entries()) {
      if (this.#cards.has(entry.ask.id)) continue;
      const card = new Card(entry, this.#linked);
      const refused = [...this.#cards.values()].find((each) => !each.isListed && card.followsRefusalOf(each));
      const next = open.slice(at + 1).find(({ ask }) => this.#cards.has(ask.id));
      // Under the pointer a new card goes last, where it moves no other.
      const place = refused ?? (this.#box.matches(":hover") ? null : this.#cards.get(next?.ask.id));
      this.#sizes.observe(this.#box.insertBefore(card.element, place?.element ?? null));
      this.#cards.set(entry.ask.id, card);
      if (refused) this.#remove(refused);
      this.#holdStill();
      if (!this.#linked && [...this.#cards.values()].find((each) => !each.settledAt) === card) {
        card.element.scrollIntoView({ block: "nearest" });
      }
    }
  }

  #remove(card) {
    this.#sizes.unobserve(card.element);
    card.element.remove();
    this.#cards.delete(card.id);
    this.#holdStill();
  }

  #holdStill() {
    const hold = (isHeld) => {
      for (const button of this.#box.querySelectorAll("button")) button.ariaDisabled = isHeld;
    };
    hold(true);
    clearTimeout(this.#timer);
    this.#timer = setTimeout(hold, STILL_MS, false);
  }

  async #sweep() {
    for (const card of this.#cards.values()) {
      if (!card.isListed) await card.learnFate();
      if (!card.settledAt || Date.now() - card.settledAt < LINGER_MS || this.#box.matches(":hover")) continue;
      this.#remove(card);
    }
  }
}

class Card {
  isListed = true;
  settledAt = 0;
  #ask;
  #call;
  #path;
  #isSending = false;
  #outcome = h("p", { class: "outcome", role: "status", tabindex: -1 });
  #clearDraft;

  constructor({ conversation, actor, owner, ask, may_answer: mayAnswer }, linked) {
    this.id = ask.id;
    this.#ask = ask;
    this.#call = JSON.stringify([conversation, actor, ask.actor, ask.tool, ask.arguments]);
    const [, refusal, prompt = ask.prompt] = (ask.kind === "approval" && ask.prompt.match(REFUSAL)) || [];
    this.#path = actor
      ? `actor/answer?${query({ id: actor, ask: ask.id })}`
      : pathOf(conversation, `/answers/${encodeURIComponent(ask.id)}`);
    const asker = actor && [actor, ""].includes(ask.actor) ? `This ${actor.split("/")[0]}` : ask.actor;
    const field =
      ask.kind === "approval"
        ? h("input", { "aria-label": "Reason", placeholder: "Reason, if any" })
        : h("textarea", { rows: 1, "aria-label": "Answer", onkeydown: sendOnEnter });
    this.#clearDraft = keepDraft(field, `ask:${ask.id}`);
    const onsubmit = (event) => {
      event.preventDefault();
      if (ask.kind !== "approval") this.#sendText(field);
    };
    this.element = h(
      "form",
      { class: "ask", onsubmit },
      h(
        "header",
        {},
        h("h2", { role: linked ? null : "alert" }, `${asker} ${TITLES[ask.kind]}`),
        linked && h("a", { href: actor ? linkToActor(actor) : linkTo(conversation) }, actor ?? conversation),
        owner && h("small", {}, owner),
        ask.expires && h("small", {}, `expires ${moment(ask.expires)}`),
      ),
      h(
        "div",
        { class: "stack" },
        refusal && h("p", { class: "problem" }, refusal),
        h("p", { class: ask.tool ? "question call" : "question", tabindex: 0 }, prompt),
      ),
      mayAnswer && ask.kind !== "signal" && h("footer", {}, field, this.#buttons(field)),
      mayAnswer && ask.signal && h("footer", {}, button("Send it…", () => this.#signal(conversation))),
      this.#outcome,
    );
    if (ask.kind === "input") this.#showQuestion().catch(() => {}); // the transcript has it too
  }

  followsRefusalOf(other) {
    return other.#call === this.#call && REFUSAL.test(this.#ask.prompt);
  }

  /** An input's own prompt says only "Enter your response". */
  async #showQuestion() {
    const { question } = await get(this.#path);
    const line = this.element.querySelector(".question");
    if (question?.text) line.before(h("p", { class: "question said" }, h("strong", {}, `${question.source}: `), question.text));
  }

  /** Asks the server how it ended, if it has. */
  async learnFate() {
    if (this.settledAt || this.#isSending) return;
    const end = await get(this.#path).catch((error) => {
      if (error.status === 404) return { fate: "gone" };
      throw error;
    });
    if (end.fate === "open" || this.settledAt || this.#isSending) return;
    const text = ENDS[end.fate] ?? approvalText({ ...end, approved: end.fate === "approved" });
    this.#settle(["gone", "expired"].includes(end.fate) ? text : `Already settled. ${text}`);
  }

  #buttons(field) {
    const { kind, arguments: original } = this.#ask;
    if (kind === "approval") {
      const decide = (answer) => this.#send({ answer, reason: field.value.trim() || null });
      return [
        button("Approve", () => decide(true), "primary"),
        button("Deny", () => decide(false)),
        original && button("Edit…", () => this.#edit(field.value), "quiet"),
      ];
    }
    return [
      button("Answer", () => this.#sendText(field), "primary"),
      kind === "outcome" && button("It took effect", () => this.#send({ answer: true })),
      kind === "outcome" && button("Run it again", () => this.#send({ answer: false })),
    ];
  }

  #signal(conversation) {
    const { id, signal: name } = this.#ask;
    openForm({ title: `Send "${name}"`, fields: valueFields(), verb: "Send" }, async (form) => {
      await post(pathOf(conversation, `/signals/${encodeURIComponent(name)}`), { value: valueOf(form), ask: id });
      this.#settle("Sent");
    });
  }

  #sendText(field) {
    if (field.value.trim()) return this.#send({ answer: field.value });
    field.setCustomValidity("Type an answer first.");
    field.oninput = () => field.setCustomValidity("");
    field.reportValidity();
  }

  #edit(draft) {
    const original = pretty(this.#ask.arguments);
    const fields = [
      ["Arguments", h("textarea", { name: "text", class: "code", required: true, spellcheck: "false" }, original)],
      ["Reason", h("input", { name: "reason", value: draft })],
    ];
    openForm({ title: `Edit ${this.#ask.tool}`, fields, verb: "Approve as edited" }, ({ text, reason }) => {
      if (!JSON.rawJSON && /[^.\d]\d{16}/.test(text)) throw new Error("This browser would round a long number.");
      const edited = parse(text);
      if (edited?.constructor !== Object) throw new Error("The arguments are a JSON object.");
      if (this.settledAt) throw new Error(this.#outcome.textContent);
      return this.#send({ answer: true, reason: reason.trim() || null, arguments: text === original ? null : edited });
    });
  }

  async #send(body) {
    if (this.settledAt || this.#isSending) return;
    this.#isSending = true;
    if (this.#ask.kind === "approval") body.by = $("user").value.trim() || null;
    try {
      await post(this.#path, body);
      this.#settle(this.#ask.kind === "approval" ? approvalText({ ...body, approved: body.answer }) : ENDS.answered);
    } catch (error) {
      this.#isSending = false;
      if ([404, 409].includes(error.status)) await this.learnFate();
      if (this.settledAt) error.message = `Your answer was not taken. ${this.#outcome.textContent}`;
      throw error;
    }
  }

  #settle(text) {
    const hadFocus = this.element.contains(document.activeElement);
    this.settledAt = Date.now();
    this.#outcome.textContent = text;
    this.element.classList.add("settled");
    this.#clearDraft();
    if (hadFocus) this.#outcome.focus({ preventScroll: true });
  }
}

/** A key's click has a `detail` of 0. It goes where the focus is, which does not slide. */
function button(label, act, look) {
  const onclick = ({ detail, target }) => {
    if (detail === 0 || (detail === 1 && target.ariaDisabled !== "true")) act();
  };
  return h("button", { type: "button", class: look, onclick }, label);
}
