// Calls the frontend with the key, which lasts as long as the tab.

const SLOT = "kvrelay-key";
const CUT_SHORT = "The connection closed before the answer was complete.";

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

/** Each browser has its own words for a network error, and none says much. */
const fail = (message) => (cause) => {
  throw new Error(message, { cause });
};

/** Paths are relative, so that the page also works under a proxy's prefix. */
export async function call(path, { body, signal } = {}) {
  const headers = {};
  if (key.get()) {
    // A header holds bytes, and the server compares those of the key's UTF-8 form.
    headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key.get()))}`;
  }
  if (body) headers["content-type"] = "application/json";
  const method = body ? "POST" : "GET";
  const request = { method, headers, signal, body: JSON.stringify(body) };
  const response = await fetch(path, request).catch(fail("The server cannot be reached."));
  if (response.ok) return response;
  // A proxy's error is not in our form.
  const reply = await response.json().catch(() => null);
  const message = reply?.error?.message ?? `The server answered with HTTP ${response.status}.`;
  throw new Refusal(response.status, message);
}

/** The events of a stream. Throws on an error event, and on an end that was not announced. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(fail(CUT_SHORT));
  let unfinished = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error(CUT_SHORT);
}
