// What became of a call, in words.

import { h } from "./dom.js";

const FATES = {
  ran: "ran",
  failed: "failed",
  running: "started",
  unknown: "may have run",
  waiting: "awaits approval",
  approved: "approved, not run yet",
  denied: "denied",
  expired: "expired",
  not_run: "did not run",
};

export const hasStarted = ({ fate }) => ["ran", "failed", "running", "unknown"].includes(fate);

export const fateBadge = ({ fate }) => h("span", { class: `fate ${fate}` }, FATES[fate]);

export function approvalText({ approved, by, reason, arguments: edited }) {
  const parts = [approved ? "Approved" : "Denied", by && ` by ${by}`, edited && `, to run as ${JSON.stringify(edited)}`];
  return [...parts, reason && `: ${reason}`].filter(Boolean).join("");
}

/** It goes under the call as it ran, so for an edited one it gives the model's own arguments. */
export function approvalNote(approval, call) {
  const original = approval.arguments && `. Edited: the model had asked for ${call.arguments}`;
  return h("p", { class: "approval-note" }, approvalText({ ...approval, arguments: null }), original);
}

/** Each with the arguments that it ran with, which a person may have edited. */
export function effectList(effects) {
  const rows = effects.map((effect) => {
    const edited = effect.approval?.arguments;
    const call = `${effect.name}(${edited ? JSON.stringify(edited) : (effect.arguments ?? "…")})`;
    return h("li", {}, fateBadge(effect), " ", h("code", {}, call));
  });
  return rows.length > 0 && h("ul", { class: "effects" }, rows);
}
