// Small pieces that several views use.

import { h } from "./dom.js";
import { countRanks, nameRanks } from "./ranks.js";
import { linkWith } from "./route.js";

const FRAMES_SHOWN = 6;

export function mark({ tone, mark }) {
  return h(`span.mark.${tone}`, { "aria-hidden": "true" }, mark);
}

export function badge(look, text) {
  return h(`span.badge.${look.tone}`, null, mark(look), text);
}

/** `aside` stands at the right of the title. */
export function card(id, title, aside, ...content) {
  return h("section.card", { id, "data-key": id, "aria-label": title },
    h("header", null, h("h2", null, title), aside),
    content);
}

export function table(headings, rows) {
  return h("div.scrolls", null, h("table", null,
    h("thead", null, h("tr", null, headings.map((text) => h("th", { scope: "col" }, text)))),
    h("tbody", null, rows)));
}

export function filterInput(value, label) {
  return h("input", {
    type: "search", name: "filter", value, autocomplete: "off", placeholder: label, "aria-label": label,
  });
}

/** Pairs of a name and a value. Those without a value are left out. */
export function facts(pairs) {
  return h("dl.facts", null, pairs.map(([name, value]) =>
    value && h("div", null, h("dt", null, name), h("dd", null, value))));
}

export function rankLink(rank, text = `rank ${rank}`) {
  return h("a", { href: linkWith({ rank, group: null }) }, text);
}

export function ranksOrLink(blocks) {
  return countRanks(blocks) === 1 ? rankLink(blocks[0][0]) : nameRanks(blocks);
}

/**
 * Innermost last, as Python prints it. The user's own line stands out, or else the innermost one.
 * The frames far outside that line are folded, and so are those of the libraries that it has called.
 */
export function stack({ stack: frames, user_frame }) {
  const end = frames.lastIndexOf(user_frame) + 1 || frames.length;
  const start = Math.max(0, end - FRAMES_SHOWN);
  const folded = (title, some) => some.length > 0 && h("details", null,
    h("summary", null, `${title} (${some.length})`), h("ol", null, some.map(frame)));
  return frames.length > 0 && h("div.stack", null,
    folded("Outer frames", frames.slice(0, start)),
    h("ol", null, frames.slice(start, end).map(frame)),
    folded("Inside libraries", frames.slice(end)));
}

/** A process's stack, followed by that of the child that it waits for. */
export function stackWithChild(process) {
  const { child } = process;
  return [
    stack(process),
    child.pid > 0 && [
      h("p.child", null, `It waits for its child ${child.name}, pid ${child.pid}.`),
      stack(child),
    ],
  ];
}

function frame(text) {
  const [, folder, place, name] = text.match(/^(.*\/)?([^/]*:\d+) in (.*)$/) ?? [];
  if (!place) return h("li", null, text);
  return h("li", null, h("span.muted", null, folder), `${place} in `, h("b", null, name));
}
