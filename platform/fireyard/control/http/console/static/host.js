import { get, path } from "./api.js";
import { hostActions } from "./fleet/actions.js";
import { drainProgress, eventsOf, heldBy } from "./fleet/drain.js";
import { ago, number, size } from "./format.js";
import { hostFill, hostStatus } from "./host-parts.js";
import { events } from "./hosts.js";
import { live } from "./live.js";
import { Paging, empty, facts, heading, notice, panel } from "./parts.js";
import { PAGE_ITEMS, sandboxTable } from "./sandbox-parts.js";

export function hostPage({ item: name, leaving }) {
  const paging = new Paging();
  const load = (signal) => Promise.all([
    get(path`/hosts/${name}`, {}, signal),
    get(path`/hosts/${name}/sandboxes`, { cursor: paging.cursor, limit: PAGE_ITEMS }, signal),
    get("/fleet", {}, signal),
  ]);
  const view = live(leaving, load, ([host, { items, next_cursor }, fleet]) => [
    heading(host.name, hostStatus(host),
      hostActions(host, fleet, view.refresh, { withRecover: true })),
    drainProgress(host, fleet) && notice("", drainProgress(host, fleet)),
    host.problem && notice("warn", "Held up.", host.problem),
    panel("Details", null, details(host, fleet)),
    panel("Sandboxes", null,
      items.length ? sandboxTable(items, { isOfHost: true }) : empty("No sandbox is on this host."),
      paging.controls(next_cursor, view.refresh)),
    events(eventsOf(host, fleet)),
  ]);
  return [view.element];
}

function details(host, fleet) {
  const { usage, loads } = host;
  return facts({
    "Memory": hostFill(host),
    "Really used": usage && size(usage.written_memory_mib),
    "Sandboxes": `${number(heldBy(host, fleet))} of ${number(host.max_sandboxes)}`,
    "Pooled VMs": host.pooled_vms,
    "Free disk": usage && size(usage.free_disk_mib),
    "Free metadata": usage && size(usage.free_metadata_mib),
    "Instance": host.instance_id,
    "Heartbeat": ago(host.last_heartbeat_at),
    "Release": host.worker_release,
    "VMM": `${host.vmm} ${host.vmm_version}`,
    "Kernel": loads.host_kernel,
    "CPU": loads.cpu_model,
    "Unknown VMs": host.unknown_vms.join(", "),
  });
}
