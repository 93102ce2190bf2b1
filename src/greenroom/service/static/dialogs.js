// Questions and failures.

import { $, h } from "./dom.js";

/** Shows a form. `submit` gets its values, and a signal of its closing. If that throws, the form says why. */
export function ask({ title, text, body, fields = [], verb, wide }, submit) {
  const problem = h("p", { class: "problem", role: "alert" });
  const confirm = verb && h("button", { class: "primary" }, verb);
  const closing = new AbortController();
  const form = h(
    "form",
    {},
    // With no field the focus would go to the last button, and a long dialog would open at its end.
    h("h2", { tabindex: -1, autofocus: !fields.length }, title),
    text && h("p", {}, text),
    body,
    fields.map(([label, input]) => h("label", {}, label, input)),
    problem,
    h(
      "footer",
      {},
      h("button", { type: "button", class: "quiet", onclick: () => dialog.close() }, "Close"),
      confirm,
    ),
  );
  const dialog = h("dialog", { "aria-label": title, class: wide && "wide" }, form);
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (confirm.disabled) return;
    confirm.disabled = true;
    problem.textContent = "";
    try {
      await submit(Object.fromEntries(new FormData(form)), closing.signal);
      dialog.close();
    } catch (error) {
      problem.textContent = error.message;
    }
    confirm.disabled = false;
  };
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      closing.abort();
      resolve(dialog.remove());
    };
  });
}

/** What they ask about is no longer shown. */
export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog:not([aria-label='Sign in'])")) dialog.close();
}

export const show = (title, ...body) => ask({ title, body, wide: true });

let hiding;

export const complain = (error) => error.name === "AbortError" || tell(error.message);

export function tell(text) {
  $("toast").textContent = text;
  $("toast").hidden = false;
  clearTimeout(hiding);
  hiding = setTimeout(() => ($("toast").hidden = true), 8000);
}

/** Enter sends a text area's form, and Shift+Enter breaks the line. */
export function sendOnEnter(event) {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  event.target.form.requestSubmit();
}
