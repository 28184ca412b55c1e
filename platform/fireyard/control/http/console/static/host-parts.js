// What the list of hosts and a host's own page both show.

import { h } from "./dom.js";
import { count, size, words } from "./format.js";
import { badge, meter, muted } from "./parts.js";

export function hostStatus(host) {
  const pressure = host.usage?.pressure ?? "none";
  const shortage = host.usage?.short_of ?? "pressure";
  return h("span", { class: "badges" },
    !host.is_ready && badge(host.lost_at ? "lost" : "silent"),
    badge(host.status),
    host.cause && muted(`(${words(host.cause)})`),
    pressure !== "none" && badge(pressure, `${shortage} ${pressure}`),
    host.is_ready && !host.has_gateway && badge("failed", "no gateway"),
    host.unknown_vms.length > 0 && badge("tight", count(host.unknown_vms.length, "unknown VM")));
}

export function hostFill(host) {
  const { used_memory_mib: used, pooled_memory_mib: pooled, memory_mib: whole } = host;
  const label = `${size(used)} in sandboxes and ${size(pooled)} in pools, of ${size(whole)}`;
  return h("span", { class: "fill" },
    meter(label, whole, { used, pooled }),
    h("span", null, size(used), muted(` of ${size(whole)}`)));
}
