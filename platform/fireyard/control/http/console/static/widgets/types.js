// @ts-check
// Types that the pages share. `#api` is generated from docs/openapi.json by `npm run check`.

/** @import { Identity } from "#api" */

/** @typedef {Node | string | number | null | undefined | false | Children} Content */
/** @typedef {Content[]} Children */

/**
 * @template Item
 * @typedef {{ items: Item[], next_cursor: string | null }} Page
 */

/**
 * @template Item
 * @typedef {[heading: string, cell: (item: Item) => Content, style?: string]} Column
 */

/**
 * One visit to a page.
 * @typedef {object} Visit
 * @property {Identity} identity
 * @property {string} item The id in the page's address.
 * @property {URLSearchParams} query
 * @property {AbortSignal} leaving Aborts when the user leaves.
 */

/** @typedef {{ element: HTMLElement, refresh: () => unknown }} View */

export {};
