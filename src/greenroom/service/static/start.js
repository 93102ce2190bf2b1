// The form for a new conversation.

import { get, linkTo, pathOf, post, randomHex, requireId } from "./api.js";
import { ask, sendOnEnter } from "./dialogs.js";
import { h, kept } from "./dom.js";

export async function startConversation() {
  const { teams, new_id: offered } = await get("session");
  // The last try that was not confirmed. Sent again as it was, it has the same key and starts nothing new.
  const unconfirmed = kept("new", {});
  const last = unconfirmed.get();
  const options = teams.map((name) => h("option", { value: name, selected: name === last.team }, name));
  const fields = [
    ["Task", h("textarea", { name: "task", rows: 4, required: true, onkeydown: sendOnEnter }, last.task)],
    ["Team", h("select", { name: "team" }, options)],
    ["Id", h("input", { name: "id", required: true, value: last.id ?? offered })],
  ];
  ask({ title: "New conversation", fields, verb: "Start" }, async (form) => {
    const { id, team, task } = form;
    if (!task.trim()) throw new Error("Type a task first.");
    requireId(id);
    const earlier = unconfirmed.get();
    const key = Object.keys(form).every((name) => form[name] === earlier[name]) ? earlier.key : randomHex(16);
    unconfirmed.set({ ...form, key });
    await post(pathOf(id, "/runs"), { team, task, new: true }, { "Idempotency-Key": key }).catch((error) => {
      if (error.status < 500) unconfirmed.set({});
      throw error.status === 404 ? new Error(`The id ${id} is taken, or is not yours to use.`) : error;
    });
    unconfirmed.set({});
    location.hash = linkTo(id);
  });
}
