// Replays today's team on the record, and says whether it agrees.

import { pathOf, post } from "./api.js";
import { $, count, h } from "./dom.js";

export async function replay(view) {
  showVerdict("", "Replaying today's team on the record…");
  const { same, turn, actor, difference, checked } = await post(pathOf(view.id, "/replay")).catch((error) => {
    $("verdict").hidden = true;
    throw error;
  });
  if (view.signal.aborted) return;
  if (same) return showVerdict(...agreement(checked));
  const [summary, ...lines] = difference.split("\n");
  const diff = lines.length > 0 && h("pre", {}, lines.map((_, at) => diffLine(lines, at)));
  showVerdict("diverged", turn === null ? summary : `Diverged at turn ${turn}, in ${actor}: ${summary}`, diff);
  if (turn !== null) view.goTo(turn);
}

/** A line that was replaced has the words marked that its counterpart lacks. */
function diffLine(lines, at) {
  const [sign, line] = [lines[at][0], lines[at]];
  if (!["+", "-"].includes(sign)) return h("span", {}, line);
  const signs = lines.map((each) => each[0] ?? " ").join("");
  const change = [...signs.matchAll(/(-+)\++/g)].find(({ index, 0: all }) => index <= at && at < index + all.length);
  const other = change && lines[at + (sign === "-" ? 1 : -1) * change[1].length];
  const isPaired = other && other[0] === (sign === "-" ? "+" : "-") && !/^(---|\+\+\+) /.test(line);
  return h(sign === "+" ? "ins" : "del", {}, isPaired ? [sign, marked(line.slice(1), other.slice(1))] : line);
}

function marked(text, other) {
  const [ours, theirs] = [text, other].map((each) => each.match(/[\p{L}\p{N}]+|./gu) ?? []);
  const most = Math.min(ours.length, theirs.length);
  let [head, tail] = [0, 0];
  while (head < most && ours[head] === theirs[head]) head++;
  while (head + tail < most && ours.at(-1 - tail) === theirs.at(-1 - tail)) tail++;
  const part = (start, end) => ours.slice(start, end).join("");
  const end = ours.length - tail;
  return [part(0, head), end > head && h("mark", {}, part(head, end)), part(end)];
}

function agreement({ turns, steps, open_turn: hasOpenTurn, model_changes: changed }) {
  if (!turns && !steps) return ["unsure", "There is nothing on record to check yet."];
  const extent = `${count(turns, "turn")}${hasOpenTurn ? " and the open one" : ""}, with ${count(steps, "step")}`;
  const text = `Today's team does just what was recorded: ${extent}.`;
  if (!changed.length) return ["same", text];
  return ["unsure", `${text} But ${changed.join(", ")} now has another model or settings, which only a rerun tries.`];
}

function showVerdict(kind, text, diff) {
  const dismiss = h("button", { class: "quiet", onclick: () => ($("verdict").hidden = true) }, "Dismiss");
  $("verdict").replaceChildren(h("strong", {}, text), dismiss, diff || "");
  $("verdict").className = kind;
  $("verdict").hidden = false;
}
