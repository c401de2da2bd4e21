"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const MARGIN = { left: 62, right: 22, top: 18, bottom: 38 };

// Strings become text nodes here, and nowhere is markup built from them.
function fill(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  for (const child of children) node.append(child);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const row = (tag, cells, attributes = {}) => html("tr", attributes, ...cells.map((cell) => html(tag, {}, cell)));
const button = (label, action) => Object.assign(html("button", { type: "button", name: label }, label), { onclick: action });
// A long path may wrap after each dot.
const path = (name) => html("span", {}, ...name.split(/(?<=\.)/).flatMap((part) => [part, html("wbr", {})]));
const told = (main, detail) => html("span", {}, main, ...(detail ? [" ", html("small", {}, detail)] : []));

// Each cell carries its column's name, which a narrow page shows in place of the header.
function table(node, header, rows) {
  for (const { cells } of rows) {
    [...cells].forEach((cell, index) => {
      cell.dataset.label = header[index];
      cell.classList.toggle("none", cell.textContent === "-");
    });
  }
  return fill(node, {}, [row("th", header), ...rows]);
}

// As Python formats it, so that page and terminal agree: an exact half goes to the even digit.
function fixed(number, digits) {
  const [, kept, last] = number.toFixed(digits + 40).match(/^(.*(\d))\.?50{39}$/) ?? [];
  return kept && last % 2 === 0 ? kept : number.toFixed(digits);
}

function bytesWith(size, moreDigits) {
  const power = [5, 4, 3, 2, 1].find((power) => size >= 1024 ** power) ?? 0;
  const scaled = size / 1024 ** power;
  return `${fixed(scaled, power ? (scaled < 100 ? 2 : 1) + moreDigits : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}
const bytes = (size) => bytesWith(size, 0);

// As `bytes_apart` in Python: with enough digits that two sizes which differ never look the same.
function apart(sizes) {
  return sizes.map((size) => {
    const alike = [...new Set(sizes)].filter((other) => bytes(other) === bytes(size));
    const tells = (digits) => new Set(alike.map((other) => bytesWith(other, digits))).size === alike.length;
    const digits = [0, 1, 2, 3].find(tells);
    return digits === undefined ? `${size.toLocaleString("en-US")} B` : bytesWith(size, digits);
  });
}
const time = (us) =>
  us >= 1e6 ? `${fixed(us / 1e6, 2)} s` : us >= 1e3 ? `${fixed(us / 1e3, 2)} ms` : `${fixed(us, 1)} us`;
const percent = (share) => (Math.abs(share) < 1e-12 ? "0%" : `${share > 0 ? "+" : ""}${fixed(100 * share, 2)}%`);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const short = (label) => label.replace(/\.0+(?=\D)|(\.\d*[1-9])0+(?=\D)/, "$1");

// Round numbers from 0 to `top`, in units that are powers of `base`.
function ticks(top, count, base) {
  const unit = base ** Math.floor(Math.log(top) / Math.log(base));
  const rough = top / unit / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = unit * power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  return Array.from({ length: Math.floor(top / step) + 1 }, (_, index) => index * step);
}

function rootedTicks(top) {
  const powers = [-2, -1, 0].map((power) => 10 ** (Math.floor(Math.log10(top)) + power));
  const round = powers.flatMap((power) => [power, 2 * power, 5 * power]);
  return [0, ...round.filter((value) => value <= top && value > top / 50)];
}

// An empty chart with both axes. An axis is its top, the base of its units, and how to spell a number.
// An axis that `isRooted` spaces numbers by their square roots.
function chart(parent, height, label, across, up) {
  const width = Math.max(260, parent.clientWidth);
  const x = (value) => MARGIN.left + (value / across.top) * (width - MARGIN.left - MARGIN.right);
  const rise = (value) => (up.isRooted ? Math.sqrt(Math.max(0, value) / up.top) : value / up.top);
  const y = (value) => height - MARGIN.bottom - rise(value) * (height - MARGIN.top - MARGIN.bottom);
  const root = svg("svg", { width, height, role: "img", "aria-label": label });
  const add = (tag, attributes, ...children) => root.appendChild(svg(tag, attributes, ...children));
  for (const value of up.isRooted ? rootedTicks(up.top) : ticks(up.top, 5, up.base)) {
    add("line", { class: "grid", x1: x(0), x2: x(across.top), y1: y(value), y2: y(value) });
    add("text", { x: x(0) - 8, y: y(value) + 4, "text-anchor": "end" }, value ? short(up.spell(value)) : "0");
  }
  for (const value of ticks(across.top, Math.max(4, Math.floor((width - MARGIN.left) / 90)), across.base).slice(1)) {
    add("text", { x: x(value), y: y(0) + 24, "text-anchor": "middle" }, short(across.spell(value)));
  }
  parent.append(root);
  return { root, add, x, y };
}

const legend = (id, keys) => byId(id).append(...keys.map(([label, colour]) => html("span", { class: colour }, label)));

function writeSummary() {
  byId("about").append(...data.about.map(([label, text]) => html("div", {}, html("dt", {}, label), html("dd", {}, text))));
  if (data.headline) fill(byId("headline"), { class: data.headline[1] }, [data.headline[0]]).hidden = false;
  for (const [label, figure, detail] of data.figures) {
    byId("figures").append(
      html("div", {}, html("p", {}, label), html("strong", {}, figure), html("p", { class: "quiet" }, detail)),
    );
  }
  for (const [sentence, colour] of [...data.verdicts, ...data.notes.map((note) => [`Note: ${note}`, "yellow"])]) {
    byId("verdicts").append(html("p", { class: colour }, sentence));
  }
}

writeSummary();
