// A part of a page that keeps itself up to date.

import { h, patch } from "./dom.js";
import { clock } from "./format.js";
import { notice } from "./parts.js";
import { changes } from "./widgets/changes.js";

const AFTER_EVENT_MS = 300;
const OFTEN = { periodMs: 4000, followsEvents: true };
export const ON_EVENTS = { periodMs: 30_000, followsEvents: true };
export const ON_REQUEST = { periodMs: 0, followsEvents: false };

/**
 * Shows `draw(await load(signal))` until `leaving` aborts. After a failure that may pass, the last
 * good content stays, marked as old.
 */
export function live(leaving, load, draw, { periodMs, followsEvents } = OFTEN) {
  const element = h("div", { class: "live" }, h("p", { class: "loading" }, "Loading…"));
  let latest, timer, attempt, isLoading, isStale;

  async function refresh() {
    clearTimeout(timer);
    attempt?.abort();
    if (leaving.aborted) return;
    attempt = new AbortController();
    const signal = AbortSignal.any([leaving, attempt.signal]);
    let failure;
    [isLoading, isStale] = [true, false];
    try {
      const data = await load(signal);
      if (!signal.aborted) latest = { data, at: new Date().toISOString() };
    } catch (error) {
      failure = error;
    }
    if (signal.aborted) return;
    if (failure && !(failure.mayPass && periodMs)) latest = undefined;
    isLoading = false;
    if (periodMs) schedule(isStale ? AFTER_EVENT_MS : periodMs);
    patch(element, failure && explain(failure, latest), latest && draw(latest.data));
  }

  function schedule(delayMs) {
    clearTimeout(timer);
    timer = setTimeout(() => (document.hidden ? schedule(delayMs) : refresh()), delayMs);
  }

  function noteChange() {
    if (!isLoading && !isStale) schedule(AFTER_EVENT_MS);
    isStale = true;
  }

  if (followsEvents) changes.addEventListener("change", noteChange, { signal: leaving });
  leaving.addEventListener("abort", () => clearTimeout(timer));
  refresh();
  return { element, refresh };
}

function explain(failure, latest) {
  if (!latest) return notice("bad", "Cannot load this.", failure.message);
  const age = [" Showing what it said at ", clock(latest.at), " UTC, and trying again."];
  return notice("warn", "Out of date.", failure.message, age);
}
