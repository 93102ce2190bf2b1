// One message as an element.

import { show } from "./dialogs.js";
import { approvalNote, fateBadge } from "./fates.js";
import { h, initial, pretty } from "./dom.js";

// The only HTML that the page takes. The server made it from Markdown, with all raw HTML escaped.
const policy = window.trustedTypes?.createPolicy("markdown", { createHTML: (html) => html });
const clock = new Intl.DateTimeFormat([], { timeStyle: "medium" });
const IMAGE_TYPES = { iVBOR: "png", "/9j/": "jpeg", R0lGO: "gif", UklGR: "webp" };

export const heading = (source, ...facts) =>
  h("header", {}, h("span", { class: "avatar", "aria-hidden": true }, initial(source)), h("strong", {}, source), facts);

/** `effects` are those of its calls or results, by position. `edit`, if given, opens "edit and rerun". */
export function messageElement({ turn, message }, { hue, continues, effects, edit }) {
  const { models_usage: usage, created_at: at } = message;
  const time = Date.parse(at) && h("time", { datetime: at, title: at }, clock.format(new Date(at)));
  const tokens = usage && `${usage.prompt_tokens.toLocaleString()} → ${usage.completion_tokens.toLocaleString()} tokens`;
  const spent = tokens && h("small", { class: "usage" }, tokens);
  const raw = () => show(`${message.type} from ${message.source}`, rawText(message), h("pre", {}, pretty(message)));
  return h(
    "article",
    { class: continues && "continued", "data-turn": turn, "--hue": hue },
    heading(message.source, !continues && spent, time || null),
    body(message, effects),
    continues && spent, // since its heading is hidden
    h(
      "menu",
      {},
      edit && h("button", { class: "quiet", onclick: edit }, "Edit and rerun"),
      h("button", { class: "quiet", onclick: raw }, "Raw"),
    ),
  );
}

const rawText = ({ content }) => typeof content === "string" && h("pre", {}, content);

export function showMarkdown(element, rendered) {
  for (const part of element.querySelectorAll("[data-part]")) {
    const html = rendered[part.dataset.part];
    if (html == null) continue;
    part.innerHTML = policy?.createHTML(html) ?? html;
    part.classList.remove("plain");
    for (const link of part.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noopener" });
  }
}

export function body(message, effects = {}) {
  const { type, content } = message;
  switch (type) {
    case "ToolCallRequestEvent":
      return content.map((call, at) => {
        const approval = effects[at]?.approval;
        const text = approval?.arguments ? JSON.stringify(approval.arguments) : call.arguments; // what ran
        return [tool("call", call.name, text, effects[at] && fateBadge(effects[at])), approval && approvalNote(approval, call)];
      });
    case "ToolCallExecutionEvent":
      return content.map((result, at) => tool(kindOf(result, effects[at]), result.name, result.content));
    case "ToolCallSummaryMessage":
      return h("div", { class: "text plain" }, content);
    case "CodeExecutionEvent":
      return tool(message.result.exit_code ? "error" : "result", "code", message.result.output);
    case "ThoughtEvent":
      return h("div", { class: "thought" }, part(content, 0));
    case "HandoffMessage":
      return [part(content, 0), aside(`Hands over to ${message.target}`)];
    case "SelectSpeakerEvent":
      return aside(`Gives the word to ${content.join(", ")}`);
    case "UserInputRequestedEvent":
      return aside("Is asked for input");
    case "MultiModalMessage":
      return content.map(part);
    default:
      return typeof content === "string" ? part(content, 0) : tool("data", type, JSON.stringify(content ?? message));
  }
}

function kindOf(result, effect) {
  if (["denied", "expired"].includes(effect?.fate)) return effect.fate;
  return result.is_error ? "error" : "result";
}

const aside = (text) => h("p", { class: "aside" }, text);

function part(value, index) {
  if (typeof value === "string") return h("div", { class: "text plain", "data-part": index }, value);
  return image(value);
}

export function image(value) {
  const [, type] = Object.entries(IMAGE_TYPES).find(([start]) => value.data.startsWith(start)) ?? [];
  return h("img", { src: `data:image/${type};base64,${value.data}`, alt: "An image in the message" });
}

// The text is shown as it came: parsing it as JSON would round long numbers.
function tool(kind, name, text, badge) {
  const summary = h("summary", {}, h("em", {}, kind), h("strong", {}, name), h("code", {}, text.slice(0, 200)), badge);
  return h("details", { class: `tool ${kind}` }, summary, h("pre", {}, text));
}
