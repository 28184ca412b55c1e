import { get, path } from "./api.js";
import { clock, words } from "./format.js";
import { live } from "./live.js";
import { Paging, empty, panel, table } from "./parts.js";

const PAGE_ITEMS = 15;

export function timeline(id, leaving) {
  const paging = new Paging();
  const load = (signal) =>
    get(path`/sandboxes/${id}/events`, { cursor: paging.cursor, limit: PAGE_ITEMS }, signal);
  const view = live(leaving, load, ({ items, next_cursor }) => [
    items.length
      ? table([
        ["UTC", (event) => clock(event.at), "whole muted"],
        ["Event", (event) => words(event.kind), "whole"],
        ["Detail", (event) => event.detail, "wide"],
      ], items)
      : empty("No events are on record."),
    paging.controls(next_cursor, view.refresh),
  ]);
  return { element: panel("Timeline", null, view.element), refresh: view.refresh };
}
