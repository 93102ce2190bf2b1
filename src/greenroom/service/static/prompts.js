// What a model was really sent, from the journal.

import { get, pathOf } from "./api.js";
import { show } from "./dialogs.js";
import { count, h, pretty } from "./dom.js";
import { image } from "./message.js";

export async function showPrompts(id, calls) {
  const box = h("div", { class: "prompt" });
  const options = calls.map(({ number, actor }, at) => h("option", { value: number }, `${at + 1}. ${actor || "manager"}`));
  const choice = h("select", { "aria-label": "Model call", onchange: load }, options);

  async function load() {
    const number = choice.value;
    const prompt = await get(pathOf(id, `/prompt?call=${number}`));
    if (number === choice.value) box.replaceChildren(...parts(prompt));
  }

  await load();
  show("What the model saw", choice, box);
}

function parts({ messages, tools, reply, ...settings }) {
  const folded = (title, value) => h("details", {}, h("summary", {}, title), h("pre", {}, pretty(value)));
  return [
    folded(`Model and settings${settings.model?.model ? `: ${settings.model.model}` : ""}`, settings),
    folded(count(tools?.length ?? 0, "tool"), tools ?? []),
    ...messages.flatMap((each) => block(each.source ? `${each.type} from ${each.source}` : each.type, each)),
    ...block("Its reply", reply ?? { content: "The call failed." }),
  ];
}

/** The text beside a model's calls is its `thought`. */
function block(title, { type, thought, content }) {
  const text = (value) => h("pre", {}, typeof value === "string" ? value : pretty(value));
  const mixed = (part) => (typeof part?.data === "string" ? image(part) : text(part));
  const body = type === "UserMessage" && Array.isArray(content) ? content.map(mixed) : [text(content)];
  return [h("h3", {}, title), ...(thought ? [text(thought)] : []), ...body];
}
