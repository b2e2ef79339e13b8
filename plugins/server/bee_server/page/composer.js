// What the user is writing, with its attachments. Each chat has a draft, kept as it is typed.

import { byId, element, fitHeight, iconButton, onEnter, onFilesChosen } from "./dom.js";
import { preview, readAttachment } from "./files.js";
import { problem } from "./notices.js";
import { takesImages } from "./server.js";
import * as store from "./store.js";

const input = byId("input");
let files = [];
let owner = null; // The id of the chat whose draft this is.

function show() {
  const chips = files.map((file) => {
    const remove = iconButton("close", `Remove ${file.name}`, () => {
      setFiles(files.filter((other) => other !== file));
      input.focus();
    });
    return element("div", {}, preview(file), remove);
  });
  byId("attachments").replaceChildren(...chips);
  fitHeight(input);
}

function setFiles(list) {
  files = list;
  show();
  store.saveDraft(owner, "files", files);
}

function setText(text) {
  input.value = text;
  onTyping();
}

function onTyping() {
  fitHeight(input);
  if (owner !== null) store.saveDraft(owner, "text", input.value);
}

async function attach(chosen) {
  const results = await Promise.allSettled(chosen.map((file) => readAttachment(file, takesImages())));
  const refusals = results.filter(({ reason }) => reason).map(({ reason }) => reason.message);
  setFiles([...files, ...results.map(({ value }) => value).filter(Boolean)]);
  if (refusals.length) problem.show(refusals.join(" "));
  input.focus();
}

input.addEventListener("input", onTyping);
input.addEventListener("paste", (event) => {
  const { files: pasted, types } = event.clipboardData;
  // A spreadsheet copies its cells as text and as a picture of them.
  if (!pasted.length || (types.includes("text/html") && types.includes("text/plain"))) return;
  event.preventDefault();
  attach([...pasted]);
});
onFilesChosen(byId("attach"), byId("file"), attach);
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("composer").classList.toggle("dropping", type === "dragover");
    if (type === "drop") attach([...event.dataTransfer.files]);
  });
}

export const focus = () => input.focus();

export function onSend(listener) {
  byId("send").addEventListener("click", listener);
  onEnter(input, listener);
}

/** Turn to another chat's draft. */
export function open(id, draft) {
  const typedEarly = owner === null ? input.value : ""; // While the page was opening.
  owner = id;
  setText(draft.text + typedEarly);
  setFiles(draft.files);
}

/** Empty the composer and return what it held, or null if that was nothing. */
export function take() {
  input.focus();
  if (!input.value.trim() && !files.length) return null;
  const draft = { text: input.value, files };
  setText("");
  setFiles([]);
  return draft;
}

export function putBack(draft) {
  setText([draft.text, input.value].filter(Boolean).join("\n"));
  setFiles([...draft.files, ...files]);
}
