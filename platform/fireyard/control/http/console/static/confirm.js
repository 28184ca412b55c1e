// Asking before an action.

import { h, patch } from "./dom.js";
import { button, notice } from "./parts.js";

/**
 * Opens a dialog, and calls `act(form)` if it is confirmed. A failure is shown in the dialog, which
 * stays open. The focus starts on the first field, or else on Cancel.
 */
export function confirm({ title, consequence, verb, fields, act }) {
  const failure = h("div");
  const submit = h("button", { class: "primary" }, verb);
  const cancel = button("Cancel", () => dialog.close());

  async function onsubmit(event) {
    event.preventDefault();
    if (dialog.ariaBusy) return;
    dialog.ariaBusy = "true";
    submit.textContent = "Working…";
    cancel.textContent = "Close"; // What has been asked for cannot be called back.
    patch(failure);
    try {
      await act(new FormData(event.target));
      dialog.close();
    } catch (error) {
      patch(failure, notice("bad", `${verb} failed.`, error.message));
      if (dialog.isConnected && !dialog.open) dialog.showModal();
    }
    dialog.ariaBusy = null;
    submit.textContent = verb;
    if (!dialog.open) dialog.remove();
  }

  const dialog = h("dialog", { "aria-label": title },
    h("form", { onsubmit },
      h("h2", null, title),
      h("p", null, consequence),
      fields,
      failure,
      h("footer", null, cancel, submit)));
  dialog.addEventListener("close", () => dialog.ariaBusy || dialog.open || dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}
