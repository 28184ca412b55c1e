// @ts-check
// A paged table of one of the API's lists.

/** @import { Column, Content, Page, View } from "./types.js" */

import { get } from "../api.js";
import { live } from "../live.js";
import { Paging, table } from "../parts.js";

const PAGE_ITEMS = 25;

/**
 * @template Item
 * @param {object} list
 * @param {AbortSignal} list.leaving
 * @param {string} list.route
 * @param {Record<string, string | boolean>} [list.query]
 * @param {Column<Item>[]} list.columns
 * @param {(item: Item) => string} list.key
 * @param {() => Content} list.empty What to show if the list has no items.
 * @param {{ periodMs: number, followsEvents: boolean }} [list.refreshing]
 * @returns {View}
 */
export function pagedList({ leaving, route, query, columns, key, empty, refreshing }) {
  const paging = new Paging();
  /** @param {AbortSignal} signal */
  const load = (signal) =>
    get(route, { ...query, cursor: paging.cursor, limit: PAGE_ITEMS }, signal);
  /** @type {(page: Page<Item>) => Content} */
  const draw = ({ items, next_cursor }) => [
    items.length ? table(columns, items, /** @type {any} */ (key)) : empty(),
    paging.controls(next_cursor, view.refresh),
  ];
  const view = live(leaving, load, draw, refreshing);
  return view;
}
