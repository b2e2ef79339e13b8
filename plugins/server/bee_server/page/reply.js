// One reply on the page: its folded thinking, its answer, and a note on how it ended.

import { element } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const COLOURS = 4; // See style.css.

export function draftedSpan(strategies, strategy, text) {
  const className = `drafted-${strategies.indexOf(strategy) % COLOURS}`;
  return element("span", { className, title: `Drafted by ${strategy}` }, text);
}

/** Markdown whose every character remembers the strategy that drafted it. */
class Prose {
  text = "";
  node = element("div");
  #sources = [];
  #shown = 0;

  constructor(strategies) {
    this.strategies = strategies;
  }

  add(text, source) {
    this.text += text;
    this.#sources.length = this.text.length;
    this.#sources.fill(source, this.text.length - text.length);
  }

  /** Blocks that have not changed stay in place, so that a selection in them survives. */
  draw() {
    if (this.#shown === this.text.length) return;
    this.#shown = this.text.length;
    const fresh = renderMarkdown(this.text, (span) => this.#paint(span));
    const old = [...this.node.children];
    fresh.forEach((block, index) => {
      if (!old[index]) this.node.append(block);
      else if (!old[index].isEqualNode(block)) old[index].replaceWith(block);
    });
    old.slice(fresh.length).forEach((block) => block.remove());
  }

  #paint({ text, at }) {
    const nodes = [];
    for (let start = 0, end = 0; start < text.length; start = end) {
      const source = this.#sources[at + start];
      while (end < text.length && this.#sources[at + end] === source) end++;
      const run = text.slice(start, end);
      nodes.push(source ? draftedSpan(this.strategies, source, run) : run);
    }
    return nodes;
  }
}

export class Reply {
  constructor(strategies) {
    this.thought = new Prose(strategies);
    this.answer = new Prose(strategies);
    this.answer.node.className = "answer";
    this.summary = element("summary", {}, "Thinking…");
    this.fold = element("details", { hidden: true }, this.summary, this.thought.node);
    this.fold.addEventListener("toggle", () => this.draw());
    this.note = element("div", { className: "note" });
    this.node = element("div", { className: "message assistant" }, this.fold, this.answer.node, this.note);
  }

  /** Take in a chunk of the stream. */
  add({ choices: [choice], live, prompt_progress: progress, timings, loop_guard: guard }) {
    this.thought.add(choice.delta.reasoning_content ?? "", live?.drafted_by);
    this.answer.add(choice.delta.content ?? "", live?.drafted_by);
    const reading = progress && progress.processed < progress.total;
    this.note.textContent = reading ? `Reading ${progress.processed} of ${progress.total} tokens…` : "";
    if (choice.finish_reason) {
      const cut = choice.finish_reason === "length" ? "Cut off at the limit." : "";
      const read = `${timings.prompt_n} read, ${timings.cache_n} reused`;
      this.end(`${timings.predicted_n} tokens written, ${read}. ${guard?.notice ?? cut}`);
    }
  }

  end(note, failed = false) {
    this.summary.textContent = "Thoughts";
    this.note.textContent = note;
    this.note.classList.toggle("error", failed);
  }

  draw() {
    this.fold.hidden = !this.thought.text;
    if (this.answer.text) this.summary.textContent = "Thoughts";
    if (this.fold.open) this.thought.draw();
    this.answer.draw();
  }
}
