// Actions on all the actors or conversations that match a search, and on all that an owner has.

import { get, parse, pathOf, post, query, remove } from "./api.js";
import { ask, tell } from "./dialogs.js";
import { $, count, h } from "./dom.js";
import { STUCK } from "./standing.js";

export const EFFECTS = {
  Retry: "The message runs again. The steps that it had finished are not repeated.",
  "Give up": "The message ends, and none of its code runs again. What it has done is not undone.",
  Cancel: "The handler gets Cancelled at its current or next wait or step, and may then undo its work.",
  Signal: "Only those that wait for this signal get it.",
  Answer: "Every approval that they wait for gets this answer.",
};

export function verbsFor(status) {
  if (["stuck", ...STUCK].includes(status)) return ["Retry", "Give up"];
  return { waiting: ["Signal", "Answer", "Cancel"], running: ["Cancel"], queued: ["Cancel"] }[status] ?? [];
}

export const valueFields = () => [
  ["Value", h("textarea", { name: "value", class: "code", spellcheck: "false" })],
  ["Send it as", h("select", { name: "form" }, h("option", {}, "text"), h("option", {}, "JSON"))],
];

export const valueOf = ({ value, form }) => (form === "JSON" ? parse(value) : value);

/** It leaves out whichever actor has changed since they were `counted`. */
export function actOnAll(verb, search, { count: number, is_all: isAll, as_of }) {
  const progress = h("p", { role: "status" });
  const answers = h("select", { name: "action" }, h("option", { value: "deny" }, "Deny"), h("option", { value: "approve" }, "Approve"));
  const fields = {
    Signal: [["Signal", h("input", { name: "name", required: true })], ...valueFields()],
    Answer: [["Answer", answers], ["Reason", h("input", { name: "reason" })]],
  }[verb];
  const title = `${verb} ${isAll ? "" : "over "}${count(number, `${search.status} actor`)}?`;
  return ask({ title, text: EFFECTS[verb], body: progress, fields, verb: `${verb} all` }, async (form, signal) => {
    const body = { action: form.action ?? verb.toLowerCase().replace(" ", "_"), as_of };
    if (verb === "Signal") Object.assign(body, { name: form.name, value: valueOf(form) });
    if (verb === "Answer") Object.assign(body, { reason: form.reason.trim() || null, by: $("user").value.trim() || null });
    let [done, skipped, after] = [0, 0, null];
    do {
      const page = await post(`actors/act?${query({ ...search, after })}`, body);
      [done, skipped, after] = [done + page.done, skipped + page.skipped, page.next];
      progress.textContent = `${done.toLocaleString()} so far. Close stops it.`;
    } while (after && !signal.aborted);
    const left = skipped ? ` ${count(skipped, "other")} had changed, did not fit or may not be touched by you.` : "";
    tell(`${after ? "Stopped after" : "Done for"} ${count(done, "actor")}.${left}`);
  });
}

/** `entries` are the failed conversations in the list. One that has moved on from how it was listed is left. */
export function retryConversations(entries) {
  const progress = h("p", { role: "status" });
  const text = "Each carries on from where it failed, and repeats no finished call.";
  const title = `Retry the ${count(entries.length, "failed conversation")} in the list?`;
  return ask({ title, text, body: progress, verb: "Retry all" }, async (_, signal) => {
    let done = 0;
    for (const { id, turns } of entries) {
      if (signal.aborted) break;
      try {
        const now = await get(pathOf(id));
        if (now.status !== "failed" || now.turns !== turns) continue;
        await post(pathOf(id, "/runs"), { as_of: now.as_of });
        progress.textContent = `${(++done).toLocaleString()} so far. Close stops it.`;
      } catch (error) {
        if (![403, 404, 409].includes(error.status)) throw error;
      }
    }
    tell(`Retried ${done.toLocaleString()} of ${count(entries.length, "conversation")}.`);
  });
}

export function eraseOwner(name) {
  const text = "Its conversations and its actors are deleted. A running conversation must be cancelled first. This cannot be undone.";
  const fields = [["Type the owner's name", h("input", { name: "typed", required: true, autocomplete: "off" })]];
  return ask({ title: `Erase all that ${name} owns?`, text, fields, verb: "Erase" }, async ({ typed }) => {
    if (typed !== name) throw new Error("That is not the owner's name.");
    const { deleted } = await (await remove(`conversations?${query({ owner: name })}`)).json();
    tell(`Erased all that ${name} owned: ${deleted.length.toLocaleString()} in all.`);
  });
}
