import { get, path } from "./api.js";
import { ago, number, size } from "./format.js";
import { hostAction, hostFill, hostStatus } from "./host-parts.js";
import { live } from "./live.js";
import { Paging, empty, facts, heading, notice, panel } from "./parts.js";
import { PAGE_ITEMS, sandboxTable } from "./sandbox-parts.js";

export function hostPage({ item: name, leaving }) {
  const paging = new Paging();
  const load = (signal) => Promise.all([
    get(path`/hosts/${name}`, {}, signal),
    get(path`/hosts/${name}/sandboxes`, { cursor: paging.cursor, limit: PAGE_ITEMS }, signal),
  ]);
  const view = live(leaving, load, ([host, { items, next_cursor }]) => [
    heading(host.name, hostStatus(host), hostAction(host, view.refresh)),
    host.problem && notice("warn", "Held up.", host.problem),
    panel("Details", null, details(host)),
    panel("Sandboxes", null,
      items.length ? sandboxTable(items, { isOfHost: true }) : empty("No sandbox is on this host."),
      paging.controls(next_cursor, view.refresh)),
  ]);
  return [view.element];
}

function details(host) {
  const { usage, loads } = host;
  return facts({
    "Memory": hostFill(host),
    "Really used": usage && size(usage.written_memory_mib),
    "Sandboxes": `${number(host.used_sandboxes)} of ${number(host.max_sandboxes)}`,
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
