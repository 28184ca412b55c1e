// A part of a page that keeps itself up to date.

import { h, patch } from "./dom.js";
import { clock } from "./format.js";
import { notice } from "./parts.js";

const REFRESH_MS = 4000;

/**
 * Shows `draw(await load(signal))` until `leaving` aborts. After a failure that may pass, the last
 * good content stays, marked as old.
 */
export function live(leaving, load, draw) {
  const element = h("div", { class: "live" }, h("p", { class: "loading" }, "Loading…"));
  let latest, timer, attempt;

  async function refresh() {
    clearTimeout(timer);
    attempt?.abort();
    if (leaving.aborted) return;
    attempt = new AbortController();
    const signal = AbortSignal.any([leaving, attempt.signal]);
    let failure;
    try {
      const data = await load(signal);
      if (!signal.aborted) latest = { data, at: new Date().toISOString() };
    } catch (error) {
      failure = error;
    }
    if (signal.aborted) return;
    if (failure && !failure.mayPass) latest = undefined;
    schedule();
    patch(element, failure && explain(failure, latest), latest && draw(latest.data));
  }

  function schedule() {
    timer = setTimeout(() => (document.hidden ? schedule() : refresh()), REFRESH_MS);
  }

  leaving.addEventListener("abort", () => clearTimeout(timer));
  refresh();
  return { element, refresh };
}

function explain(failure, latest) {
  if (!latest) return notice("bad", "Cannot load this.", failure.message);
  const age = [" Showing what it said at ", clock(latest.at), " UTC, and trying again."];
  return notice("warn", "Out of date.", failure.message, age);
}
