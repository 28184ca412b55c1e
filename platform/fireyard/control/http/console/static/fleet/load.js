// @ts-check
// Demand against capacity, and the busiest tenants and sandboxes.

/** @import { Demand, FleetStatus, Top, TopEntry } from "#api" */
/** @import { Column, Page, Visit } from "../widgets/types.js" */

import { get, path } from "../api.js";
import { h } from "../dom.js";
import { number, size } from "../format.js";
import { live } from "../live.js";
import { empty, heading, notice, panel, table } from "../parts.js";
import { chart } from "../widgets/chart.js";
import { addressChoice, periodChoice } from "../widgets/choices.js";
import { bytes } from "../widgets/text.js";

const PERIODS = { 1: "Last hour", 6: "Last 6 hours", 24: "Last day" };
const RANKINGS = {
  cpu: "By CPU", memory: "By memory", disk: "By disk traffic", network: "By network traffic",
  denied: "By denied egress",
};
const BUSIEST = 10;
// Each ranking measures every host.
const REFRESHING = { periodMs: 15_000, followsEvents: false };

/** @type {Column<TopEntry>[]} */
const FIGURES = [
  ["CPU", (it) => `${Math.round(it.cpu_percent)}%`, "number"],
  ["Memory", (it) => size(it.memory_mib), "number"],
  ["Disk", (it) => rate(it.disk_read_bytes_per_second + it.disk_write_bytes_per_second), "number"],
  ["Network", (it) => rate(it.sent_bytes_per_second + it.received_bytes_per_second), "number"],
  ["Denied", (it) => `${Math.round(it.denied_per_second)}/s`, "number"],
];
/** @type {Record<string, Column<TopEntry>[]>} */
const NAMES = {
  tenant: [
    ["Organisation", (it) => it.name, "wide"],
    ["Sandboxes", (it) => number(it.sandboxes), "number"],
  ],
  sandbox: [
    ["Sandbox", ({ name, host }) =>
      h("a", { class: "id", href: path`#/sandboxes/${name}?host=${host}` }, name), "whole"],
    ["Organisation", (it) => it.organisation, "wide"],
    ["Host", (it) => it.host, "whole"],
  ],
};

/** @param {number} perSecond */
const rate = (perSecond) => `${bytes(Math.round(perSecond))}/s`;

/** @param {Visit} visit */
export function loadPage({ query, leaving }) {
  const period = periodChoice("load", PERIODS, query);
  const sort = addressChoice({ page: "load", name: "sort", label: "Ranking" }, RANKINGS, query);
  /** @param {AbortSignal} signal */
  const load = (signal) =>
    Promise.all([readDemand(period.since(), signal), get("/fleet", {}, signal)]);
  return [
    heading("Load"),
    panel("Demand", period.element, live(leaving, load, demandCharts, REFRESHING).element),
    panel("Busiest tenants", sort.element, busiest("tenant", sort.value, leaving)),
    panel("Busiest sandboxes", null, busiest("sandbox", sort.value, leaving)),
  ];
}

/**
 * @param {string} since
 * @param {AbortSignal} signal
 */
async function readDemand(since, signal) {
  /** @type {Demand[]} */
  const minutes = [];
  /** @type {string | null} */
  let cursor = null;
  do {
    /** @type {Page<Demand>} */
    const page = await get("/fleet/demand", { since, cursor }, signal);
    minutes.push(...page.items);
    cursor = page.next_cursor;
  } while (cursor);
  return minutes;
}

/** @param {[Demand[], FleetStatus]} loaded */
function demandCharts([minutes, { hosts, headroom }]) {
  if (!minutes.length) return empty("No demand is on record.", "Demand is recorded each minute.");
  const serving = hosts.filter((host) => host.is_ready && host.status === "in_service");
  const slots = serving.reduce((sum, host) => sum + host.max_sandboxes, 0);
  return h("div", { class: "charts" },
    chart({
      title: "Memory of all sandboxes",
      points: minutes.map((minute) => ({ at: minute.time, value: minute.memory_mib })),
      format: size,
      limit: { name: "capacity now", value: headroom.capacity_mib },
    }),
    chart({
      title: "Sandboxes",
      points: minutes.map((minute) => ({ at: minute.time, value: minute.sandboxes })),
      format: number,
      limit: { name: "capacity now", value: slots },
    }));
}

/**
 * @param {string} by
 * @param {string} sort
 * @param {AbortSignal} leaving
 */
function busiest(by, sort, leaving) {
  /** @param {AbortSignal} signal */
  const load = (signal) => get("/fleet/top", { by, sort, limit: BUSIEST }, signal);
  /** @param {Top} top */
  const draw = ({ items, unmeasured_hosts: silent }) => [
    silent.length > 0 && notice("warn", "Some hosts did not answer.", silent.join(", ")),
    items.length ? table([...NAMES[by], ...FIGURES], items) : empty("No sandbox is running."),
  ];
  return live(leaving, load, draw, REFRESHING).element;
}
