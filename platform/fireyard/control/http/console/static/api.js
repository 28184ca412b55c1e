// The public API, called with the key that this tab holds.

const STORED_KEY = "fireyard.key.v1";
const PATIENCE_MS = 30_000;

/** Fires `refused` when the platform no longer knows the key. */
export const login = new EventTarget();

export const hasKey = () => sessionStorage.getItem(STORED_KEY) !== null;
export const keepKey = (key) => sessionStorage.setItem(STORED_KEY, key);
export const forgetKey = () => sessionStorage.removeItem(STORED_KEY);

/** A problem document. Its status is 0 if there was no answer. */
export class Problem extends Error {
  constructor({ status, code, detail }) {
    super(detail);
    Object.assign(this, { status, code });
  }

  get mayPass() {
    return [0, 429, 502, 503, 504].includes(this.status);
  }
}

/** A template tag for addresses, which keeps each value within its own segment. */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

export function get(route, query = {}, signal) {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().flatMap((value) => (value === null || value === "" ? [] : [[name, value]])),
  );
  const limit = AbortSignal.timeout(PATIENCE_MS);
  const search = pairs.length ? `?${new URLSearchParams(pairs)}` : "";
  return call("GET", route + search, { signal: AbortSignal.any([limit, signal ?? limit]) });
}

export async function call(method, route, options) {
  const response = await request(method, route, options);
  return response.status === 204 ? null : response.json().catch(unanswered);
}

/** Yields the server-sent events of a route. EventSource cannot send a key. */
export async function* events(route, lastId, signal) {
  const response = await request("GET", route, { signal, headers: lastId && { "Last-Event-ID": lastId } });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { done, value } = await reader.read().catch(unanswered);
    if (done) return;
    const blocks = (unfinished + value).split("\n\n");
    unfinished = blocks.pop();
    for (const block of blocks) {
      const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: ?(.*)/s)));
      if (fields.data) yield { name: fields.event, id: fields.id, data: JSON.parse(fields.data) };
    }
  }
}

export async function request(method, route, { json, key, headers, ...options } = {}) {
  const sentKey = key ?? sessionStorage.getItem(STORED_KEY);
  const response = await fetch(`/v1${route}`, {
    method,
    body: json && JSON.stringify(json),
    credentials: "omit",
    cache: "no-store",
    redirect: "error",
    headers: {
      Authorization: `Bearer ${sentKey}`,
      ...(json && { "Content-Type": "application/json" }),
      ...headers,
    },
    ...options,
  }).catch(unanswered);
  if (response.ok) return response;
  const { status } = response;
  const body = await response.json().catch(() => null);
  if (status === 401 && !key && sentKey === sessionStorage.getItem(STORED_KEY)) {
    login.dispatchEvent(new CustomEvent("refused", { detail: body?.detail }));
  }
  throw new Problem({ detail: `The platform answered with status ${status}.`, ...body, status });
}

function unanswered() {
  throw new Problem({ status: 0, detail: "The platform is not answering." });
}
