import { path } from "./api.js";
import { h } from "./dom.js";
import { egress } from "./egress.js";
import { ago, duration, size } from "./format.js";
import { live } from "./live.js";
import { badge, facts, heading, muted, notice, panel } from "./parts.js";
import { quarantineActions, quarantineNotice } from "./quarantine.js";
import { lookUp } from "./sandbox-lookup.js";
import { labels, machine, sandboxState } from "./sandbox-parts.js";
import { terminalPanel } from "./terminal/panel.js";
import { timeline } from "./timeline.js";

export function sandboxPage({ identity, item: id, query, leaving }) {
  const terminal = terminalPanel(id, leaving);
  let events = null;

  function refresh() {
    view.refresh();
    events.refresh();
  }

  /** Only once it is known to exist, so that a wrong id gives one error and not three. */
  function addPanels() {
    events = timeline(id, leaving);
    view.element.after(terminal.element,
      h("div", { class: "columns" }, events.element, egress(id, leaving)));
  }

  const load = (signal) => lookUp(id, { identity, host: query.get("host"), signal });
  const view = live(leaving, load, (found) => {
    const { sandbox, isDeleted } = found;
    if (!events) addPanels();
    terminal.offer(terminalTerms(found));
    return [
      heading(h("span", { class: "id" }, id),
        isDeleted ? badge("deleted") : sandbox && sandboxState(sandbox),
        !isDeleted && quarantineActions(id, sandbox, identity, refresh)),
      sandbox?.quarantine && quarantineNotice(sandbox.quarantine),
      sandbox?.reason && notice("warn", "In trouble.", sandbox.reason),
      sandbox && panel("Details", null, details(sandbox, identity)),
      !sandbox && !isDeleted && notice("", "Another organisation's.",
        "While it is on a host, that host's page leads to its details."),
    ];
  });
  return [view.element];
}

function terminalTerms({ sandbox, isForeign, isDeleted }) {
  if (isForeign) return { refusal: "Only its own organisation can open a shell." };
  if (isDeleted) return { refusal: "It has been deleted." };
  if (sandbox.quarantine) return { refusal: "Nothing runs in it while it is quarantined." };
  if (sandbox.state === "running") return {};
  const mayWake = ["paused", "suspended"].includes(sandbox.state) && sandbox.idle.wake;
  return mayWake ? { note: "A shell wakes it." } : { refusal: "It is not running." };
}

function details(sandbox, identity) {
  const { host, parent, network, idle, metadata } = sandbox;
  const stages = ["pause", "suspend", "delete"].filter((stage) => idle[`${stage}_after`]);
  return facts({
    "Template": [sandbox.template, muted(` from a ${sandbox.source}`)],
    "Size": `${machine(sandbox)}, ${size(sandbox.disk_mib)} disk`,
    "Host": host && (identity.is_operator ? h("a", { href: path`#/hosts/${host}` }, host) : host),
    "Project": `${sandbox.organisation ?? identity.organisation} / ${sandbox.project}`,
    "Created": ago(sandbox.created_at),
    "Active": ago(sandbox.active_at),
    "Saved": ago(sandbox.saved_at),
    "Expires": sandbox.expires_at && ago(sandbox.expires_at),
    "When idle": stages.map((s) => `${s} after ${duration(idle[`${s}_after`])}`).join(", "),
    "Network": [
      network.mode,
      network.allow.length > 0 && `: ${network.allow.join(", ")}`,
      network.deny.length > 0 && `; never ${network.deny.join(", ")}`,
    ],
    "Credentials": sandbox.credentials && (sandbox.credentials.join(", ") || "none"),
    "Volumes": sandbox.volumes.map((volume) => `${volume.name} at ${volume.path}`).join(", "),
    "Forked from": parent && h("a", { class: "id", href: path`#/sandboxes/${parent}` }, parent),
    "Metadata": Object.keys(metadata).length > 0 && labels(metadata),
  });
}
