// Numbers and times as people read them.

export function number(value) {
  return value.toLocaleString("en-US");
}

export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  const units = [["d", 86400], ["h", 3600], ["min", 60]];
  const [unit, length] = units.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${Math.floor(Math.max(0, seconds) / length)} ${unit}`;
}

/** More exact than `duration`, so that the rows of a table can be added up. */
export function span(seconds) {
  const [unit, length] = [["h", 3600], ["min", 60]].find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${(seconds / length).toLocaleString("en-US", { minimumFractionDigits: 1, maximumFractionDigits: 1 })} ${unit}`;
}

/** Times are in seconds since the Unix epoch. */
export function ago(at) {
  const seconds = Date.now() / 1000 - at;
  return !at ? "never" : seconds < 10 ? "now" : `${duration(seconds)} ago`;
}

/** In the reader's time zone, with the date unless it is today's. */
export function clock(at) {
  const date = new Date(at * 1000);
  const time = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}

export function capitalized(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}
