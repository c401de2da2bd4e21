// The page of a PyTorch step. Its tables come ready-made, so they are the terminal's to the letter.

for (const [id, { header, rows }] of Object.entries(data.tables)) {
  const lines = rows.map(({ cells: [name, ...rest], style }) => row("td", [path(name), ...rest], { class: style }));
  table(byId(id), header, lines).parentNode.hidden = !rows.length;
}
for (const cell of byId("comparison").querySelectorAll("tr.fits td")) {
  cell.classList.add({ yes: "green", no: "red" }[cell.textContent] ?? "name");
}
byId("code").textContent = data.code.join("\n");
byId("code").parentNode.hidden = !data.code.length;
const assumed = data.assumptions.map((sentence) => html("li", {}, sentence));
fill(byId("assumptions"), {}, assumed);
byId("axis").textContent = data.axis_note;
