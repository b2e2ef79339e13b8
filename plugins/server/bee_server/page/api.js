// Calls to the server. Addresses are relative, so that --api-prefix needs no setting here.

export class ApiError extends Error {
  constructor({ message, code }) {
    super(message);
    this.status = code;
  }
}

async function call(path, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (!response.ok) throw new ApiError((await response.json()).error);
  return response;
}

export async function fetchProps(key) {
  return (await call("props", key)).json();
}

/** The chunks of a chat completion. */
export async function* streamChat(fields, key, signal) {
  const live = { stream: true, timings_per_token: true, return_progress: true };
  const body = JSON.stringify({ ...fields, ...live, reasoning_format: "deepseek" });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The server closed the connection.");
}
