// Where a durable actor stands and why, in words, and the tables that show such things.

import { query } from "./api.js";
import { count, duration, h, moment } from "./dom.js";

export const STUCK = ["parked", "retrying", "dead"];

export const linkToActor = (id) => `#${query({ actors: id })}`;

export const statusBadge = (status) => h("span", { class: "status", "data-status": status }, status);

export const age = (time) => time && h("time", { datetime: time, title: moment(time) }, roughly(Date.now() - Date.parse(time)));

function roughly(ms) {
  return ms < 60_000 ? "under a minute" : duration(ms / 1000).replace(/ \d+ s$/, "");
}

/** Its text is there only for whoever may inspect the actor. */
export const failure = ({ error, error_text: text }) => error && (text ? `${error}: ${text}` : error);

export const call = ({ type, data }) =>
  type === "MethodCall" ? `${data.method}(${JSON.stringify(data.arguments)})` : `${type} ${JSON.stringify(data)}`;

export function waitText({ kind, signal, prompt, tool }) {
  if (kind === "signal") return signal ? `the signal "${signal}"` : prompt.startsWith("Trying") ? "the next try" : "a sleep to end";
  if (kind === "approval") return tool ? `approval of ${tool}` : `approval ("${prompt}")`;
  return { input: "a person's answer", outcome: `a person to say what became of ${tool ?? "a call"}` }[kind] ?? replyText(prompt);
}

const replyText = (prompt) => prompt.replace(/^Waiting for /, "");

export function why(summary) {
  const { status, title, step, waiting, until, limit } = summary;
  const at = step ? ` at the step ${step}` : "";
  if (status === "waiting") {
    const others = waiting.length > 1 ? `, and ${count(waiting.length - 1, "other wait")}` : "";
    return `${title} waits${waiting.length ? ` for ${waitText(waiting[0])}` : ""}${others}${until ? `, until ${moment(until)}` : ""}`;
  }
  if (status === "running" && limit) return `${title} waits${at} for its turn under the limit "${limit}"`;
  if (status === "running") return `${title} is running${at}`;
  if (status === "queued") return `${title} waits for a worker`;
  if (status === "idle") return "";
  const next = status === "retrying" && until ? ` (the next try is at ${moment(until)})` : "";
  return `${title} failed${at}${summary.error ? ` with ${failure(summary)}` : ""}${next}`;
}

export function table(columns, rows) {
  const line = (tag, cells) => h("tr", {}, cells.map((cell, at) => h(tag, { "data-column": columns[at] }, cell)));
  return h("table", {}, line("th", columns), rows.map((cells) => line("td", cells)));
}

/** Replaces what is in `box`, unless it would look the same. That keeps the focus, and whatever is unfolded. */
export function redraw(box, ...children) {
  const fresh = h("div", {}, children);
  const look = fresh.innerHTML + (box.dataset.about ?? "");
  if (box.look === (box.look = look)) return;
  const open = new Map([...box.querySelectorAll("details[data-key]")].map((each) => [each.dataset.key, each.open]));
  for (const each of fresh.querySelectorAll("details[data-key]")) each.open ||= open.get(each.dataset.key) ?? false;
  const focused = box.contains(document.activeElement) && document.activeElement.outerHTML;
  box.replaceChildren(...fresh.childNodes);
  if (focused) [...box.querySelectorAll("a, button, summary")].find((each) => each.outerHTML === focused)?.focus({ preventScroll: true });
}
