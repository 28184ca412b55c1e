import { get } from "./api.js";
import { h } from "./dom.js";
import { number, percent, size } from "./format.js";
import { live } from "./live.js";
import { code, empty, heading, meter, muted, panel, table } from "./parts.js";

export function poolsPage({ leaving }) {
  const view = live(leaving, (signal) => get("/pools", {}, signal), ({ items }) =>
    panel("Warm pools", null, items.length
      ? poolTable(items)
      : empty("There are no pools.", "Every create restores a snapshot. ",
        code("fireyard pool set"), " makes one.")));
  return [heading("Pools"), view.element];
}

function poolTable(pools) {
  return table([
    ["Pool", (pool) => [pool.name, pool.is_declared && muted(" (declared)")], "whole"],
    ["From", (pool) => (pool.checkpoint ? `checkpoint ${pool.checkpoint}` : pool.template)],
    ["Size", machine],
    ["Ready", readiness],
    ["Bounds", bounds],
    ["Hits", (pool) => number(pool.hits), "number"],
    ["Misses", (pool) => number(pool.misses), "number"],
    ["Hit rate", (pool) => percent(pool.hits, pool.hits + pool.misses), "number"],
  ], pools, (pool) => pool.name);
}

function machine({ vcpus, memory_mib, disk_mib }) {
  const given = [
    vcpus && `${vcpus} vCPU`, memory_mib && size(memory_mib), disk_mib && `${size(disk_mib)} disk`,
  ];
  return given.filter(Boolean).join(", ") || muted("same as the source");
}

function readiness({ ready, starting, target, problem }) {
  const label = `${ready} ready and ${starting} starting, of ${target}`;
  return [
    h("span", { class: "fill" },
      meter(label, Math.max(target, ready + starting), { used: ready, pooled: starting }),
      h("span", null, ready, muted(` of ${target}`, starting > 0 && `, ${starting} starting`))),
    problem && h("p", { class: "warn" }, problem),
  ];
}

function bounds(pool) {
  const schedule = ({ min_size, days, start, end, time_zone }) =>
    h("p", null, muted(`at least ${min_size}: ${days.join(", ")}, ${start}–${end} ${time_zone}`));
  return [`${number(pool.min_size)} to ${number(pool.max_size)}`, pool.schedules.map(schedule)];
}
