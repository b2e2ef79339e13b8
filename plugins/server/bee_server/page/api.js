// Calls to the server. Addresses are relative, so that --api-prefix needs no setting here.

import { count } from "./dom.js";

const KEY = "bee.key";
const UNREACHABLE = "The server cannot be reached. Check that bee serve is running, then try again.";
const CUT_OFF = "The connection broke during the reply. Check that bee serve is running, then try again.";

/** Its message says what happened and what to do. `type` is the server's, if it gave one. */
export class ApiError extends Error {
  constructor({ message, code, type, n_prompt_tokens: tokens, n_ctx: context }) {
    const overflow = () =>
      `This chat needs ${count(tokens)} tokens, and the context holds ${count(context)}. ` +
      "Shorten the message, move it to a new chat, or restart the server with a larger --ctx-size.";
    super(type === "exceed_context_size_error" ? overflow() : message);
    this.status = code;
    this.type = type;
  }
}

export const setKey = (key) => sessionStorage.setItem(KEY, key);

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  const key = sessionStorage.getItem(KEY);
  // A header holds bytes, so a key beyond ASCII goes as UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => {
    throw new ApiError({ message: UNREACHABLE });
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw error?.message ? new ApiError({ ...error, code: response.status }) : notFromBee(response);
}

function notFromBee({ status, statusText }) {
  const answer = `${status} ${statusText}`.trim();
  const advice = "Check that bee serve is running and that the proxy reaches it, then try again.";
  return new ApiError({ message: `A proxy answered ${answer} in the server's place. ${advice}` });
}

export async function fetchJson(path, body) {
  const response = await call(path, body);
  return response.json().catch(() => Promise.reject(notFromBee(response)));
}

/** The chunks of a chat completion. */
export async function* streamChat(fields, signal) {
  const live = { stream: true, timings_per_token: true, return_progress: true };
  const body = { ...fields, ...live, reasoning_format: "deepseek" };
  const response = await call("v1/chat/completions", body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError({ message: CUT_OFF });
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
}
