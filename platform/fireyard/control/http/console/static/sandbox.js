import { path } from "./api.js";
import { h } from "./dom.js";
import { ago, duration, size } from "./format.js";
import { live } from "./live.js";
import { badge, facts, heading, muted, notice, panel } from "./parts.js";
import { quarantineActions, quarantineNotice } from "./quarantine.js";
import { lookUp } from "./sandbox-lookup.js";
import { labels, machine, sandboxState } from "./sandbox-parts.js";
import { lifecycleActions } from "./sandbox/actions.js";
import { sandboxTabs } from "./sandbox/tabs.js";
import { terminalPanel } from "./terminal/panel.js";

export function sandboxPage({ identity, item: id, query, leaving }) {
  const terminal = terminalPanel(id, leaving);
  const refresh = () => view.refresh();
  let latest = null;

  /** Only once it is known to exist, so that a wrong id gives one error and not three. */
  function addPanels() {
    view.element.after(terminal.element,
      sandboxTabs({ identity, item: id, query, leaving }, () => latest.sandbox, latest.isForeign));
  }

  const load = (signal) => lookUp(id, { identity, host: query.get("host"), signal });
  const view = live(leaving, load, (found) => {
    const { sandbox, isDeleted, isForeign } = found;
    const isFirst = !latest;
    latest = found;
    if (isFirst) addPanels();
    terminal.offer(terminalTerms(found));
    return [
      heading(h("span", { class: "id" }, id),
        isDeleted ? badge("deleted") : sandbox && sandboxState(sandbox),
        sandbox && !isForeign && !sandbox.quarantine && lifecycleActions(sandbox, refresh),
        !isDeleted && quarantineActions(id, sandbox, identity, refresh)),
      sandbox?.quarantine && quarantineNotice(sandbox.quarantine),
      sandbox?.moving_to && notice("warn", `Moving to ${sandbox.moving_to}.`,
        "The sandbox and its terminal are paused until the move ends."),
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
  return mayWake ? { note: "A shell wakes it.", isAsleep: true } : { refusal: "It is not running." };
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
      network.ask.length > 0 && `; ask about ${network.ask.join(", ")}`,
      network.passthrough.length > 0 && `; pass through ${network.passthrough.join(", ")}`,
    ],
    "Credentials": sandbox.credentials && (sandbox.credentials.join(", ") || "none"),
    "Volumes": sandbox.volumes.map((volume) => `${volume.name} at ${volume.path}`).join(", "),
    "Forked from": parent && h("a", { class: "id", href: path`#/sandboxes/${parent}` }, parent),
    "Metadata": Object.keys(metadata).length > 0 && labels(metadata),
  });
}
