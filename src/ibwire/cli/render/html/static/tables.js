// Sorts and filters each table. Only some rows are shown at a time, so that thousands stay quick.

const byText = new Intl.Collator("en", { numeric: true }).compare;

function sortKey(cell) {
  return "key" in cell.dataset ? Number(cell.dataset.key) : cell.textContent || null;
}

function sortRows(rows, column, sign) {
  const order = (a, b) => (typeof a === "number" ? a - b : byText(a, b));
  // Empty cells come last in either direction.
  return rows
    .map((row) => [sortKey(row.cells[column]), row])
    .sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * order(a, b)))
    .map(([, row]) => row);
}

function setUpTable(card) {
  const body = card.querySelector("tbody");
  const headings = [...card.querySelectorAll("th")];
  const [filter, tally, more] = ["input", "output", ".more"].map((part) => card.querySelector(part));
  let rows = [...body.rows];
  let limit = Number(card.dataset.folded);
  const texts = new Map(rows.map((row) => [row, [...row.cells].slice(0, headings.length).map((cell) => cell.textContent).join(" ").toLowerCase()]));

  function show() {
    const words = (filter?.value ?? "").toLowerCase().split(/\s+/);
    const matches = rows.filter((row) => words.every((word) => texts.get(row).includes(word)));
    const shown = matches.slice(0, limit);
    for (const row of shown) row.hidden = false;
    body.replaceChildren(...shown);
    more.hidden = shown.length === matches.length;
    if (tally) tally.value = shown.length < rows.length ? `${shown.length} of ${matches.length.toLocaleString("en")}` : "";
  }

  headings.forEach((heading, column) =>
    heading.addEventListener("click", () => {
      // Numbers sort largest first on the first click.
      const isNumeric = rows.some((row) => "key" in row.cells[column].dataset);
      const descending = heading.ariaSort ? heading.ariaSort === "ascending" : isNumeric;
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = descending ? "descending" : "ascending";
      rows = sortRows(rows, column, descending ? -1 : 1);
      show();
    }),
  );
  filter?.addEventListener("input", show);
  more.addEventListener("click", () => {
    limit *= 4;
    show();
  });
  show();
}

document.querySelectorAll(".table").forEach(setUpTable);
