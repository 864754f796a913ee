// Where a job's time went: a bar of its run, and what it lost, worst first.

import { h } from "./dom.js";
import { card, table } from "./parts.js";
import { link } from "./route.js";
import { clock, counted, span } from "./words.js";

const CAUSES = ["useful", "starting", "stalled", "slow", "restarting", "waiting", "redone", "unknown"];
const MOST_ROWS = 6;

export function goodputCard({ goodput }) {
  const { seconds, useful_seconds, lost, stretches, maybe_redone_seconds, longest_wait } = goodput;
  if (!seconds) return null;
  const share = (part) => `${((100 * part) / seconds).toFixed(1)}%`;
  const present = CAUSES.filter((cause) => stretches.some((stretch) => stretch.seconds[cause] > 0));
  return card("goodput", "Goodput",
    h("span.muted", null, h("b", null, share(useful_seconds)),
      ` · ${span(useful_seconds)} of ${span(seconds)} were useful`),
    h("div", null,
      bar(stretches, seconds),
      h("div.axis", null, [stretches[0].start, stretches.at(-1).end].map((at) => h("span", null, clock(at))))),
    h("ul.causes", null, present.map((cause) => h("li", null, swatch(cause), cause))),
    lost.length > 0 && table(["Lost to", "Time", "Share", "Host", "Line"],
      lost.slice(0, MOST_ROWS).map(({ cause, seconds, host, site }) =>
        h("tr", { "data-key": `${cause} ${host} ${site}` },
          h("th", { scope: "row" }, swatch(cause), cause),
          h("td", null, span(seconds)),
          h("td", null, share(seconds)),
          h("td", null, host ? h("a", { href: link({ view: "hosts", filter: host }) }, host) : "–"),
          h("td", { title: site }, site.replace(/^.*\//, "") || "–")))),
    lost.length > MOST_ROWS && h("p.empty", null, `${counted(lost.length - MOST_ROWS, "smaller one")}.`),
    maybe_redone_seconds > 0 && h("p.empty", null,
      `Up to ${span(maybe_redone_seconds)} of the useful time may have been redone: `,
      "it came before a restart whose checkpoint isn't known."),
    longest_wait.seconds > 0 && h("p.empty", null,
      `The longest wait that ended by itself took ${span(longest_wait.seconds)}.`));
}

function swatch(cause) {
  return h("span.swatch", { "data-cause": cause, "aria-hidden": "true" });
}

/**
 * A stretch is as wide as it is long. If it has several causes, they are stacked by their shares.
 * The page's policy forbids a style attribute, so the sizes are attributes of SVG.
 */
function bar(stretches, total) {
  let left = 0;
  const parts = stretches.flatMap(({ start, end, seconds }) => {
    const causes = CAUSES.filter((cause) => seconds[cause] > 0).reverse();
    const length = causes.reduce((sum, cause) => sum + seconds[cause], 0);
    const [x, width] = [left, (100 * length) / total];
    left += width;
    let top = 0;
    return causes.map((cause) => {
      const [y, height] = [top, (100 * seconds[cause]) / length];
      top += height;
      const place = { x: `${x}%`, y: `${y}%`, width: `${width}%`, height: `${height}%` };
      return svg("rect", { "data-cause": cause, ...place },
        svg("title", {}, `${cause}: ${span(seconds[cause])}, between ${clock(start)} and ${clock(end)}`));
    });
  });
  // A loss is drawn last, with an outline, so that the shortest still shows.
  const isUseful = (part) => part.dataset.cause === "useful";
  return svg("svg", { class: "run", role: "img", "aria-label": "The job's run over time, by cause" },
    ...parts.filter(isUseful), ...parts.filter((part) => !isUseful(part)));
}

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) element.setAttribute(key, value);
  element.append(...children);
  return element;
}
