// @ts-check
// An organisation's quota and metered usage. An operator sees every organisation's usage.

/** @import { Organisation, Usage } from "#api" */
/** @import { Column, Visit } from "../widgets/types.js" */

import { get, path } from "../api.js";
import { h } from "../dom.js";
import { number, size } from "../format.js";
import { ON_REQUEST, live } from "../live.js";
import { empty, facts, heading, meter, muted, panel, table } from "../parts.js";
import { pagedList } from "../widgets/list.js";
import { periodChoice } from "../widgets/choices.js";

const PERIODS = { 24: "Last day", 168: "Last 7 days", 720: "Last 30 days" };

/** @param {number} value */
const hours = (value) => number(Number(value.toFixed(2)));

/** @type {Column<Usage>[]} */
const COLUMNS = [
  ["Organisation", (usage) => usage.organisation, "wide"],
  ["Starts", (usage) => number(usage.starts), "number"],
  ["Sandbox hours", (usage) => hours(usage.sandbox_hours), "number"],
  ["vCPU hours", (usage) => hours(usage.vcpu_hours), "number"],
  ["Memory GiB hours", (usage) => hours(usage.memory_gib_hours), "number"],
  ["Stored GiB hours", (usage) => hours(usage.stored_gib_hours), "number"],
];

/** @param {Visit} visit */
export function usagePage(visit) {
  const { identity, leaving } = visit;
  /** @param {AbortSignal} signal */
  const load = (signal) => get(path`/organisations/${identity.organisation}`, {}, signal);
  return [
    heading("Usage"),
    panel("Quota", null, live(leaving, load, quota).element),
    identity.role === "admin" ? metered(visit) : "",
  ];
}

/** @param {Visit} visit */
function metered({ identity, query, leaving }) {
  const { since, element } = periodChoice("usage", PERIODS, query);
  const view = identity.is_operator
    ? pagedList({
      leaving,
      route: "/usage/organisations",
      query: { since: since() },
      columns: COLUMNS,
      key: (usage) => usage.organisation,
      empty: () => empty("There are no organisations."),
      refreshing: ON_REQUEST,
    })
    : live(leaving,
      (/** @type {AbortSignal} */ signal) => get("/usage", { since: since() }, signal),
      (/** @type {Usage} */ usage) => table(COLUMNS, [usage]),
      ON_REQUEST);
  return panel("Metered usage", element, view.element);
}

/** @param {Organisation} organisation */
function quota(organisation) {
  return facts({
    "Sandboxes": share(organisation.used_sandboxes, organisation.max_sandboxes, number),
    "vCPUs": share(organisation.used_vcpus, organisation.max_vcpus, number),
    "Memory": share(organisation.used_memory_mib, organisation.max_memory_mib, size),
    "Storage": share(organisation.used_stored_bytes / 2 ** 20, organisation.max_stored_mib, size),
  });
}

/**
 * @param {number} used
 * @param {number | null | undefined} limit
 * @param {(value: number) => string} format
 */
function share(used, limit, format) {
  if (typeof limit !== "number") return [format(used), muted(", with no limit")];
  const label = `${format(used)} of ${format(limit)}`;
  return h("span", { class: "fill" }, meter(label, limit, { used }), label);
}
