// Applies the viewer's choices to the page, and handles the events that change them.

function updateViews(root) {
  root.querySelectorAll("table.sortable").forEach(updateTable);
  updateTrialList(root);
}

function showSelectedPanel(select) {
  for (const panel of document.querySelectorAll("[data-arm]")) {
    panel.hidden = panel.dataset.arm !== select.value;
  }
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest("th[data-column]");
  if (heading) {
    const tableId = heading.closest("table").id;
    toggleSort(tableId, heading);
    updateViews(document);
    // The trial table is replaced, which drops the keyboard focus.
    const button = document.getElementById(tableId).rows[0].cells[heading.cellIndex].firstChild;
    button.focus({ preventScroll: true });
  } else if (target.id === "more-trials") {
    shownTrialCount += 4 * TRIALS_PER_STEP;
    updateTrialList(document);
  } else if (target.matches("dialog, dialog button")) {
    target.closest("dialog").close();
  } else if (target.dataset.trial) {
    location.hash = `trial=${target.dataset.trial}`;
  }
});

document.addEventListener("input", ({ target }) => {
  if (target.id === "parameter-arm") showSelectedPanel(target);
  else if (target.closest(".filters")) updateViews(document);
});

document.getElementById("trial-dialog").addEventListener("close", ({ target }) => {
  if (!target.open) history.replaceState(null, "", location.href.split("#")[0]);
});
addEventListener("hashchange", updateTrialDialog);
addEventListener("DOMContentLoaded", updateTrialDialog);

updateViews(document);
