// A conversation's messages, and the sections into which the server divides them.

const HUES = [255, 158, 55, 320, 205, 20, 110, 290];

export class Thread {
  /** Each `{turn, message}`. */
  shown = [];
  sections = [];
  #hues = new Map();

  /** How many sections can no longer change. */
  get settled() {
    return this.sections.length - (this.sections.at(-1)?.kind === "open" ? 1 : 0);
  }

  /** Whether anything has happened since the last turn ended. */
  get hasTail() {
    const last = this.sections.findLast(({ kind, start, end }) => kind !== "stop" || end > start);
    return last !== undefined && last.kind !== "turn" && last !== this.sections[0];
  }

  hue(path) {
    const name = path.split("/").at(-1);
    if (!this.#hues.has(name)) this.#hues.set(name, HUES[this.#hues.size % HUES.length]);
    return this.#hues.get(name);
  }

  /** All sections or, for a turn, those that were in the thread just after it. */
  sectionsAt(turn) {
    if (turn === null) return this.sections;
    const isItsEnd = (each) => (turn ? each.kind === "turn" && each.turn === turn : each.kind === "task");
    const upTo = this.sections.slice(0, this.sections.findIndex(isItsEnd) + 1);
    const replacedAt = upTo.findLastIndex(({ kind }) => kind === "load");
    return upTo.slice(Math.max(0, replacedAt)).filter(({ kind }) => kind !== "given_up");
  }

  /** What the transcript holds: each a message's `index`, or the `head` or the `foot` of its section. */
  rowsAt(turn) {
    const rows = [];
    const addMessages = (start, end, section) => {
      for (let index = start; index < Math.min(end, this.shown.length); index++) rows.push({ index, section });
    };
    for (const section of this.sectionsAt(turn)) {
      if (["turn", "open", "given_up"].includes(section.kind) || section.model_calls.length) {
        rows.push({ part: "head", section });
      }
      addMessages(section.start, section.end, section);
      if (["given_up", "load"].includes(section.kind)) rows.push({ part: "foot", section });
    }
    if (turn === null) addMessages(this.sections.at(-1)?.end ?? 0, Infinity, null); // their section is on its way
    return rows;
  }

  /** The number of its section. */
  get latestTask() {
    return this.sections.findLastIndex(({ kind }) => kind === "task");
  }

  effectsSince(task) {
    return this.sections.slice(task + 1).flatMap(({ effects }) => effects);
  }
}
