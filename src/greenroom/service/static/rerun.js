// Edits a message, runs the team again from there, and shows the result beside the original.

import { pathOf, post } from "./api.js";
import { ask, show } from "./dialogs.js";
import { count, dollars, h } from "./dom.js";
import { body } from "./message.js";

export function editAndRerun({ id, thread }, message, from) {
  const fields = [[`What ${message.source} says`, h("textarea", { name: "text", required: true }, message.content)]];
  const text =
    `The models answer live from turn ${from}, at their usual cost. No tool runs: results come from the record, ` +
    "and a call that is not there ends the rerun. This conversation does not change.";
  ask({ title: "Edit and rerun", text, fields, verb: "Rerun" }, async (form) => {
    const edit = form.text === message.content ? {} : { [message.id]: form.text };
    const { changes, pairs, usage } = await post(pathOf(id, "/rerun"), { from_turn: from, edit });
    const spent = count(usage.prompt_tokens + usage.completion_tokens, "token");
    const found = changes.length ? `${count(changes.length, "change")} in` : "No change in";
    const rows = pairs.filter((pair) => pair.turn >= from - 1).map((pair) => row(pair, thread, message));
    show(
      "The rerun, beside the original",
      h("p", {}, `${found} speakers, calls or endings. It took ${spent}${usage.cost_usd ? `, ${dollars(usage.cost_usd)}` : ""}.`),
      changes.length > 0 && h("pre", {}, changes.join("\n")),
      h("table", { class: "pairs" }, h("tr", {}, ["", "Original", "Rerun"].map((name) => h("th", {}, name))), rows),
    );
  });
}

function row({ turn, before, after, is_task: isTask }, thread, unedited) {
  const original = before.map((each) => (each.id === unedited.id ? unedited : each)); // the record comes back edited
  const said = (messages) => JSON.stringify(messages.map(({ source, content }) => [source, content]), withoutIds);
  const cell = (messages) =>
    messages.map((each) =>
      h("article", { "--hue": thread.hue(each.source) }, h("header", {}, h("strong", {}, each.source)), body(each)),
    );
  return h(
    "tr",
    { class: said(original) !== said(after) && "differs" },
    h("th", {}, isTask ? "Task" : `Turn ${turn}`),
    h("td", {}, cell(original)),
    h("td", {}, cell(after)),
  );
}

const withoutIds = (key, value) => (["id", "call_id"].includes(key) ? undefined : value);
