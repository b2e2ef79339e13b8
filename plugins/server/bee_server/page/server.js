// What the server offers now: its model, or a router's several. It may restart at any time.

import { ApiError, fetchJson, setKey } from "./api.js";
import { byId, element } from "./dom.js";
import { drafted } from "./elements.js";
import { showDefaults } from "./settings.js";

const POLL_MS = 1000;
const CHOICE = "bee.model";

const picker = byId("picker");
let poll = null;

/** Sends "connected" when the server answers, after a time in which it did not. */
export const server = Object.assign(new EventTarget(), {
  connected: false,
  models: null, // A router's list.
  model: null, // The entry chosen from it.
  props: null, // Of the model, once it is loaded.
});

export function takesImages() {
  const listed = server.model?.architecture?.input_modalities?.includes("image");
  return Boolean(server.props?.modalities.vision ?? listed);
}

/** Keep the header true, asking again for as long as the server is away or loading. */
export async function watch() {
  const failure = await refresh().catch((error) => error);
  clearTimeout(poll);
  if (failure?.status === 401) askForKey();
  else if (failure || isLoading()) poll = setTimeout(watch, POLL_MS);
}

/** Wait until the model can answer. `onLoading` is called with the seconds waited so far. */
export async function whenLoaded(signal, onLoading) {
  const start = Date.now();
  let asked = null; // The model that a router was asked to load.
  for (await refresh(); !server.props; await refresh()) {
    signal.throwIfAborted();
    if (server.models && !isLoading()) {
      if (!server.model || asked === server.model.id) throw cannotLoad(server.model);
      asked = server.model.id;
      await fetchJson("models/load", { model: asked });
    }
    onLoading(Math.round((Date.now() - start) / 1000));
    await new Promise((resolve) => setTimeout(resolve, POLL_MS / 2));
  }
}

function cannotLoad(model) {
  const advice = model?.status.error ?? "The server's log says why.";
  const message = model
    ? `${model.id} could not be loaded. ${advice} Choose another model, or try again.`
    : "The server has no chat model. Get one with bee models pull, then try again.";
  return new ApiError({ message });
}

function isLoading() {
  if (!server.models) return !server.props;
  return ["loading", "downloading"].includes(server.model?.status.value);
}

async function refresh() {
  try {
    Object.assign(server, await describe());
  } catch (error) {
    server.connected = false;
    byId("model").textContent = error.status === 401 ? "Needs a key" : "No connection";
    byId("model").title = error.message;
    throw error;
  }
  show();
  if (!server.connected) server.dispatchEvent(new Event("connected"));
  server.connected = true;
}

async function describe() {
  const props = await fetchProps("props");
  if (props?.role !== "router") return { models: null, model: null, props };
  const chats = ({ architecture }) => architecture?.output_modalities?.includes("text") ?? true;
  const models = (await fetchJson("models")).data.filter(chats);
  const isReady = ({ status }) => ["loaded", "sleeping"].includes(status.value);
  const chosen = models.find(({ id }) => id === localStorage.getItem(CHOICE));
  const model = chosen ?? models.find(isReady) ?? models[0];
  if (!model || !isReady(model)) return { models, model, props: null };
  const query = new URLSearchParams({ model: model.id, autoload: false });
  return { models, model, props: await fetchProps(`props?${query}`) };
}

/** Null while the model loads. */
function fetchProps(path) {
  return fetchJson(path).catch((error) => (error.status === 503 ? null : Promise.reject(error)));
}

function show() {
  const { models, model, props } = server;
  picker.hidden = !models?.length;
  const names = models?.map(({ id }) => id) ?? [];
  // Replacing the options would close a picker that is open.
  if (String(names) !== String([...picker.options].map(({ value }) => value))) {
    picker.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  }
  picker.value = model?.id;
  byId("model").textContent = summary();
  byId("model").title = props?.device ?? "";
  const strategies = props?.strategies ?? [];
  byId("legend").hidden = !strategies.length;
  byId("legend").querySelectorAll("mark").forEach((old) => old.remove());
  byId("legend").append(...strategies.map((name) => drafted(name, name)));
  if (props) showDefaults(props.default_generation_settings.params);
}

function summary() {
  const { models, model, props } = server;
  if (isLoading()) return "Loading the model…";
  if (!props) return model ? "Loads with your next message" : "No models";
  const cache = `${[...new Set(props.cache_types)].join(" / ")} cache`;
  return models ? cache : `${props.model_alias} · ${cache}`;
}

function askForKey() {
  if (!byId("key-dialog").open) byId("key-dialog").showModal();
}

byId("key-dialog").addEventListener("submit", async (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim());
  const failure = await refresh().catch((error) => error);
  const wrong = "The server refused that key. Check it, and try again.";
  byId("key-error").textContent = failure?.status === 401 ? wrong : (failure?.message ?? "");
  if (failure) return byId("key").select();
  byId("key-dialog").close();
  watch();
});
picker.addEventListener("change", () => {
  localStorage.setItem(CHOICE, picker.value);
  watch();
});
addEventListener("focus", watch);
