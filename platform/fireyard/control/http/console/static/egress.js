import { get, path } from "./api.js";
import { h } from "./dom.js";
import { clock, number } from "./format.js";
import { live } from "./live.js";
import { Paging, badge, choice, empty, muted, panel, table } from "./parts.js";

const PAGE_ITEMS = 15;
const FETCHED_ITEMS = 500;
const KEPT_ITEMS = 10_000; // As many as the platform keeps.
const VERDICTS = { "": "All", false: "Refused", true: "Allowed" };

export function egress(id, leaving) {
  const paging = new Paging();
  let read = reader(id, "");
  const view = live(leaving, (signal) => read(signal), (decisions) => {
    const start = paging.cursor ?? 0;
    const end = start + PAGE_ITEMS;
    return [
      decisions.length
        ? decisionTable(decisions.slice(start, end))
        : empty("No decisions to show.", "Each lookup, connection and request gets one."),
      paging.controls(end < decisions.length ? end : null, view.refresh),
    ];
  });
  const verdict = choice("Verdict", VERDICTS, "", (allowed) => {
    read = reader(id, allowed);
    paging.reset();
    view.refresh();
  });
  return panel("Egress", verdict, view.element);
}

/** The API lists the oldest first. This gives the newest first, and reads a full page only once. */
function reader(id, allowed) {
  let earlier = [];
  let cursor = null;
  return async (signal) => {
    for (;;) {
      const query = { allowed, cursor, limit: FETCHED_ITEMS };
      const page = await get(path`/sandboxes/${id}/egress`, query, signal);
      signal.throwIfAborted();
      const all = [...earlier, ...page.items].slice(-KEPT_ITEMS);
      if (page.next_cursor === null) return all.reverse();
      [earlier, cursor] = [all, page.next_cursor];
    }
  };
}

function decisionTable(decisions) {
  return table([
    ["UTC", (decision) => clock(decision.at), "whole muted"],
    ["Verdict", (decision) => badge(decision.is_allowed ? "allowed" : "refused")],
    ["Destination", destination, "long"],
    ["Rule", ({ rule, credentials }) =>
      [rule, credentials.length > 0 && muted(` with ${credentials.join(", ")}`)]],
    ["Times", (decision) => number(decision.count), "number"],
  ], decisions);
}

function destination({ protocol, method, host, port, path: target }) {
  return [
    muted(`${protocol} `, method && `${method} `),
    h("bdi", null, host), port !== null && muted(`:${port}`), target && h("bdi", null, target),
  ];
}
