// One message on the page, with its buttons.

import { button, copyButton, count, element, fitHeight, iconButton, onEnter } from "./dom.js";
import { preview } from "./files.js";
import { Prose, textOf } from "./prose.js";

/** `chat` is told of edits and retries. */
class MessageView {
  constructor(message, chat, ariaLabel) {
    Object.assign(this, { message, chat });
    this.node = element("article", { className: `message ${message.role}`, ariaLabel });
    this.editButton = iconButton("edit", "Edit", () => this.edit(this.text));
    this.editButton.classList.add("changes");
    this.actions = element("div", { className: "actions" }, copyButton("Copy", () => this.text), this.editButton);
  }

  draw() {}

  edit(text) {
    const input = element("textarea", { value: text, ariaLabel: "Edited text" });
    const close = () => {
      editor.remove();
      this.editButton.focus();
    };
    const submit = () => {
      if (this.chat.running || !(input.value.trim() || this.message.files?.length)) return;
      close();
      this.chat.edit(this.message, input.value);
    };
    const confirm = button(this.message.role === "user" ? "Save and send" : "Save", submit);
    confirm.className = "primary";
    const buttons = element("div", { className: "buttons" }, button("Cancel", close), confirm);
    const editor = element("div", { className: "editor" }, input, buttons);
    input.addEventListener("input", () => fitHeight(input));
    input.addEventListener("keydown", ({ key }) => key === "Escape" && close());
    onEnter(input, submit);
    this.node.append(editor);
    fitHeight(input);
    input.focus();
  }
}

export class Question extends MessageView {
  constructor(message, chat) {
    super(message, chat, "You");
    const files = element("div", { className: "files" }, ...message.files.map(preview));
    this.node.append(element("div", { className: "bubble" }, files, message.text), this.actions);
  }

  get text() {
    return this.message.text;
  }
}

export class Reply extends MessageView {
  constructor(message, chat, growing = false) {
    super(message, chat, "The model");
    this.summary = element("summary", {}, growing ? "Thinking…" : "Thoughts");
    this.fold = element("details", { hidden: !message.thought.length }, this.summary);
    this.thought = new Prose(message.thought, growing, () => this.fold.open);
    this.answer = new Prose(message.answer, growing);
    this.answer.node.classList.add("answer");
    this.fold.append(this.thought.node);
    this.fold.addEventListener("toggle", () => this.draw());
    this.waiting = element("div", { className: "waiting", role: "status" });
    this.note = element("span", { className: "note" }, growing ? "" : message.note);

    const retry = iconButton("retry", "Retry", () => chat.retry(message));
    const raw = iconButton("raw", "Raw text", () => {
      const pressed = raw.ariaPressed !== "true";
      raw.ariaPressed = pressed;
      [this.thought, this.answer].forEach((prose) => prose.showRaw(pressed));
    });
    raw.ariaPressed = false;
    retry.classList.add("changes");
    this.actions.append(retry, raw, this.note);
    this.actions.hidden = growing;
    this.node.append(this.fold, this.answer.node, this.waiting, this.actions);
    this.draw();
  }

  get text() {
    return textOf(this.message.answer);
  }

  get isEmpty() {
    return !this.message.thought.length && !this.message.answer.length;
  }

  draw() {
    this.thought.draw();
    this.answer.draw();
  }

  /** Without a `fraction`, the bar only shows that something is happening. */
  showProgress(text, fraction) {
    if (!this.waiting.firstChild) this.waiting.append(element("progress", { ariaLabel: "Progress" }), new Text());
    const [bar, label] = this.waiting.childNodes;
    if (fraction === undefined) bar.removeAttribute("value");
    else bar.value = fraction;
    label.data = text;
  }

  /** Take in a chunk of the stream. */
  add({ choices: [{ delta }], live, prompt_progress: progress }) {
    this.thought.add(delta.reasoning_content, live?.drafted_by);
    this.answer.add(delta.content, live?.drafted_by);
    if (progress) {
      const { processed, total } = progress;
      this.showProgress(`Reading ${count(processed)} of ${count(total)} tokens…`, processed / total);
    }
    if (!this.isEmpty) this.waiting.replaceChildren();
    if (delta.reasoning_content) this.fold.hidden = false;
    if (delta.content && this.summary.textContent !== "Thoughts") this.summary.textContent = "Thoughts";
  }

  async end(note) {
    this.message.note = note;
    await Promise.all([this.thought.finish(), this.answer.finish()]);
    this.summary.textContent = "Thoughts";
    this.note.textContent = note;
    this.waiting.replaceChildren();
    this.actions.hidden = false;
  }
}
