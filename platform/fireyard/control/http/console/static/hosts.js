import { get, path } from "./api.js";
import { h } from "./dom.js";
import { hostActions } from "./fleet/actions.js";
import { alertNotices } from "./fleet/alerts.js";
import { drainProgress, heldBy } from "./fleet/drain.js";
import { ago, clock, count, number, percent, size, words } from "./format.js";
import { hostFill, hostStatus } from "./host-parts.js";
import { live } from "./live.js";
import { badge, code, empty, facts, heading, muted, notice, panel, table } from "./parts.js";

const EVENTS_SHOWN = 8;

export function hostsPage({ leaving }) {
  const view = live(leaving, (signal) => get("/fleet", {}, signal), (fleet) => [
    alertNotices(fleet),
    fleet.hosts.some((host) => host.vmm === "qemu") &&
      notice("", "Emulated.", "QEMU hosts are for development, and isolate nothing."),
    totals(fleet),
    panel("Fleet", legend(), hostTable(fleet, view.refresh)),
    h("div", { class: "columns", "data-key": "scaling" }, autoscaler(fleet), events(fleet.events)),
  ]);
  return [heading("Hosts"), view.element];
}

function totals({ hosts, pools, headroom, moves }) {
  const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);
  const serving = hosts.filter((host) => host.is_ready && host.status === "in_service");
  const { capacity_mib: capacity, free_mib: free, refused_mib: refused } = headroom;
  const tile = (name, value, note) =>
    h("div", { class: "panel" }, h("dt", null, name), h("dd", null, h("b", null, value), note));
  return h("dl", { class: "totals" },
    tile("In service", serving.length, ` of ${count(hosts.length, "host")}`),
    tile("Sandboxes", number(Math.max(0, sum(hosts, "used_sandboxes") - moves.length)), " on hosts"),
    tile("Headroom", size(free),
      capacity ? ` ${percent(free, capacity)} of ${size(capacity)}` : " with no host in service"),
    tile("Warm VMs", number(sum(pools, "ready")), ` of ${number(sum(pools, "target"))} wanted`),
    tile("Refused", size(refused), " in the last minute"));
}

function legend() {
  const key = (name, text) => h("span", null, h("i", { class: name }), text);
  return h("span", { class: "legend" }, key("used", "sandboxes"), key("pooled", "pools"));
}

function hostTable(fleet, refresh) {
  const { hosts } = fleet;
  const note = (text) => text && h("p", null, muted(text));
  if (!hosts.length) {
    return empty("No host has joined.", "One appears here once its worker reaches control.");
  }
  return table([
    ["Host", (host) => h("a", { href: path`#/hosts/${host.name}` }, host.name), "whole"],
    ["Status", (host) => [hostStatus(host), note(drainProgress(host, fleet)), note(host.problem)]],
    ["Memory", hostFill],
    ["Sandboxes", (host) => number(heldBy(host, fleet)), "number"],
    ["Pooled", (host) => number(host.pooled_vms), "number"],
    ["Free disk", (host) => (host.usage ? size(host.usage.free_disk_mib) : "–"), "number"],
    ["Release", (host) => host.worker_release, "whole"],
    ["Heartbeat", (host) => ago(host.last_heartbeat_at), "whole"],
    ["Actions", (host) => hostActions(host, fleet, refresh), "number"],
  ], hosts, (host) => host.name);
}

function autoscaler({ decision, growing, retiring, floor, roll, groups }) {
  const group = ({ name, desired, min_size, max_size, booting, outdated, launch_error }) =>
    h("p", null,
      code(name), ` wants ${desired}, within ${min_size} to ${max_size}`,
      booting > 0 && `; ${booting} booting`,
      outdated > 0 && `; ${outdated} outdated`,
      launch_error && h("span", { class: "bad" }, `. ${launch_error}`));
  return panel("Autoscaler", null, facts({
    "Last decision": decision ? [decision.reason, " ", muted(ago(decision.at))] : "None yet",
    "Forecast": decision && `${size(decision.forecast_mib)}, one boot from now`,
    "Switches": `growing ${growing}, retiring ${retiring}`,
    "Floor": floor && [`${count(floor.hosts, "host")}, ending `, ago(floor.until)],
    "Roll": roll && [badge(roll.state), " ", roll.reason],
    "Groups": groups.length ? groups.map(group) : "None: this platform cannot launch hosts",
  }));
}

export function events(all) {
  return panel("Recent events", null, all.length
    ? table([
      ["UTC", (event) => clock(event.at), "whole muted"],
      ["Event", (event) => [words(event.kind), event.is_dry_run && muted(" (dry run)")], "whole"],
      ["Detail", (event) => event.detail, "wide"],
    ], all.slice(0, EVENTS_SHOWN))
    : empty("Nothing has happened.", "Launches, drains and rolls are listed here."));
}
