// The page of a graph's plan: its choices, the frontier, and what holds the peak.

const LINES_SHOWN = 12;
const added = (us) => (data.baseline.time_us ? us / data.baseline.time_us - 1 : 0);

// The last bytes can cost ten times what all the others did, which would flatten the rest on an even scale.
const slowdowns = data.frontier.points.map((point) => added(point.time_us)).sort((a, b) => a - b);
const isSteep = slowdowns.at(-1) > 5 * slowdowns[slowdowns.length >> 1] && slowdowns.at(-1) > 0.5;

function drawFrontier() {
  const { points, every_layer: layered } = data.frontier;
  const all = [...points, data.baseline, ...(layered ? [layered] : [])];
  const across = { top: 1.04 * largest(all.map((point) => point.peak_bytes)) || 1, base: 1024, spell: bytes };
  const top = 1.05 * largest(all.map((point) => added(point.time_us))) || 0.01;
  const up = { top, base: 10, spell: percent, isRooted: isSteep };
  byId("frontier").replaceChildren();
  const { add, x, y } = chart(byId("frontier"), 340, "Added time against peak memory", across, up);
  const place = (point, key = "time_us") => [x(point.peak_bytes), y(added(point[key]))];
  const tip = (name, point) =>
    svg("title", {}, `${name}: ${point.peak}, ${percent(added(point.time_us))}`);
  // A bound is proved at its own peak only, so no line joins two of them.
  const bounded = points.filter((point) => point.lower_bound_us !== null);
  add("path", { class: "curve blue", d: bounded.map((point) => `M${place(point, "lower_bound_us")}m-9,0h18`).join("") });
  add("polyline", { class: "curve green", points: points.filter((point) => !point.is_beaten).map((point) => place(point)) });
  for (const point of points) {
    const [cx, cy] = place(point);
    add("circle", { class: "mark green", cx, cy, r: 4 }, tip("A plan", point));
    if (point.is_own) add("circle", { class: "ring", cx, cy, r: 8 }, tip("This plan", point));
  }
  if (layered)
    add("path", { class: "mark yellow", d: `M${place(layered)}m0,-7l7,7l-7,7l-7,-7z` }, tip("Every layer", layered));
}

function writeFrontier() {
  const { points, every_layer: layered } = data.frontier;
  const hasSplits = points.some((point) => point.splits);
  const keys = [
    ["● plans found", "green"],
    [`— no plan at that peak${hasSplits ? " with the same splits" : ""} is quicker`, "blue"],
    ["○ this plan", ""],
  ];
  if (layered) keys.push([`◆ every layer checkpointed: ${layered.peak}, ${percent(added(layered.time_us))}`, "yellow"]);
  if (isSteep) keys.push(["Added time is on a square-root scale.", "quiet"]);
  legend("legend", keys);
  const cells = (point) => [
    point.peak + (point.splits ? ", split" : "") + (point.is_own ? " (this plan)" : ""),
    percent(added(point.time_us)),
    point.lower_bound_us === null ? "-" : percent(added(point.lower_bound_us)),
  ];
  const rows = points.map((point) => row("td", cells(point), point.is_own ? { class: "own" } : {}));
  table(byId("points"), ["Peak", "Added time", "At least"], rows);
}

function writeChoices() {
  const stored = (part) => (part ? told(bytes(part.bytes), [part.layers, part.types].filter(Boolean).join(": ")) : "-");
  const cells = ({ name, kept, recomputed, split, added_us: us }) => [
    path(name),
    stored(kept),
    stored(recomputed),
    split ? told(`${split.chunks} chunks`, split.layers) : "-",
    us ? told(`${us < 0 ? "-" : ""}${time(Math.abs(us))}`, percent(us / data.baseline.time_us)) : "-",
  ];
  const rows = data.choices.map((entry) => row("td", cells(entry)));
  table(byId("choices"), ["Module", "Kept", "Recomputed", "Split", "Added time"], rows);
}

function atBothPeaks(entry) {
  const sizes = apart([entry.baseline_bytes, entry.bytes]).map((text) => (text === "0 B" ? "-" : text));
  return [...sizes, entry.bytes ? `${fixed(100 * (entry.bytes / data.peak_bytes), 0)}%` : "-"];
}

function writeModules() {
  const cells = (name, entry) => [
    path(name),
    ...atBothPeaks(entry),
    entry.added_us ? percent(entry.added_us / data.baseline.time_us) : "-",
  ];
  const rows = data.live.flatMap((entry) => [
    row(
      "td",
      cells(entry.name + (entry.layers ? ` (${entry.layers} layers)` : entry.kind === "op type" ? " ops" : ""), entry),
    ),
    ...entry.parts.map((part) => row("td", cells(part.name, part), { class: "part" })),
  ]);
  table(byId("modules"), ["Module", "Baseline", "Plan", "Share", "Added time"], rows);
  const obstacles = data.obstacles.map((entry) => row("td", [entry.what, bytes(entry.bytes), entry.remedy]));
  table(byId("obstacles"), ["What", "Size", "What would help"], obstacles).parentNode.hidden = !obstacles.length;
  const checkpoints = (data.modules ?? []).map((name) => html("li", {}, name));
  fill(byId("checkpoints"), {}, checkpoints).parentNode.hidden = !checkpoints.length;
}

function writeLines() {
  const cells = (line) => [told(line.source, line.largest), ...atBothPeaks(line)];
  const rows = data.lines.slice(0, LINES_SHOWN).map((line) => row("td", cells(line)));
  table(byId("lines"), ["Line, and its largest value", "Baseline", "Plan", "Share"], rows).parentNode.hidden = !rows.length;
}

writeChoices();
writeFrontier();
writeModules();
writeLines();
drawFrontier();
addEventListener("resize", drawFrontier);
