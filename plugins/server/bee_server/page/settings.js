// The settings dialog. An empty field leaves the choice to the server.

import { byId } from "./dom.js";

const dialog = byId("settings");
const form = dialog.querySelector("form");
const fields = [...form.querySelectorAll("[name]")];

function restore() {
  for (const field of fields) {
    field.value = localStorage.getItem(`bee.${field.name}`) ?? "";
    if (!field.validity.valid) field.value = "";
  }
}

// The browser submits a form only when every field is valid, and says what is wrong otherwise.
form.addEventListener("submit", () => {
  for (const { name, value } of fields) localStorage.setItem(`bee.${name}`, value);
});
dialog.addEventListener("close", restore);
byId("open-settings").addEventListener("click", () => dialog.showModal());
byId("cancel-settings").addEventListener("click", () => dialog.close());
restore();

const colours = byId("colours");
colours.checked = localStorage.getItem("bee.colours") !== "false";
colours.addEventListener("change", () => localStorage.setItem("bee.colours", colours.checked));

export function showDefaults({ temperature, max_tokens: most }) {
  form.elements.temperature.placeholder = temperature;
  form.elements.max_tokens.placeholder = most < 0 ? "Until the context is full" : most;
}

export function requestFields(messages) {
  const { system, temperature, max_tokens: most, reasoning } = form.elements;
  const number = ({ value }) => (value ? Number(value) : null);
  return {
    messages: system.value ? [{ role: "system", content: system.value }, ...messages] : messages,
    temperature: number(temperature),
    max_tokens: number(most),
    reasoning: reasoning.value || null,
  };
}
