// What the user is writing, with any pictures.

import { byId, element } from "./dom.js";

const input = byId("input");
const attachments = byId("attachments");

function fitHeight() {
  input.style.height = "auto";
  input.style.height = `${input.scrollHeight}px`;
}

function addPicture(url) {
  const button = element("button", { title: "Remove" }, element("img", { src: url, alt: "Attached" }));
  button.addEventListener("click", () => button.remove());
  attachments.append(button);
}

function attach(files) {
  for (const file of [...files].filter(({ type }) => type.startsWith("image/"))) {
    const reader = new FileReader();
    reader.addEventListener("load", () => addPicture(reader.result));
    reader.readAsDataURL(file);
  }
}

input.addEventListener("input", fitHeight);
input.addEventListener("paste", ({ clipboardData }) => {
  if (!byId("attach").hidden) attach(clipboardData.files);
});
byId("attach").addEventListener("click", () => byId("file").click());
byId("file").addEventListener("change", ({ target }) => {
  attach(target.files);
  target.value = "";
});

export function onSend(listener) {
  byId("send").addEventListener("click", listener);
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    listener();
  });
}

/** Empty the composer, and return what it held. */
export function take() {
  const pictures = [...attachments.querySelectorAll("img")].map(({ src }) => src);
  const draft = { text: input.value.trim(), pictures };
  input.value = "";
  attachments.replaceChildren();
  fitHeight();
  input.focus();
  return draft;
}

export function putBack({ text, pictures }) {
  input.value = [text, input.value].filter(Boolean).join("\n");
  pictures.forEach(addPicture);
  fitHeight();
}
