// What the lists of sandboxes and a sandbox's own page both show.

import { path } from "./api.js";
import { h } from "./dom.js";
import { ago, number, size } from "./format.js";
import { badge, muted, table } from "./parts.js";

export const PAGE_ITEMS = 25;
const LABELS_IN_A_ROW = 3;

export function sandboxState(sandbox) {
  return h("span", { class: "badges" },
    badge(sandbox.moving_to ? "moving" : sandbox.state), sandbox.quarantine && badge("quarantined"));
}

export const machine = (sandbox) => `${sandbox.vcpus} vCPU, ${size(sandbox.memory_mib)}`;

export function labels(metadata, most = Infinity) {
  const all = Object.entries(metadata).map(([name, value]) => `${name}=${value}`);
  return h("span", { class: "labels" },
    all.slice(0, most).map((text) => h("bdi", { title: text }, text)),
    all.length > most && muted(`+${all.length - most}`));
}

export function sandboxTable(sandboxes, { isOfHost = false } = {}) {
  const link = ({ id, host }) => {
    const href = isOfHost ? path`#/sandboxes/${id}?host=${host}` : path`#/sandboxes/${id}`;
    return h("a", { class: "id", href }, id);
  };
  return table([
    ["Sandbox", link, "whole"],
    ["State", sandboxState],
    isOfHost && ["Organisation", (sandbox) => sandbox.organisation],
    ["Project", (sandbox) => sandbox.project],
    ["Template", (sandbox) => sandbox.template],
    ["Size", machine, "whole"],
    !isOfHost && ["Host", (sandbox) => sandbox.host ?? muted("–"), "whole"],
    ["Metadata", (sandbox) => labels(sandbox.metadata, LABELS_IN_A_ROW)],
    isOfHost && ["Refused egress", (sandbox) => number(sandbox.refused_egress), "number"],
    ["Created", (sandbox) => ago(sandbox.created_at), "number"],
  ], sandboxes, (sandbox) => sandbox.id);
}
