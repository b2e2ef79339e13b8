// Strings given to these become text nodes. Nothing on this page is ever parsed as HTML.

const SVG = "http://www.w3.org/2000/svg";
const COPIED_MS = 1500;

export const byId = (id) => document.getElementById(id);
export const count = (number) => Math.round(number).toLocaleString("en");

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

/** The icons are in index.html. */
function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#icon-${name}`);
  return svg;
}

export function iconButton(name, label, onclick) {
  const properties = { type: "button", className: "icon", title: label, ariaLabel: label, onclick };
  return element("button", properties, icon(name));
}

export function copyButton(label, getText) {
  const node = iconButton("copy", label, async () => {
    await copy(getText());
    announce("Copied.");
    node.replaceChildren(icon("done"));
    setTimeout(() => node.replaceChildren(icon("copy")), COPIED_MS);
  });
  return node;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page served to another machine without HTTPS has only the old way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

/** Say something to a screen reader alone. */
export function announce(text) {
  byId("spoken").replaceChildren(element("p", {}, text));
}

/** Enter submits, except on a touch keyboard, where it is the only way to a new line. */
export function onEnter(textarea, submit) {
  textarea.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    submit();
  });
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export function onFilesChosen(opener, input, listener) {
  opener.addEventListener("click", () => input.click());
  input.addEventListener("change", () => {
    listener([...input.files]);
    input.value = "";
  });
}
