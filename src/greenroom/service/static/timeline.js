// A durable actor's messages, each with its steps and waits, laid out like a transcript.

import { count, duration, h, moment, pretty } from "./dom.js";
import { approvalText } from "./fates.js";
import { heading } from "./message.js";
import { call, failure, linkToActor, waitText } from "./standing.js";

const ALIKE = 4; // so many steps in a row of one kind and fate are folded into one line
const KINDS = { message: "call", input: "wait" };
const LOOKS = { done: "ran", handled: "ran", failed: "failed", waiting: "waiting", unfinished: "running" };

/** `texts` has the messages that are still mail or dead letters, by id. Of any other only the name is kept. */
export function timeline(messages, texts, summary) {
  return messages.map((message) => {
    const { id, method, type, sender, started, at: latest, status, reply, steps } = message;
    const standing = summary.message === id && status !== "handled" && summary.status !== "dead" ? summary : null;
    const error = failure(message) ?? (standing && failure(standing));
    const from = sender && h("small", {}, "from ", h("a", { href: linkToActor(sender) }, sender));
    // They are in order of their latest record, which for one that was retried is not where it began.
    const began = Date.parse(latest) - Date.parse(started) >= 60_000 && h("small", {}, `began ${moment(started)}`);
    const name = method ?? type ?? standing?.title ?? "message";
    return h(
      "article",
      { "--hue": status === "failed" || error ? 20 : 158 },
      heading(name, from, badge(standing?.status ?? status, error && "failed"), began, h("time", { datetime: latest }, moment(latest))),
      texts.has(id) && h("code", { class: "clamped" }, call(texts.get(id))),
      runsOf(steps.map((step, at) => ({ ...step, key: `${id} ${at}` }))).map(fold),
      error && h("p", { class: "problem" }, error),
      reply?.data != null && h("p", { class: "text plain" }, h("small", {}, "Replied "), brief(reply.data)),
    );
  });
}

const badge = (status, look) => h("span", { class: `fate ${look || (LOOKS[status] ?? "")}` }, status);

const brief = (value) => (typeof value === "string" ? value : JSON.stringify(value));

function runsOf(steps) {
  const runs = [];
  for (const step of steps) {
    const [last] = runs.at(-1) ?? [];
    const isAlike = last?.kind === step.kind && last.status === step.status && (step.kind === "message" || last.name === step.name);
    if (isAlike && step.status !== "failed") runs.at(-1).push(step);
    else runs.push([step]);
  }
  return runs;
}

function fold(steps) {
  if (steps.length < ALIKE) return steps.map(stepRows);
  const [{ key, kind, status, name }] = steps;
  const title = `${name} and ${count(steps.length - 1, "other")}`;
  const summary = h("summary", {}, h("em", {}, KINDS[kind] ?? kind), h("strong", {}, title), badge(status));
  return h("details", { class: "tool group", "data-key": `${key} group` }, summary, h("div", { class: "stack" }, steps.map(stepRows)));
}

function stepRows(step) {
  const { key, kind, name, status, waits } = step;
  if (kind === "choice" && status === "done") return []; // the speaker's own steps follow
  const input = waits.find(({ ask }) => ask.kind === "approval")?.answer?.arguments ?? step.input; // what ran
  const told = waits.filter(({ ask }) => ask.kind !== "reply").map((wait) => waitRow(wait, status));
  if (kind === "input" && told.length) return told; // such a step is only its wait
  const outcome = failure(step) ?? resultOf(step);
  const took = step.ended && (Date.parse(step.ended) - Date.parse(step.started)) / 1000;
  const given = kind === "message" && Array.isArray(input) ? call({ type: input[0], data: input[1] }) : input != null && brief(input);
  const gist = kind === "model" ? [outcome] : [given, outcome && `→ ${outcome}`];
  const summary = h(
    "summary",
    {},
    h("em", {}, KINDS[kind] ?? kind),
    h("strong", {}, name),
    h("code", {}, gist.filter(Boolean).join(" ").slice(0, 200)),
    badge(status),
  );
  const details = [
    `Started ${moment(step.started)}${took >= 1 ? `, and took ${duration(took)}` : ""}`,
    input != null && `Input: ${pretty(input)}`,
    step.error ? `Error: ${failure(step)}` : step.result != null && `Result: ${pretty(step.result)}`,
  ];
  const look = `tool ${status === "failed" ? "error" : "call"}`;
  return [told, h("details", { class: look, "data-key": key }, summary, h("pre", {}, details.filter(Boolean).join("\n")))];
}

function resultOf({ kind, result }) {
  if (result == null) return null;
  const gists = { model: result.content, message: result.data, tool: result.text };
  return brief(kind in gists ? (gists[kind] ?? "") : result);
}

function waitRow({ ask, started, ended, answer, expired }, status) {
  const what = waitText(ask);
  if (!ended) return h("p", { class: "aside" }, `${status === "waiting" ? "Waits" : "Waited"} for ${what}, since ${moment(started)}`);
  const isSleep = ask.kind === "signal" && !ask.signal;
  const end = expired ? "Timed out" : ask.kind === "approval" ? approvalText(answer) : answer != null && `Got ${brief(answer)}`;
  const length = duration((Date.parse(ended) - Date.parse(started)) / 1000);
  return h("p", { class: "aside" }, isSleep ? `Slept for ${length}` : [`Waited ${length} for ${what}. `, end]);
}
