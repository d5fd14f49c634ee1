// Offers the display filter of a finding, a row or a chart to copy, with the command that writes its packets.

const dialog = document.querySelector("dialog");
const joinFilters = (...terms) => terms.filter(Boolean).join(" && ");
const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// Fill in the command below a filter. There is a line for each tap.
function showCommand(box) {
  const filter = quoteForShell(box.querySelector(".filter").textContent);
  box.querySelector(".rewrite").textContent = JSON.parse(dialog.dataset.commands).map((start) => `${start} ${filter}`).join("\n");
}

function offerPackets(title, filter) {
  dialog.querySelector("h3").textContent = title;
  dialog.querySelector(".filter").textContent = filter;
  showCommand(dialog);
  dialog.showModal();
}

// A time below 0 is a chart's margin, or of a frame that is older than the first and is drawn at 0.
function selectTimes(from, to) {
  const toSeconds = (ns) => `${Math.floor(ns / 1e9)}.${String(ns % 1e9).padStart(9, "0")}`;
  const start = from > 0 && `frame.time_relative >= ${toSeconds(Math.ceil(from))}`;
  return joinFilters(start, `frame.time_relative <= ${toSeconds(Math.max(Math.floor(to), 0))}`);
}

async function copy(button) {
  const text = button.previousElementSibling;
  try {
    await navigator.clipboard.writeText(text.textContent);
    button.textContent = "Copied";
  } catch {
    // A page that is served over plain HTTP has no `clipboard`.
    getSelection().selectAllChildren(text);
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.querySelectorAll(".finding:has(.filter)").forEach(showCommand);
document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  else if (target.matches("dialog, .close")) dialog.close();
  else if (target.matches("td .packets")) {
    const [table, row] = [target.closest(".table"), target.closest("tr")];
    const first = `${table.querySelector("th").textContent} ${row.cells[0].textContent}`;
    offerPackets(`${table.querySelector("h2, h3").textContent}: ${first}`, joinFilters(table.dataset.scope, target.dataset.filter));
  }
});
