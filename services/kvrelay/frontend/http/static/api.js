// Calls the frontend with the key, which lasts as long as the tab.

const SLOT = "kvrelay-key";

export const key = {
  get: () => sessionStorage.getItem(SLOT) ?? "",
  set: (value) => sessionStorage.setItem(SLOT, value.trim()),
};

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Paths are relative, so that the page also works under a proxy's prefix. */
export async function call(path, { body, signal } = {}) {
  const headers = {};
  if (key.get()) {
    // A header holds bytes, and the server compares those of the key's UTF-8 form.
    headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.get()))}`;
  }
  if (body) headers["content-type"] = "application/json";
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  // A proxy's error is not in our form.
  const reply = await response.json().catch(() => null);
  throw new Refusal(response.status, reply?.error?.message ?? `HTTP ${response.status}`);
}

/** The events of a stream. Throws on an error event, and on an end that was not announced. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the answer was complete.");
}
