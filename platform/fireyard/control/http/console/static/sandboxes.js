import { get, path } from "./api.js";
import { h } from "./dom.js";
import { ON_EVENTS, live } from "./live.js";
import { Paging, choice, empty, heading, panel } from "./parts.js";
import { PAGE_ITEMS, sandboxTable } from "./sandbox-parts.js";
import { createAction } from "./sandbox/create.js";

const STATES = ["creating", "running", "paused", "suspended", "failed", "deleted"];
const SEARCH_CHARACTERS = 1024;
const ID = /^[a-z0-9]{1,64}$/;

export function sandboxesPage({ identity, query, leaving }) {
  const paging = new Paging();
  const filter = { state: query.get("state") ?? "", metadata: query.get("metadata") ?? "" };
  const load = (signal) =>
    get("/sandboxes", { ...filter, cursor: paging.cursor, limit: PAGE_ITEMS }, signal);
  const view = live(leaving, load, ({ items, next_cursor }) => [
    items.length ? sandboxTable(items) : nothing(filter),
    paging.controls(next_cursor, view.refresh),
  ], ON_EVENTS);

  function narrow(changes) {
    Object.assign(filter, changes);
    const search = new URLSearchParams(Object.entries(filter).filter(([, value]) => value));
    history.replaceState(null, "", `#/sandboxes${search.size ? `?${search}` : ""}`);
    paging.reset();
    view.refresh();
  }

  const search = h("input", {
    type: "search", value: filter.metadata, maxlength: SEARCH_CHARACTERS, spellcheck: "false",
    "aria-label": "Metadata or id", placeholder: "name=value, or an id; then Enter",
  });
  function onsubmit(event) {
    event.preventDefault();
    const text = search.value.trim();
    if (ID.test(text)) location.hash = path`#/sandboxes/${text}`;
    else narrow({ metadata: text });
  }

  const states = { "": "All but deleted", ...Object.fromEntries(STATES.map((s) => [s, s])) };
  const tools = h("form", { role: "search", onsubmit },
    search, choice("State", states, filter.state, (state) => narrow({ state })));
  const scope = identity.role === "admin"
    ? `Organisation ${identity.organisation}`
    : `Project ${identity.project}`;
  return [
    heading("Sandboxes", h("span", { class: "actions" }, createAction())),
    panel(scope, tools, view.element),
  ];
}

function nothing({ state, metadata }) {
  return state || metadata
    ? empty("No sandbox matches.", "Metadata must match exactly.")
    : empty("There are no sandboxes.", "Choose Create to start a sandbox.");
}
