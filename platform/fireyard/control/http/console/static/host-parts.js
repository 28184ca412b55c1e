// What the list of hosts and a host's own page both show.

import { call, path } from "./api.js";
import { confirm } from "./confirm.js";
import { h } from "./dom.js";
import { count, size, words } from "./format.js";
import { badge, button, meter, muted } from "./parts.js";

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

export function hostAction(host, refresh) {
  if (["ending", "ended"].includes(host.status)) return null;
  if (["termination", "spot"].includes(host.cause)) return null;
  const action = (verb, route, consequence) => {
    const act = () => call("POST", path`/hosts/${host.name}/${route}`).then(refresh);
    const ask = () => confirm({ title: `${verb} ${host.name}?`, verb, consequence, act });
    return button(verb, ask, { "aria-label": `${verb} ${host.name}` });
  };
  return h("span", { class: "actions" },
    ["cordoned", "draining"].includes(host.status) &&
      action("Uncordon", "uncordon", "It takes sandboxes again. A drain that is under way stops."),
    host.status !== "draining" &&
      action("Drain", "drain",
        `It holds ${count(host.used_sandboxes, "sandbox", "sandboxes")}. They move to other ` +
        "hosts with their memory and processes, and it takes no more until it is uncordoned."));
}
