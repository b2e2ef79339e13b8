// A model's text on the page. It is a list of runs: [text, the strategy that drafted it or null].
// The server renders its Markdown; rendering/streaming.py says how a growing text is cut.

import { fetchJson } from "./api.js";
import { element } from "./dom.js";
import { patch } from "./elements.js";

const DRAW_MS = 80;

export const textOf = (runs) => runs.map(([text]) => text).join("");

function append(runs, [text, strategy]) {
  const last = runs.at(-1);
  if (last?.[1] === strategy) last[0] += text;
  else runs.push([text, strategy]);
}

function plain(runs) {
  const nodes = runs.map(([text, strategy]) => (strategy ? ["mark", { strategy }, [text]] : text));
  return ["div", { kind: "plain" }, nodes];
}

/** Two lists of trees as one, where a cut between them ran through `depth` elements. */
function join(before, after, depth) {
  const [last, first] = [before.at(-1), after[0]];
  if (!depth || !Array.isArray(last) || last[0] !== first?.[0]) return [...before, ...after];
  const whole = [last[0], last[1], join(last[2], first[2], depth - 1)];
  return [...before.slice(0, -1), whole, ...after.slice(1)];
}

export class Prose {
  node = element("div", { className: "prose" });
  #raw = false;
  #stale = true;
  #drawing = null;
  #settled = [];
  #depth = 0;
  #unsettled = [];

  /** `isShown` spares the work for text that is folded away. */
  constructor(runs, growing, isShown = () => true) {
    Object.assign(this, { runs, growing, isShown });
  }

  add(text, strategy = null) {
    if (!text) return;
    append(this.runs, [text, strategy]);
    append(this.#unsettled, [text, strategy]);
    this.#redraw();
  }

  finish() {
    this.growing = false;
    return this.#redraw();
  }

  showRaw(raw) {
    this.#raw = raw;
    this.#redraw();
  }

  /** Resolves once the page shows all the text so far. */
  draw() {
    this.#drawing ??= this.#catchUp().finally(() => (this.#drawing = null));
    return this.#drawing;
  }

  #redraw() {
    this.#stale = true;
    return this.draw();
  }

  async #catchUp() {
    while (this.#stale && this.runs.length && this.isShown()) {
      this.#stale = false;
      try {
        patch(this.node, this.#raw ? [plain(this.runs)] : await this.#render());
      } catch {
        // Without the server the text can still be read, and the next `draw` tries again.
        patch(this.node, [plain(this.runs)]);
        this.#stale = true;
        return;
      }
      if (this.growing) await new Promise((resolve) => setTimeout(resolve, DRAW_MS));
    }
  }

  async #render() {
    if (!this.growing) return (await fetchJson("page/render", { runs: this.runs })).whole;
    const runs = this.#unsettled.splice(0);
    let rest = runs;
    try {
      const answer = await fetchJson("page/render", { runs, growing: true });
      rest = answer.rest;
      if (answer.settled.length) {
        this.#settled = join(this.#settled, answer.settled, this.#depth);
        this.#depth = answer.depth;
      }
      return join(this.#settled, answer.open, this.#depth);
    } finally {
      this.#unsettled = [...rest, ...this.#unsettled];
    }
  }
}
