// Chats, kept in the browser's IndexedDB. docs/chat-page.md describes the format.
//
// Titles are stored apart from messages, so that listing the chats reads none of them, and each
// message is a record, so that saving a reply does not write the images before it again.

import { problem } from "./notices.js";

export const VERSION = 1;

const otherTabs = new BroadcastChannel("bee");
const listeners = [];

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

const database = (async () => {
  const request = indexedDB.open("bee", VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("messages"); // By [chat, index].
    request.result.createObjectStore("drafts"); // By [chat, "text" or "files"].
  };
  const opened = await result(request);
  opened.onversionchange = () => opened.close(); // A newer page in another tab is upgrading it.
  return opened;
})();

/** Run `work` as one transaction. If storage fails, say so and return undefined: chat goes on. */
async function transact(mode, work) {
  try {
    const names = ["chats", "messages", "drafts"];
    const transaction = (await database).transaction(names, mode);
    const done = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    const stores = Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)]));
    return (await Promise.all([work(stores), done]))[0];
  } catch (error) {
    const advice = "Export your chats, then delete some, or let this site store data and reload.";
    problem.show(`The browser is not keeping chats (${error.name}). ${advice}`);
  }
}

async function change(id, work) {
  const value = await transact("readwrite", work);
  otherTabs.postMessage(id);
  listeners.forEach((listener) => listener(id, false));
  return value;
}

const messagesOf = (id, from = 0) => IDBKeyRange.bound([id, from], [id, Infinity]);

function putMessages(store, { id, messages }, from) {
  store.delete(messagesOf(id, from));
  messages.slice(from).forEach((message, index) => store.put(message, [id, from + index]));
}

/** `listener(id, elsewhere)` hears of changes, made by this tab or by another. */
export const onChange = (listener) => listeners.push(listener);
otherTabs.onmessage = ({ data: id }) => listeners.forEach((listener) => listener(id, true));

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Each chat's {id, title, updated}, newest first. */
export async function list() {
  const all = (await transact("readonly", ({ chats }) => result(chats.getAll()))) ?? [];
  return all.sort((a, b) => b.updated - a.updated);
}

export function load(id) {
  return transact("readonly", async ({ chats, messages }) => {
    const chat = await result(chats.get(id));
    return chat && { ...chat, messages: await result(messages.getAll(messagesOf(id))) };
  });
}

/** Write a chat's messages from an index on. A title that is already stored stays. */
export function save(chat, from = 0) {
  const { id, title, updated } = chat;
  return change(id, async ({ chats, messages }) => {
    const stored = await result(chats.get(id));
    chats.put({ id, title: stored?.title ?? title, updated });
    putMessages(messages, chat, stored ? from : 0);
    return true;
  });
}

/** Keep the reply that is being written, in case the page is closed before its end. */
export function saveLast({ id, messages: all }) {
  return transact("readwrite", ({ messages }) => messages.put(all.at(-1), [id, all.length - 1]));
}

export function rename(id, title) {
  return change(id, async ({ chats }) => chats.put({ ...(await result(chats.get(id))), title }));
}

export function remove(id) {
  return change(id, ({ chats, messages, drafts }) => {
    chats.delete(id);
    messages.delete(messagesOf(id));
    drafts.delete(IDBKeyRange.bound([id], [id, []]));
  });
}

export async function loadDraft(id) {
  const read = (part) => transact("readonly", ({ drafts }) => result(drafts.get([id, part])));
  const [text = "", files = []] = await Promise.all([read("text"), read("files")]);
  return { text, files };
}

export function saveDraft(id, part, value) {
  return transact("readwrite", ({ drafts }) => {
    if (value.length) drafts.put(value, [id, part]);
    else drafts.delete([id, part]);
    drafts.transaction.commit(); // At once, for the next key may be a reload.
  });
}
