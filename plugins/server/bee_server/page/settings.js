// The settings dialog. An empty field leaves the choice to the server.

import { byId } from "./dom.js";

const dialog = byId("settings");
const field = (name) => dialog.querySelector(`[name=${name}]`);

for (const input of dialog.querySelectorAll("[name]")) {
  // The key is forgotten with the tab; the rest is kept.
  const storage = input.name === "key" ? sessionStorage : localStorage;
  input.value = storage.getItem(`bee.${input.name}`) ?? "";
  input.addEventListener("input", () => storage.setItem(`bee.${input.name}`, input.value));
}
byId("open-settings").addEventListener("click", () => dialog.showModal());
byId("close-settings").addEventListener("click", () => dialog.close());

export const apiKey = () => field("key").value.trim();
export const onClose = (listener) => dialog.addEventListener("close", listener);

export function askForKey() {
  dialog.showModal();
  field("key").focus();
}

export function showDefaults({ temperature, max_tokens: most }) {
  field("temperature").placeholder = temperature;
  field("max_tokens").placeholder = most < 0 ? "Until the context is full" : most;
}

export function requestFields(messages) {
  const number = (name) => (field(name).value ? Number(field(name).value) : null);
  const system = field("system").value ? [{ role: "system", content: field("system").value }] : [];
  return {
    messages: [...system, ...messages],
    temperature: number("temperature"),
    max_tokens: number("max_tokens"),
    reasoning: field("reasoning").value || null,
  };
}
