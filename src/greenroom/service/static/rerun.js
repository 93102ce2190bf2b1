// Edits a message, runs the team again from there, and shows the result beside the original.

import { parse, pathOf, send } from "./api.js";
import { ask, show } from "./dialogs.js";
import { count, dollars, h } from "./dom.js";
import { body } from "./message.js";
import { events } from "./stream.js";

export function editAndRerun({ id, thread }, message, from) {
  const said = [message.content].flat().filter((part) => typeof part === "string").join("\n");
  const fields = [[`What ${message.source} says`, h("textarea", { name: "text", required: true }, said)]];
  const progress = h("p", { role: "status", hidden: true });
  const text =
    `The models answer live from turn ${from}, at their usual cost. No tool runs: results come from the record, ` +
    "and a call that is not there ends the rerun. This conversation does not change.";
  ask({ title: "Edit and rerun", text, body: progress, fields, verb: "Rerun" }, async (form, signal) => {
    const report = (text) => Object.assign(progress, { hidden: false, textContent: `${text} Close stops the rerun.` });
    report("Starting…");
    const edit = form.text === said ? {} : { [message.id]: form.text };
    const { changes, pairs, usage } = await rerun(id, { from_turn: from, edit }, signal, report)
      .catch((error) => {
        const isPastTheEnd = error.status === 404 && from > thread.sections.at(-1).turn;
        throw isPastTheEnd ? new Error("With this text the run ends just as it did, so no turn follows.") : error;
      })
      .finally(() => (progress.hidden = true));
    const spent = count(usage.prompt_tokens + usage.completion_tokens, "token");
    const found = changes.length ? `${count(changes.length, "change")} in` : "No change in";
    const first = Math.min(from - 1, pairs.find(({ before }) => before.some(({ id }) => id === message.id))?.turn ?? from);
    const rows = pairs.filter((pair) => pair.turn >= first).map((pair) => row(pair, thread, message));
    const reworded = rows.filter((each) => each.className).length;
    const wording = reworded ? ` The wording differs in ${count(reworded, "row")}, marked below.` : "";
    show(
      "The rerun, beside the original",
      h("p", {}, `${found} speakers, calls or endings.${wording} It took ${spent}${usage.cost_usd ? `, ${dollars(usage.cost_usd)}` : ""}.`),
      changes.length > 0 && h("pre", {}, changes.join("\n")),
      h("table", { class: "pairs" }, h("tr", {}, ["", "Original", "Rerun"].map((name) => h("th", {}, name))), rows),
    );
  });
}

async function rerun(id, body, signal, report) {
  const reply = await send(pathOf(id, "/rerun"), { method: "POST", body, signal, headers: { Accept: "text/event-stream" } });
  for await (const { event, data: text } of events(reply)) {
    const data = parse(text);
    if (event === "result") return data;
    if (event === "error") throw Object.assign(new Error(data.detail), { status: data.status });
    report(`Turn ${data.turn}: waiting for ${data.speakers.join(", ")}.`);
  }
  throw new Error("The server stopped before the rerun had ended.");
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
