// The actors in a ring, with an arrow wherever one spoke after another.

import { $, count, initial, svg } from "./dom.js";

const [WIDTH, HEIGHT, RADIUS] = [320, 280, 19];
let drawn = "";

export function drawFlow(thread, end, next) {
  const { counts, last } = thread.flow(end);
  const names = thread.speakers;
  if (drawn === (drawn = JSON.stringify([names, [...counts], last, next]))) return;
  const places = new Map(names.map((name, index) => [name, place(index, names.length)]));
  const most = Math.max(...counts.values());
  const edges = [...counts].map(([edge, times]) =>
    svg(
      "g",
      { class: edge === last ? "edge last" : "edge", "--hue": thread.hue(edge.from) },
      arrow(places.get(edge.from), places.get(edge.to), times, 1.2 + (1.3 * times) / most),
    ),
  );
  const nodes = names.map((name) => {
    const [x, y] = places.get(name);
    return svg(
      "g",
      { class: name === last?.to ? "node last" : "node", transform: `translate(${x} ${y})`, "--hue": thread.hue(name) },
      svg("title", {}, name),
      next.includes(name) && svg("circle", { class: "next", r: RADIUS + 5 }),
      svg("circle", { r: RADIUS }),
      svg("text", { class: "initial" }, initial(name)),
      svg("text", { y: (y < HEIGHT / 2 - 1 ? -1 : 1) * (RADIUS + 16) }, name.length > 14 ? `${name.slice(0, 13)}…` : name),
    );
  });
  const told = [...counts].map(([{ from, to }, times]) => `${from} to ${to}, ${count(times, "time")}`);
  $("flow").setAttribute("aria-label", told.join("; ") || "No messages have passed");
  $("flow").replaceChildren(...edges, ...nodes);
}

function place(index, size) {
  if (size === 1) return [WIDTH / 2, HEIGHT / 2];
  const angle = 2 * Math.PI * (index / size - 0.25 - (size % 2 ? 0 : 0.5 / size));
  return [WIDTH / 2 + 108 * Math.cos(angle), HEIGHT / 2 + 92 * Math.sin(angle)];
}

/** Bent to one side, so that the arrow back does not cover it. */
function arrow([x1, y1], [x2, y2], times, width) {
  const bend = [(x1 + x2) / 2 + (y2 - y1) * 0.14, (y1 + y2) / 2 - (x2 - x1) * 0.14];
  const toward = ([x, y], distance) => {
    const length = Math.hypot(bend[0] - x, bend[1] - y);
    return [x + ((bend[0] - x) * distance) / length, y + ((bend[1] - y) * distance) / length];
  };
  const [from, to] = [toward([x1, y1], RADIUS + 6), toward([x2, y2], RADIUS + 13)];
  const [x, y] = [0, 1].map((axis) => (from[axis] + 2 * bend[axis] + to[axis]) / 4);
  const degrees = (Math.atan2(to[1] - bend[1], to[0] - bend[0]) * 180) / Math.PI;
  return [
    svg("path", { d: `M${from} Q${bend} ${to}`, "stroke-width": width }),
    svg("polygon", { points: "-2,-4.5 7,0 -2,4.5", transform: `translate(${to}) rotate(${degrees})` }),
    svg("text", { x, y }, times.toLocaleString()),
  ];
}
