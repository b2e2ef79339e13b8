// The conversation.

import { fetchProps, streamChat } from "./api.js";
import * as composer from "./composer.js";
import { byId, element } from "./dom.js";
import { showGauges } from "./gauges.js";
import { draftedSpan, Reply } from "./reply.js";
import * as settings from "./settings.js";

const RETRY_MS = 1000;
const DRAW_MS = 50;

let server = null; // Its /props.
let history = [];
let running = null; // Aborts the reply that is being written.

async function connect() {
  try {
    server = await fetchProps(settings.apiKey());
  } catch (error) {
    byId("model").textContent = error.message;
    if (error.status === 401) settings.askForKey();
    else setTimeout(connect, RETRY_MS);
    return;
  }
  const { model_alias: name, strategies, cache_types: cache } = server;
  byId("model").textContent = `${name} · ${cache.join(" / ")} cache`;
  byId("model").title = server.device;
  byId("attach").hidden = !server.modalities.vision;
  byId("legend").hidden = !strategies.length;
  byId("legend").querySelectorAll("span").forEach((old) => old.remove());
  byId("legend").append(...strategies.map((each) => draftedSpan(strategies, each, each)));
  settings.showDefaults(server.default_generation_settings.params);
}

async function send() {
  if (running || !server) return;
  const draft = composer.take();
  if (!draft.text && !draft.pictures.length) return;
  const pictures = draft.pictures.map((src) => element("img", { src, alt: "Attached" }));
  const bubble = element("div", { className: "message user" }, ...pictures, draft.text);
  const reply = new Reply(server.strategies);
  byId("messages").append(bubble, reply.node);
  reply.node.scrollIntoView();

  const content = draft.pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  const question = { role: "user", content: [...content, { type: "text", text: draft.text }] };
  const conversation = history;
  await receive(reply, [...conversation, question]);
  const [thought, answer] = [reply.thought.text, reply.answer.text];
  if (thought || answer) {
    conversation.push(question, { role: "assistant", content: answer, reasoning_content: thought });
  } else if (conversation === history) {
    bubble.remove(); // Nothing came of it, so it is the user's to mend and send again.
    composer.putBack(draft);
  }
}

async function receive(reply, messages) {
  let latest = null;
  const draw = () => {
    keepingUp(() => reply.draw());
    if (latest) showGauges(latest, server.default_generation_settings.n_ctx);
  };
  const timer = setInterval(draw, DRAW_MS);
  setRunning(new AbortController());
  try {
    const fields = settings.requestFields(messages);
    for await (const chunk of streamChat(fields, settings.apiKey(), running.signal)) {
      reply.add(chunk);
      if (chunk.live) latest = chunk;
    }
  } catch (error) {
    const stopped = running.signal.aborted;
    reply.end(stopped ? "Stopped." : error.message, !stopped);
  } finally {
    clearInterval(timer);
    draw();
    setRunning(null);
  }
}

/** Follow the text as it grows, unless the user has scrolled up to read. */
function keepingUp(change) {
  const view = document.querySelector("main");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

composer.onSend(send);
settings.onClose(connect);
byId("stop").addEventListener("click", () => running?.abort());
byId("new-chat").addEventListener("click", () => {
  running?.abort();
  history = [];
  byId("messages").replaceChildren();
});
connect();
