// A conversation's messages, and what follows from them.

const HUES = [255, 158, 55, 320, 205, 20, 110, 290];

export class Thread {
  /** Each `{turn, message}`. */
  shown = [];
  #hues = new Map();
  #edges = new Map();
  #hops = []; // each time that the word passed from one speaker to another
  #speaker = null;

  add(entry) {
    const { source, type } = entry.message;
    if (!type.startsWith("Select")) {
      this.hue(source);
      if (this.#speaker !== null && this.#speaker !== source) {
        const key = JSON.stringify([this.#speaker, source]);
        if (!this.#edges.has(key)) this.#edges.set(key, { from: this.#speaker, to: source });
        this.#hops.push({ at: this.shown.length, edge: this.#edges.get(key) });
      }
      this.#speaker = source;
    }
    this.shown.push(entry);
  }

  get speakers() {
    return [...this.#hues.keys()];
  }

  hue(name) {
    if (!this.#hues.has(name)) this.#hues.set(name, HUES[this.#hues.size % HUES.length]);
    return this.#hues.get(name);
  }

  /** How many messages there were just after a turn. A later task has the same number, but came after. */
  lengthAt(turn) {
    let end = this.shown.findLastIndex((entry) => entry.turn <= turn) + 1;
    while (turn > 0 && this.#isLaterTask(end - 1)) end -= 1;
    return end;
  }

  /** How often each edge was taken within the first `end` messages, and which was taken last. */
  flow(end) {
    const counts = new Map();
    let last = null;
    for (const { at, edge } of this.#hops) {
      if (at >= end) break;
      counts.set((last = edge), (counts.get(edge) ?? 0) + 1);
    }
    return { counts, last };
  }

  #isLaterTask(index) {
    const [before, entry] = [this.shown[index - 1], this.shown[index]];
    return entry?.message.source === "user" && before?.turn === entry.turn && !before.message.type.endsWith("Event");
  }
}
