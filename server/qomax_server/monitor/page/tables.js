// Sorts and filters the tables that the server renders.

const textCollator = new Intl.Collator("en", { numeric: true });
const sortByTableId = new Map();

// Returns a number for numeric text, null for no value, and other text as it is.
function parseSortKey(text) {
  if (!text?.trim() || text === "None") return null;
  return Number.isNaN(Number(text)) ? text : Number(text);
}

// Missing values are last in both directions.
function compareKeys(left, right, direction) {
  if (left == null || right == null) return (left == null) - (right == null);
  if (typeof left === "number" && typeof right === "number") return direction * (left - right);
  return direction * textCollator.compare(left, right);
}

// A first click sorts in the heading's own direction, a second reverses, and a third resets.
function toggleSort(tableId, heading) {
  const { column, firstDirection } = heading.dataset;
  const sort = sortByTableId.get(tableId);
  if (sort?.column !== column) sortByTableId.set(tableId, { column, direction: +firstDirection });
  else if (sort.direction === +firstDirection) sort.direction *= -1;
  else sortByTableId.delete(tableId);
}

function markSortedHeading(table) {
  const sort = sortByTableId.get(table.id);
  for (const heading of table.querySelectorAll("th")) {
    const order = sort?.direction > 0 ? "ascending" : "descending";
    heading.ariaSort = sort && heading.dataset.column === sort.column ? order : null;
  }
}

const splitFilterWords = (text) => text.toLowerCase().split(/\s+/).filter(Boolean);

function updateTable(table) {
  const sort = sortByTableId.get(table.id);
  const words = splitFilterWords(document.getElementById(`${table.id}-filter`)?.value ?? "");
  const heading = sort && table.querySelector(`th[data-column="${sort.column}"]`);
  const entries = [...table.tBodies[0].rows].map((row, index) => {
    row.dataset.index ??= index;
    const cell = heading && row.cells[heading.cellIndex];
    const text = `${row.cells[0].title} ${row.cells[0].textContent}`.toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
    return { row, key: parseSortKey(cell?.dataset.sort ?? cell?.textContent.trim()) };
  });
  entries.sort(
    (left, right) =>
      compareKeys(left.key, right.key, sort?.direction) ||
      left.row.dataset.index - right.row.dataset.index,
  );
  table.tBodies[0].replaceChildren(...entries.map((entry) => entry.row));
  markSortedHeading(table);
}
