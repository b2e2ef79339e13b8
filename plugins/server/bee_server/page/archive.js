// All chats as one JSON file, and back.

import { element } from "./dom.js";
import { decode } from "./files.js";
import { notice, problem } from "./notices.js";
import * as store from "./store.js";

const FORMAT = "bee-chats";

const isText = (value) => typeof value === "string";
const isListOf = (test, value) => Array.isArray(value) && value.every((each) => each && test(each));
const isRun = (run) => Array.isArray(run) && isText(run[0]) && (run[1] === null || isText(run[1]));
const isImage = (url) => isText(url) && url.startsWith("data:image/");
const isFile = ({ name, text, url }) => isText(name) && (url === undefined ? isText(text) : isImage(url));

function isMessage({ role, text, files, thought, answer, note }) {
  if (role === "user") return isText(text) && isListOf(isFile, files);
  return role === "assistant" && isListOf(isRun, thought) && isListOf(isRun, answer) && isText(note);
}

function isChat({ id, title, updated, messages }) {
  const hasId = isText(id) && /^\w+$/.test(id);
  return hasId && isText(title) && Number.isFinite(updated) && isListOf(isMessage, messages);
}

const chatCount = (number) => `${number} ${number === 1 ? "chat" : "chats"}`;

export async function exportChats() {
  const chats = await Promise.all((await store.list()).map(({ id }) => store.load(id)));
  const json = JSON.stringify({ format: FORMAT, version: store.VERSION, chats });
  const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  element("a", { href, download: `${FORMAT}-${new Date().toISOString().slice(0, 10)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Nothing is overwritten: a chat that differs from the stored one is added beside it. */
export async function importChats(file) {
  const archive = await file.arrayBuffer()
    .then((bytes) => JSON.parse(decode(new Uint8Array(bytes))))
    .catch(() => null);
  if (archive?.format === FORMAT && archive.version > store.VERSION) {
    return problem.show(`${file.name} is from a newer Bee. Upgrade this one to import it.`);
  }
  if (archive?.format !== FORMAT || !isListOf(isChat, archive.chats)) {
    return problem.show(`${file.name} is damaged, or not an export of Bee's chats. Choose a file that Export saved.`);
  }
  problem.clear();
  const fresh = (await Promise.all(archive.chats.map(unlessStored))).filter(Boolean);
  const saved = (await Promise.all(fresh.map((chat) => store.save(chat)))).filter(Boolean);
  const known = archive.chats.length - fresh.length;
  notice.show(`Imported ${chatCount(saved.length)}.${known ? ` Skipped ${known} already here.` : ""}`);
}

async function unlessStored(chat) {
  const stored = await store.load(chat.id);
  if (JSON.stringify(stored?.messages) === JSON.stringify(chat.messages)) return null;
  return stored ? { ...chat, id: store.newId() } : chat;
}
