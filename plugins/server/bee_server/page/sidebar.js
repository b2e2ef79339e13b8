// The list of chats. On a narrow screen it is a drawer.

import { exportChats, importChats } from "./archive.js";
import { byId, element, iconButton, onFilesChosen } from "./dom.js";
import { textOf } from "./prose.js";
import * as store from "./store.js";

const search = byId("search");
let currentId = null;
let onDelete = null;
let latest = 0; // Counts the calls of `show`, so that a slow search cannot replace a later one.

export function start(deleteChat) {
  onDelete = deleteChat;
  store.onChange(show);
  show();
}

export function markCurrent(id) {
  currentId = id;
  for (const link of byId("chats").querySelectorAll("a")) {
    link.ariaCurrent = link.hash === `#${id}` ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Bee`;
  }
  if (!id) document.title = "Bee";
}

async function show() {
  const [call, query] = [++latest, search.value.trim().toLowerCase()];
  await new Promise(requestAnimationFrame); // An import makes many changes at once.
  if (call !== latest) return;
  const all = await store.list();
  const found = await Promise.all(all.map((chat) => !query || mentions(chat, query)));
  if (call !== latest || byId("chats").querySelector("input")) return; // Not during a renaming.
  const focused = byId("chats").querySelector("li:focus-within a")?.hash;
  byId("chats").replaceChildren(...all.filter((_, index) => found[index]).map(row));
  byId("no-chats").textContent = query ? "No chat mentions that." : "No chats yet.";
  if (focused) byId("chats").querySelector(`a[href="${focused}"]`)?.focus();
  markCurrent(currentId);
}

async function mentions({ id, title }, query) {
  const has = (text) => text.toLowerCase().includes(query);
  if (has(title)) return true;
  const said = ({ text, files, answer }) => (answer ? [textOf(answer)] : [text, ...files.map(({ name }) => name)]);
  return (await store.load(id))?.messages.flatMap(said).some(has);
}

function row({ id, title, updated }) {
  const link = element("a", { href: `#${id}`, title: new Date(updated).toDateString() }, title);
  link.addEventListener("click", () => setOpen(false));
  const rename = iconButton("edit", `Rename ${title}`, () => startRenaming(id, link));
  const remove = iconButton("delete", `Delete ${title}`, () => {
    setOpen(false); // The drawer would hide Undo.
    onDelete(id);
  });
  return element("li", {}, link, rename, remove);
}

function startRenaming(id, link) {
  const input = element("input", { value: link.textContent, ariaLabel: "Title" });
  const end = (title) => {
    input.onblur = null;
    input.replaceWith(link);
    if (title) store.rename(id, title);
    else show();
  };
  input.onblur = () => end(input.value.trim());
  input.onkeydown = (event) => {
    if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
    event.preventDefault();
    event.stopPropagation();
    end(event.key === "Enter" && input.value.trim());
    link.focus();
  };
  link.replaceWith(input);
  input.focus();
  input.select();
}

function setOpen(open) {
  if (open === byId("frame").inert) return;
  document.body.classList.toggle("drawer-open", open);
  byId("frame").inert = open;
  byId("open-sidebar").ariaExpanded = open;
  byId(open ? "close-sidebar" : "open-sidebar").focus();
}

search.addEventListener("input", show);
byId("open-sidebar").addEventListener("click", () => setOpen(true));
byId("close-sidebar").addEventListener("click", () => setOpen(false));
byId("shade").addEventListener("click", () => setOpen(false));
byId("sidebar").addEventListener("keydown", ({ key }) => key === "Escape" && setOpen(false));
matchMedia("(max-width: 52rem)").addEventListener("change", () => setOpen(false));
byId("export").addEventListener("click", exportChats);
onFilesChosen(byId("import"), byId("import-file"), ([file]) => {
  setOpen(false);
  importChats(file);
});
