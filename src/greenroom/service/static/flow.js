// The team as a column of members, with inner teams indented, and an arc for each edge.

import { $, count, initial, svg } from "./dom.js";

const [WIDTH, ROW, RADIUS, LEFT, INDENT, MARGIN] = [310, 44, 14, 92, 22, 10];
const CHARACTER = 7; // about the width of one

/** A graph has its own edges. Any other team shows who has spoken after whom, in `sections`. */
export function drawFlow(chart, sections, next, thread) {
  const isGraph = chart.edges.some(({ source }) => !source.includes("/"));
  const declared = chart.edges.map(({ source: from, target: to, conditional }) => ({ from, to, conditional }));
  const places = new Map(chart.members.map((path, at) => [path, [LEFT + INDENT * depth(path), MARGIN + ROW * (at + 0.5)]]));
  const graphs = new Set(declared.map(({ from }) => teamOf(from)));
  const taken = hops(chart, sections, thread).filter(({ from }) => !graphs.has(teamOf(from)));
  const edges = [...declared, ...taken].filter(({ from, to }) => places.has(from) && places.has(to));
  const label = ({ from, to, times }) => `${from} to ${to}${times ? `, ${count(times, "time")}` : ""}`;
  const arcs = edges.map((edge) =>
    svg(
      "g",
      { class: edge.conditional ? "edge conditional" : "edge", "--hue": thread.hue(edge.from) },
      svg("title", {}, label(edge)),
      arc(places.get(edge.from), places.get(edge.to)),
    ),
  );
  const nodes = chart.members.map((path) => {
    const inside = chart.members.filter((each) => each.startsWith(`${path}/`)).length;
    return node(path, places.get(path), inside, next.includes(path), thread.hue(path));
  });
  $("flow-title").textContent = isGraph ? "Graph" : "Who spoke after whom";
  $("flow").setAttribute("viewBox", `0 0 ${WIDTH} ${2 * MARGIN + ROW * nodes.length}`);
  $("flow").setAttribute("aria-label", edges.map(label).join("; ") || "Nobody has spoken after another");
  $("flow").replaceChildren(...arcs, ...nodes);
}

const depth = (path) => path.split("/").length - 1;

const teamOf = (path) => path.slice(0, path.lastIndexOf("/") + 1);

/** The paths of the members of inner teams that spoke in a turn, in order. */
export function innerSpeakers(chart, { speakers, start, end }, thread) {
  const inner = chart.members.filter((path) => speakers.some((name) => path.startsWith(`${name}/`)));
  const said = inner.length ? thread.shown.slice(start, end) : [];
  const paths = said.map(({ message }) => inner.find((path) => path.endsWith(`/${message.source}`))).filter(Boolean);
  return paths.filter((path, at) => path !== paths[at - 1]);
}

function hops(chart, sections, thread) {
  const found = new Map();
  const add = (from, to) => {
    const key = JSON.stringify([from, to]);
    if (from !== to && teamOf(from) === teamOf(to)) found.set(key, { from, to, times: (found.get(key)?.times ?? 0) + 1 });
  };
  let before = [];
  for (const section of sections) {
    if (section.kind === "load") before = [];
    if (section.kind !== "turn" && section.kind !== "open") continue;
    for (const from of before) for (const to of section.speakers) add(from, to);
    const inner = innerSpeakers(chart, section, thread);
    inner.slice(1).forEach((to, at) => add(inner[at], to));
    before = section.speakers;
  }
  return [...found.values()];
}

function node(path, [x, y], inside, isNext, hue) {
  const name = path.split("/").at(-1);
  const room = Math.floor((WIDTH - x - RADIUS - 2 * MARGIN) / CHARACTER);
  const half = Math.floor((room - 1) / 2); // long names often differ only at the end
  const edge = RADIUS + 6;
  const frame = { x: -edge, y: 1 - ROW / 2, width: WIDTH - x + edge - 6, height: ROW * (inside + 1) - 2, rx: 10 };
  return svg(
    "g",
    { class: "node", "data-path": path, transform: `translate(${x} ${y})`, "--hue": hue },
    svg("title", {}, path),
    inside > 0 && svg("rect", frame),
    isNext && svg("circle", { class: "next", r: RADIUS + 4 }),
    svg("circle", { r: RADIUS }),
    svg("text", { class: "initial" }, initial(name)),
    svg("text", { class: "name", x: RADIUS + 10 }, name.length > room ? `${name.slice(0, half)}…${name.slice(-half)}` : name),
  );
}

/** It leaves and arrives on the left, and swings wider the further it goes. */
function arc([x1, y1], [x2, y2]) {
  const isUp = y2 <= y1;
  const swing = Math.min(LEFT - 8, 14 + 18 * Math.sqrt(Math.abs(y2 - y1) / ROW) + (isUp ? 18 : 0));
  const from = [x1 - RADIUS - 5, y1 + 6]; // apart, so that no arrow's head lies on another's tail
  const to = [x2 - RADIUS - 11, y2 - 6];
  return [
    svg("path", { d: `M${from} C${from[0] - swing},${from[1]} ${to[0] - swing},${to[1]} ${to}` }),
    svg("polygon", { points: "-1,-3.5 6,0 -1,3.5", transform: `translate(${to})` }),
  ];
}
