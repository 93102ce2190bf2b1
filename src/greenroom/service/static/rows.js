// The rows of a transcript: messages, and what heads or ends a turn.

import { linkTo } from "./api.js";
import { count, dollars, h } from "./dom.js";
import { effectList, hasStarted } from "./fates.js";
import { messageElement } from "./message.js";
import { showPrompts } from "./prompts.js";
import { editAndRerun } from "./rerun.js";

/** Its `key` names a row, and its `look` changes whenever `make` would give something else. */
export function describe(view, { index, part, section }) {
  if (part) {
    const make = () => (part === "head" ? head(view, section) : foot(section));
    const key = `${part} ${section.number}`;
    return { key, look: `${section.kind} ${section.model_calls.length}`, make };
  }
  const { thread } = view;
  const { message } = thread.shown[index];
  const effects = {};
  for (const effect of section?.effects ?? []) {
    for (const [at, position] of effect.places) if (at === index) effects[position] = effect;
  }
  const continues = index > (section?.start ?? 0) && thread.shown[index - 1].message.source === message.source;
  const from = view.may("rerun") && section ? firstTurnOfRerun(thread, index, section) : null;
  const edit = from && (() => editAndRerun(view, message, from));
  const make = () => messageElement(thread.shown[index], { hue: thread.hue(message.source), continues, effects, edit });
  return { key: index, look: JSON.stringify([effects, continues, from]), make };
}

/** A person's answer is given again in its own turn. Any other text may decide whether there is a next one. */
function firstTurnOfRerun(thread, index, { kind, turn, typed }) {
  const { type, content } = thread.shown[index].message;
  const hasText = typeof content === "string" || type === "MultiModalMessage";
  if (!hasText || type.endsWith("Event") || !["task", "turn"].includes(kind)) return null;
  return kind === "turn" && typed.includes(index) ? turn : turn + 1;
}

function head(view, { kind, turn, model_calls: calls }) {
  const costs = calls.map(({ usage }) => usage?.cost_usd);
  const isPriced = calls.length > 0 && costs.every((cost) => typeof cost === "number");
  const names = { turn: `Turn ${turn}`, open: `Turn ${turn}, open`, given_up: `Turn ${turn}, given up` };
  return h(
    "div",
    { class: "divider" },
    kind === "turn" ? h("a", { href: linkTo(view.id, turn) }, names.turn) : h("b", {}, names[kind] ?? "End of the run"),
    isPriced && h("span", {}, dollars(costs.reduce((sum, cost) => sum + cost))),
    calls.length > 0 &&
      view.may("inspect") &&
      h("button", { class: "quiet", onclick: () => showPrompts(view.id, calls) }, count(calls.length, "prompt")),
  );
}

function foot({ kind, turn, effects }) {
  if (kind === "load") {
    const rest = " What came before is no longer the team's thread.";
    return h("div", { class: "notice" }, h("strong", {}, "The state was reset or replaced."), rest);
  }
  const rest = effects.some(hasStarted) ? " What it had done was not undone." : " It had started no call.";
  return h("div", { class: "notice" }, h("strong", {}, `Turn ${turn} was given up.`), rest, effectList(effects));
}
