// Which chat is shown, and the controls around it. The address ends in #ID, or for a new chat in nothing.

import { Chat } from "./chat.js";
import * as composer from "./composer.js";
import { announce, byId } from "./dom.js";
import { showGauges } from "./gauges.js";
import { notice, problem } from "./notices.js";
import { follow } from "./scroll.js";
import { server, watch } from "./server.js";
import * as sidebar from "./sidebar.js";
import * as store from "./store.js";

const running = new Map(); // The chats that are writing a reply, by id.
let current = null;

const addressed = () => location.hash.slice(1);
const addressOf = (id) => (id ? `#${id}` : location.pathname);

/** What a chat asks of the page. */
const page = {
  isShown: (chat) => chat === current,

  started(chat) {
    running.set(chat.id, chat);
    problem.clear();
    notice.clear();
    showControls();
    composer.focus();
    follow();
  },

  progressed(chat) {
    if (chat === current) showGauges(chat.figures);
  },

  ended(chat, reply) {
    running.delete(chat.id);
    showControls();
    if (chat === current) announce(`${reply.answer.node.innerText} ${reply.message.note}`);
  },

  failed(chat, error, again) {
    watch();
    if (chat !== current) {
      problem.show(`${chat.title}: ${error.message}`, { "Open that chat": () => go(chat.id) });
    } else if (error.type !== "exceed_context_size_error") {
      problem.show(error.message, again && { "Try again": again });
    } else {
      const canMove = again === send && chat.messages.length;
      problem.show(error.message, canMove ? { "Move to a new chat": moveDraft } : {});
    }
  },

  /** Return a question that got no answer to the message box. Returns the way to send it again. */
  handBack(question) {
    if (!current.messages.length) readdress("");
    composer.putBack(question);
    return send;
  },

  offerUndo(undo) {
    if (undo) notice.show("The earlier version was replaced.", { Undo: undo });
    else notice.clear();
  },
};

function send() {
  const draft = current && !current.running && composer.take();
  if (!draft) return;
  current.send(draft);
  readdress(current.id);
}

/** A chat has an address for as long as it has messages. */
function readdress(id) {
  history.replaceState(null, "", addressOf(id));
  composer.open(id, composer.take() ?? { text: "", files: [] });
  sidebar.markCurrent(id);
}

function go(id) {
  if (id !== addressed()) history.pushState(null, "", addressOf(id));
  composer.focus();
  return openAddressed();
}

async function openAddressed() {
  const id = addressed();
  const [stored, draft] = await Promise.all([id && store.load(id), store.loadDraft(id)]);
  if (id !== addressed()) return; // The user has moved on.
  if (id && !stored && !running.has(id)) {
    history.replaceState(null, "", addressOf(""));
    return openAddressed();
  }
  show(running.get(id) ?? new Chat(stored || {}, page), draft);
}

function show(chat, draft) {
  current = chat;
  byId("messages").replaceChildren(chat.node);
  composer.open(addressed(), draft);
  sidebar.markCurrent(addressed());
  showGauges(chat.figures);
  showControls();
  follow();
}

function showControls() {
  const busy = Boolean(current.running);
  const hadFocus = document.activeElement === byId("stop");
  document.body.classList.toggle("busy", busy);
  byId("send").hidden = busy;
  byId("stop").hidden = !busy;
  if (hadFocus) composer.focus();
}

function leave(id) {
  problem.clear();
  notice.clear();
  return go(id);
}

async function moveDraft() {
  const draft = composer.take();
  await go("");
  if (draft) composer.putBack(draft);
}

async function deleteChat(id) {
  await running.get(id)?.stop();
  const [chat, draft] = await Promise.all([store.load(id), store.loadDraft(id)]);
  await store.remove(id);
  if (id === addressed()) await openAddressed();
  const undo = async () => {
    await store.save(chat);
    await Promise.all(Object.entries(draft).map(([part, value]) => store.saveDraft(id, part, value)));
    go(id);
  };
  notice.show(`Deleted “${chat.title}”.`, { Undo: undo });
  notice.node.querySelector("button").focus();
}

composer.onSend(send);
// Stop takes the place of Send, so the second click of a double-click lands on it.
byId("stop").addEventListener("click", ({ detail: clicks }) => {
  if (clicks < 2) current.stop();
  composer.focus();
});
byId("input").addEventListener("keydown", ({ key, isComposing }) => {
  if (key === "Escape" && !isComposing) current.stop();
});
byId("new-chat").addEventListener("click", () => leave(""));
byId("skip").addEventListener("click", (event) => {
  event.preventDefault();
  composer.focus();
});
addEventListener("hashchange", () => leave(addressed()));
document.addEventListener("visibilitychange", () => running.forEach((chat) => chat.saveReply()));
server.addEventListener("connected", () => current?.draw());
store.onChange((id, elsewhere) => {
  if (elsewhere && id === addressed() && !current.running) openAddressed();
});

sidebar.start(deleteChat);
openAddressed();
watch();
