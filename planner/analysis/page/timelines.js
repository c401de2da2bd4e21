// Memory over time: a chart for each run, and one panel that lists what is live at the chosen step.

const LISTED = 7;
const panel = byId("live");
const panelHome = panel.parentNode;
const isStacked = matchMedia("(max-width: 860px)"); // as in the style sheet
const opened = new Set(); // the titles of the lists that show all their rows

class Timeline {
  constructor(run, index) {
    Object.assign(this, run);
    this.colour = index === data.runs.length - 1 ? (data.fits ? "green" : "red") : index ? "quiet" : "yellow";
    this.label = `${run.title}: peak ${data.peaks[index]}`;
    this.peakText = data.peaks[index];
    this.isRerun = new Set(run.reruns);
    this.edges = [0];
    for (const op of run.steps) this.edges.push(this.edges.at(-1) + (data.axis === "steps" ? 1 : data.ops[op][2]));
    this.peakStep = this.step = run.live.indexOf(largest(run.live));
    const finder = button("Find the peak", () => this.pin(this.peakStep));
    this.frame = html("div", {});
    const heading = html("div", { class: "heading" }, html("h3", { class: this.colour }, this.label), finder);
    byId("timelines").append(heading, this.frame);
  }

  draw(across, up) {
    const hadFocus = this.frame.contains(document.activeElement);
    this.frame.replaceChildren();
    const { root, add, x, y } = chart(this.frame, data.runs.length > 2 ? 170 : 215, this.label, across, up);
    this.columns = this.edges.map((edge) => Math.round(x(edge)));
    // A pixel stands for the fullest of its steps, so that no peak is lost and the path stays short.
    this.fullest = new Map();
    this.live.forEach((live, step) => {
      const last = Math.max(this.columns[step], (this.columns[step + 1] ?? 0) - 1);
      for (let column = this.columns[step]; column <= last; column++) {
        if (!(this.live[this.fullest.get(column)] >= live)) this.fullest.set(column, step);
      }
    });
    const outline = [...this.fullest].map(([column, step]) => `V${y(this.live[step]).toFixed(1)}H${column + 1}`);
    add("path", { class: "area", d: `M${x(0)},${y(0)}${outline.join("")}V${y(0)}Z` });
    const spans = this.reruns.map(
      (step) => `M${x(this.edges[step]).toFixed(2)},${y(0) + 6}H${x(this.edges[step + 1]).toFixed(2)}`,
    );
    add("path", { class: "reruns", d: spans.join("") });
    this.drawGuides(add, x, y, across, up);
    this.cursor = add("line", { class: "cursor", y1: y(up.top), y2: y(0), visibility: "hidden" });
    fill(root, { class: this.colour, tabindex: 0 }, []);
    root.addEventListener("pointermove", (event) => {
      active = this;
      if (!chosen.isPinned) this.show(this.stepAt(event));
    });
    root.addEventListener("click", (event) => this.pin(this.stepAt(event)));
    root.addEventListener("focus", () => (active = this));
    root.addEventListener("pointerleave", () => {
      if (document.activeElement !== root) active = null;
      if (chosen.isHeld && !chosen.isPinned) chosen.timeline.show(chosen.step);
    });
    if (hadFocus) this.focus();
  }

  drawGuides(add, x, y, across, up) {
    if (this.turn < this.steps.length) {
      const turn = this.columns[this.turn];
      add("line", { class: "turn", x1: turn, x2: turn, y1: y(up.top), y2: y(0) });
      add("text", { class: "guide", x: turn + 5, y: y(up.top) - 4 }, "backward");
    }
    if (data.budget_bytes !== null && data.budget_bytes <= up.top) {
      const level = y(data.budget_bytes);
      add("line", { class: "limit", x1: x(0), x2: x(across.top), y1: level, y2: level });
      add("text", { class: "guide", x: x(across.top), y: level - 5, "text-anchor": "end" }, "budget");
    }
  }

  focus() {
    this.frame.firstChild.focus({ preventScroll: true });
  }

  stepAt(event) {
    const column = Math.round(event.clientX - event.currentTarget.getBoundingClientRect().left);
    return this.fullest.get(Math.min(Math.max(column, this.columns[0]), this.columns.at(-1)));
  }

  press(event) {
    const step = { ArrowLeft: this.step - 1, ArrowRight: this.step + 1, p: this.peakStep, P: this.peakStep }[event.key];
    if (step === undefined) return;
    event.preventDefault();
    choose(this, Math.min(Math.max(step, 0), this.steps.length), chosen.isPinned);
  }

  // On a narrow page the panel moves under this chart, which stays where it was on the screen.
  pin(step) {
    const top = () => this.frame.getBoundingClientRect().top;
    const before = top();
    choose(this, step, true);
    placePanel();
    scrollBy(0, top() - before);
    const { top: panelTop, bottom } = panel.getBoundingClientRect();
    if (isStacked.matches) scrollBy(0, Math.max(0, Math.min(bottom - innerHeight, panelTop - innerHeight / 3)));
    else if (panelTop < 0 || panelTop > innerHeight / 2) panel.scrollIntoView({ block: "nearest" });
  }

  moveCursor() {
    for (const { cursor } of timelines)
      cursor.setAttribute("visibility", cursor === this.cursor ? "visible" : "hidden");
    const middle = (this.columns[this.step] + (this.columns[this.step + 1] ?? this.columns[this.step]) + 1) / 2;
    fill(this.cursor, { x1: middle, x2: middle }, []);
  }

  describe(step) {
    if (step === this.steps.length) return "the end of the step";
    const [name, scope, , source] = data.ops[this.steps[step]];
    if (this.update !== null && step >= this.update) return `In ${name}`;
    const phase = this.isRerun.has(step) ? "Recomputing" : step < this.turn ? "Forward:" : "Backward:";
    return `${phase} ${name}${scope && ` in ${scope}`}${source && `, at ${source}`}`;
  }

  show(step) {
    this.step = step;
    shown = this;
    this.moveCursor();
    const live = this.copies
      .filter(([, first, last]) => first <= step && step <= last)
      .map(([id]) => data.storages[id]);
    const restBytes = this.live[step] - total(live);
    const rest = restBytes > 0 ? [[this.rest, restBytes]] : [];
    const held = new Map(rest);
    for (const [, size, id] of live) held.set(data.holders[id], (held.get(data.holders[id]) ?? 0) + size);
    const level = step === this.peakStep ? this.peakText : apart([this.live[step], this.live[this.peakStep]])[0];
    const heading = html("h3", { class: this.colour }, `${this.title}: ${level} live`);
    const focused = panel.contains(document.activeElement) ? document.activeElement.name : null;
    panel.replaceChildren(
      html("div", { class: "heading" }, heading, chosen.isPinned ? button("Unpin", unpin) : ""),
      html("p", {}, this.describe(step)),
      sizeTable("Held by", [...held]),
      sizeTable("Largest values", [...live, ...rest]),
    );
    if (focused === null) return;
    const twin = [...panel.querySelectorAll("button")].find(({ name }) => name === focused);
    twin ? twin.focus({ preventScroll: true }) : this.focus();
  }
}

// A pinned step ignores the pointer. One that a key chose gives way to it, and comes back when the pointer leaves.
function choose(timeline, step, isPinned) {
  chosen = { timeline, step, isPinned, isHeld: true };
  active = timeline;
  timeline.show(step);
}

function unpin() {
  chosen = {};
  shown.show(shown.step);
}

function press(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") unpin();
  else (active ?? shown).press(event);
}

const total = (entries) => entries.reduce((sum, entry) => sum + entry[1], 0);

// The button keeps its place above the rows that it opens, so that it keeps the focus and can close them again.
function sizeTable(title, entries) {
  entries.sort((a, b) => b[1] - a[1]);
  const rows = (some) => some.map(([name, size, , source]) => row("td", [told(path(name), source), bytes(size)]));
  const node = table(html("table", {}), [title, ""], rows(entries.slice(0, LISTED)));
  const rest = entries.slice(LISTED);
  if (!rest.length) return node;
  const toggle = button("", () => {
    if (!opened.delete(title)) opened.add(title);
    refresh();
  });
  toggle.name = title;
  const more = node.appendChild(row("td", [toggle, bytes(total(rest))]));
  function refresh() {
    const isOpen = opened.has(title);
    toggle.textContent = isOpen ? `Hide these ${rest.length}` : `${rest.length} more`;
    toggle.setAttribute("aria-expanded", isOpen);
    while (more.nextSibling) more.nextSibling.remove();
    if (isOpen) fill(node, {}, rows(rest));
  }
  refresh();
  return node;
}

function placePanel() {
  const focused = document.activeElement;
  if (isStacked.matches) shown.frame.nextSibling === panel || shown.frame.after(panel);
  else if (panel.parentNode !== panelHome) panelHome.append(panel);
  if (panel.contains(focused)) focused.focus({ preventScroll: true });
}

function drawTimelines() {
  const ends = timelines.map((timeline) => timeline.edges.at(-1) || 1);
  const across = {
    time: { top: largest(ends), base: 1000, spell: time },
    steps: { top: largest(ends), base: 1000, spell: (step) => `step ${Math.round(step)}` },
    share: { top: largest(ends), base: 1000, spell: (share) => `${Math.round(share)}%` },
  }[data.axis];
  // Several charts are compared on a scale of their own, since the first one's would flatten them.
  const tops = timelines.map(({ live }) => Math.max(1, largest(live)));
  const shared = largest(tops.length > 2 ? [...tops.slice(1), Math.min(tops[0], data.budget_bytes)] : tops);
  timelines.forEach((timeline, index) =>
    timeline.draw(across, { top: Math.max(shared, tops[index]), base: 1024, spell: bytes }),
  );
  shown.moveCursor();
  placePanel();
}

const timelines = data.runs.map((run, index) => new Timeline(run, index));
let shown = timelines.at(-1);
let active = null; // the chart that is pointed at or has the focus, where keys act
let chosen = {};
if (timelines.some(({ reruns }) => reruns.length)) legend("guides", [["▬ recomputing", "blue"]]);
drawTimelines();
shown.show(shown.step);
addEventListener("resize", drawTimelines);
addEventListener("keydown", press);
