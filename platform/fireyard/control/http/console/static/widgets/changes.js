// @ts-check
// The platform's event stream, which tells the page when to load its data again.

import { events } from "../api.js";

const RETRY_MS = 3000;

/** Fires `change` for each event, and whenever events may have been missed. */
export const changes = new EventTarget();

/**
 * Follows the stream until `signedOut` aborts. A browser has only six connections to a server,
 * so a hidden tab gives its connection back.
 * @param {AbortSignal} signedOut
 */
export function followChanges(signedOut) {
  let hiding = new AbortController();
  function follow() {
    hiding.abort();
    hiding = new AbortController();
    if (!document.hidden) read(AbortSignal.any([signedOut, hiding.signal]));
  }
  document.addEventListener("visibilitychange", follow, { signal: signedOut });
  follow();
}

/** @param {AbortSignal} signal */
async function read(signal) {
  while (!signal.aborted) {
    try {
      let isFirst = true;
      for await (const { name } of events("/events", null, signal)) {
        if (isFirst || name === "sandbox") changes.dispatchEvent(new Event("change"));
        isFirst = false;
      }
    } catch {
      // Each page reports an outage itself, when its own request fails.
      if (!signal.aborted) changes.dispatchEvent(new Event("change"));
    }
    await new Promise((resume) => setTimeout(resume, RETRY_MS));
  }
}
