// One conversation: its messages, and the reply that is being written, even while another is shown.

import { streamChat } from "./api.js";
import { count, element } from "./dom.js";
import { contentOf } from "./files.js";
import { Question, Reply } from "./message.js";
import { textOf } from "./prose.js";
import { server, whenLoaded } from "./server.js";
import { requestFields } from "./settings.js";
import * as store from "./store.js";

const SAVE_MS = 2000;
const TITLE_LENGTH = 60;

function titleFor({ text, files }) {
  const characters = [...(text.trim() || files[0].name).replace(/\s+/g, " ")];
  return characters.slice(0, TITLE_LENGTH).join("");
}

function forModel(message) {
  const { role, thought, answer } = message;
  if (role === "user") return { role, content: contentOf(message) };
  return { role, content: textOf(answer), reasoning_content: textOf(thought) };
}

function closingNote({ choices: [choice], timings, loop_guard: guard }, { model_alias: model }) {
  const { predicted_n: written, prompt_n: read, cache_n: reused } = timings;
  const limit = "Cut off at the limit: raise it in Settings, or start a new chat if the context is full.";
  const counts = `${count(written)} tokens written, ${count(read)} read, ${count(reused)} reused`;
  const why = guard?.notice ?? (choice.finish_reason === "length" ? limit : "");
  return `${model} · ${counts}. ${why}`.trim();
}

/** `page`, in main.js, shows whatever lies outside the messages. */
export class Chat {
  node = element("div");
  running = null; // Aborts the reply that is being written.
  finished = null; // Resolves when that reply is stored.
  figures = null; // For the gauges.
  #views = new WeakMap();

  constructor({ id = store.newId(), title = "", updated = 0, messages = [] }, page) {
    Object.assign(this, { id, title, updated, messages, page });
    this.#show(0);
  }

  draw() {
    this.messages.forEach((message) => this.#views.get(message).draw());
  }

  send({ text, files }) {
    const [before, question] = [this.messages, { role: "user", text, files }];
    if (!before.length) this.title = titleFor(question);
    this.#answer([...before, question], (reply) => {
      if (!this.page.isShown(this)) return () => this.retry(reply);
      this.#set(before);
      return this.page.handBack(question);
    });
  }

  retry(reply) {
    const kept = this.messages.slice(0, this.messages.indexOf(reply));
    if (this.messages.includes(reply)) this.#replace(kept, () => () => this.retry(reply));
  }

  edit(message, text) {
    const index = this.messages.indexOf(message);
    if (message.role === "assistant") {
      this.#set(this.messages.with(index, { ...message, answer: [[text, null]], note: "Edited." }));
      return;
    }
    this.#replace([...this.messages.slice(0, index), { ...message, text }], () => {
      this.#views.get(message).edit(text);
    });
  }

  /** Stop any reply, and wait until what it wrote is stored. */
  async stop() {
    this.running?.abort();
    await this.finished;
  }

  saveReply() {
    if (this.running) store.saveLast(this);
  }

  /** Answer `messages` in place of the present ones, which come back if nothing comes of it. */
  #replace(messages, onNothing) {
    if (this.running) return;
    const before = this.messages;
    this.#answer(messages, () => {
      this.#set(before);
      this.page.offerUndo(null);
      return onNothing();
    });
    this.page.offerUndo(() => this.stop().then(() => this.#set(before)));
  }

  /** If it fails before any text, `onNothing` tidies up, and may return a way to try again. */
  #answer(messages, onNothing) {
    const reply = { role: "assistant", thought: [], answer: [], note: "Interrupted." };
    this.#views.set(reply, new Reply(reply, this, true));
    this.#set([...messages, reply]);
    this.running = new AbortController();
    this.page.started(this);
    this.finished = this.#write(this.#views.get(reply), messages, onNothing);
  }

  async #write(view, messages, onNothing) {
    const { signal } = this.running;
    const saving = setInterval(() => this.saveReply(), SAVE_MS);
    let failure = null;
    const note = await this.#receive(view, messages, signal).catch((error) => {
      if (signal.aborted) return "Stopped.";
      failure = error;
      return "Interrupted.";
    });
    clearInterval(saving);
    await view.end(note);
    await store.save(this, messages.length);
    this.running = null;
    this.page.ended(this, view);
    if (!failure) return;
    const again = view.isEmpty ? onNothing(view.message) : () => this.retry(view.message);
    this.page.failed(this, failure, again);
  }

  async #receive(view, messages, signal) {
    view.showProgress("Waiting for the model…");
    await whenLoaded(signal, (seconds) => view.showProgress(`Loading the model… ${seconds} s`));
    view.showProgress("Waiting for the model…");
    const { props, model } = server;
    const fields = { ...requestFields(messages.map(forModel)), model: model?.id };
    let note = "";
    for await (const chunk of streamChat(fields, signal)) {
      view.add(chunk);
      if (chunk.choices[0].finish_reason) note = closingNote(chunk, props);
      if (chunk.live) {
        this.figures = { timings: chunk.timings, live: chunk.live, props };
        this.page.progressed(this);
      }
    }
    return note;
  }

  #set(messages) {
    let same = 0;
    while (same < messages.length && messages[same] === this.messages[same]) same++;
    Object.assign(this, { messages, updated: Date.now() });
    this.#show(same);
    if (messages.length) store.save(this, same);
    else store.remove(this.id);
  }

  #show(from) {
    [...this.node.children].slice(from).forEach((old) => old.remove());
    for (const message of this.messages.slice(from)) {
      const View = message.role === "user" ? Question : Reply;
      if (!this.#views.has(message)) this.#views.set(message, new View(message, this));
      this.node.append(this.#views.get(message).node);
    }
  }
}
