// Renders the trial list and the view of one trial, from the JSON that the page embeds.
//
// User-supplied text enters the document only as text nodes.

const TRIALS_PER_STEP = 50;
const COMPARISON_PATTERN = /^(.+?)(<=|>=|<|>|=)(.+)$/;
const COMPARATORS = {
  "<": (order) => order < 0,
  "<=": (order) => order <= 0,
  ">": (order) => order > 0,
  ">=": (order) => order >= 0,
  "=": (order) => order === 0,
};

let trialsJson;
let trials = [];
let shownTrialCount = TRIALS_PER_STEP;

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

const createArmLabel = (trial) =>
  createElement("span", { className: `arm ${trial.colorClass}` }, createElement("bdi", {}, trial.arm));
const createStateBadge = (trial) =>
  createElement("span", { className: `badge ${trial.state}` }, trial.state);
const findField = (fields, name) => fields.find((field) => field[0] === name)?.[1];
const formatNumber = (value) => value?.toLocaleString("en", { maximumSignificantDigits: 4 }) ?? "";
const formatSeconds = (seconds) => (seconds === null ? "" : `${formatNumber(Math.round(seconds * 1000) / 1000)} s`);
const roundFloatText = (text) =>
  /^-?\d{1,4}\.\d{7,}(e[-+]\d+)?$/.test(text) ? String(+Number(text).toPrecision(4)) : text;
const formatFields = (fields) =>
  fields.map(([name, text]) => `${name}=${roundFloatText(text)}`).join(", ");

// A word such as "reward<0.1" or "kernel=rbf" compares a value. Any other is searched for.
function matchesWord(trial, word) {
  const { reward, cost, seconds, number, seed, arm, state, worker } = trial;
  const fields = [...trial.params, ...trial.metadata];
  const values = [...Object.entries({ reward, cost, seconds, number, seed, arm, state, worker }), ...fields];
  const [, name, operator, operand] = word.match(COMPARISON_PATTERN) ?? [];
  const candidates = values.filter(([key]) => key.toLowerCase() === name);
  if (candidates.length) {
    const limit = parseSortKey(operand);
    return candidates.some(([, value]) => {
      const key = parseSortKey(String(value ?? "").toLowerCase());
      return typeof key === typeof limit && COMPARATORS[operator](compareKeys(key, limit, 1));
    });
  }
  const texts = [trial.id, arm, state, worker, trial.reason, ...fields.flat()];
  return texts.some((text) => text.toLowerCase().includes(word));
}

function listTrialColumns(rows, bestDirection) {
  const createColumn = (title, className, firstDirection, getKey, render) => ({
    id: title, title, className, firstDirection, getKey, render,
  });
  const createTextColumn = (title, getText) =>
    createColumn(title, "text-cell", 1, (trial) => getText(trial) || null, getText);
  const names = [...new Set(rows.flatMap((trial) => trial.params.map(([name]) => name)))];
  const parameterColumns = names.map((name) => ({
    ...createColumn(
      name, "parameter-cell", 1,
      (trial) => parseSortKey(findField(trial.params, name)),
      (trial) => roundFloatText(findField(trial.params, name) ?? ""),
    ),
    id: `params.${name}`,
  }));
  // Arms with different parameters would leave most cells of separate columns empty.
  const hasOwnColumns =
    rows.every((trial) => trial.arm === rows[0].arm) ||
    rows.every((trial) => trial.params.length === names.length);
  const optionalColumns = [
    createColumn("Cost", "numeric", -1, (trial) => trial.cost, (trial) => formatNumber(trial.cost)),
    ...(hasOwnColumns ? parameterColumns : [createTextColumn("Parameters", (trial) => formatFields(trial.params))]),
    createTextColumn("Worker", (trial) => trial.worker),
    createTextColumn("Reason", (trial) => trial.reason),
  ];
  return [
    createColumn("Trial", "", 1, getTrialPosition, (trial) =>
      createElement("a", { href: `#trial=${trial.number}` }, trial.number)),
    createColumn("Reward", "numeric", bestDirection, (trial) => trial.reward, (trial) => trial.rewardText),
    createColumn("Arm", "name-cell", 1, (trial) => trial.arm, createArmLabel),
    createColumn("State", "", 1, (trial) => trial.state, createStateBadge),
    createColumn("Time", "numeric", -1, (trial) => trial.seconds, (trial) => formatSeconds(trial.seconds)),
    ...optionalColumns.filter((column) => rows.some((trial) => column.getKey(trial) !== null)),
  ];
}

// Imported trials have the highest numbers, but precede the study's own.
const getTrialPosition = (trial) => trial.number - (trial.isImported ? 2 ** 50 : 0);

function renderTrialTable(rows, bestDirection) {
  const columns = listTrialColumns(rows, bestDirection);
  const sort = sortByTableId.get("trial-table");
  const getKey = columns.find((column) => column.id === sort?.column)?.getKey ?? (() => null);
  const sortedRows = rows.toSorted(
    (left, right) =>
      compareKeys(getKey(left), getKey(right), sort?.direction) ||
      getTrialPosition(right) - getTrialPosition(left),
  );
  const headings = columns.map(({ id, title, className, firstDirection }) => {
    const heading = createElement("th", { className }, createElement("button", {}, title));
    Object.assign(heading.dataset, { column: id, firstDirection });
    return heading;
  });
  const rowElements = sortedRows.slice(0, shownTrialCount).map((trial) =>
    createElement("tr", {}, ...columns.map(({ className, render }) => createElement("td", { className }, render(trial)))),
  );
  const table = createElement(
    "table", { id: "trial-table" },
    createElement("thead", {}, createElement("tr", {}, ...headings)),
    createElement("tbody", {}, ...rowElements),
  );
  markSortedHeading(table);
  return table;
}

// `root` is the document, or a fetched copy that is about to be patched into it.
function updateTrialList(root) {
  const data = root.getElementById("trial-data");
  if (!data) return;
  if (data.textContent !== trialsJson) {
    trialsJson = data.textContent;
    trials = JSON.parse(trialsJson);
  }
  const [text, arm, state] = ["filter", "arm", "state"].map(
    (name) => document.getElementById(`trial-${name}`)?.value ?? "",
  );
  for (const [name, selected] of Object.entries({ arm, state })) {
    const values = [...new Set([...trials.map((trial) => trial[name]), selected])].filter(Boolean);
    const select = root.getElementById(`trial-${name}`);
    const options = values.sort(textCollator.compare).map((value) => new Option(value, value));
    select.replaceChildren(select.options[0], ...options);
    select.value = selected;
  }
  const words = splitFilterWords(text.replace(/\s*([<>=]+)\s*/g, "$1"));
  const rows = trials.filter(
    (trial) =>
      (!arm || trial.arm === arm) &&
      (!state || trial.state === state) &&
      words.every((word) => matchesWord(trial, word)),
  );
  root.getElementById("trial-rows").replaceChildren(renderTrialTable(rows, +data.dataset.bestDirection));
  const shownCount = Math.min(rows.length, shownTrialCount);
  root.getElementById("trial-count").textContent = rows.length
    ? `${shownCount.toLocaleString("en")} of ${rows.length.toLocaleString("en")}`
    : `No trial ${trials.length ? "matches" : "yet"}.`;
  root.getElementById("more-trials").hidden = shownCount === rows.length;
}

function renderTrial(trial) {
  const createFieldList = (fields) =>
    createElement("dl", {}, ...fields.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]));
  const properties = Object.entries({
    arm: createArmLabel(trial),
    state: createStateBadge(trial),
    reward: trial.reward,
    reason: trial.reason,
    cost: trial.cost,
    time: formatSeconds(trial.seconds),
    started: trial.started ? new Date(trial.started * 1000).toLocaleString() : null,
    worker: trial.worker,
    seed: trial.seed,
    id: trial.id,
    "imported from": trial.sourceId,
  });
  const groups = Object.entries({ Parameters: trial.params, Metadata: trial.metadata });
  const truncationNote = "Some of this trial's text may be omitted, to limit the size. qomax export has all of it.";
  return [
    createFieldList(properties.filter(([, value]) => value !== null && value !== "")),
    ...groups.flatMap(([title, fields]) => fields.length ? [createElement("h3", {}, title), createFieldList(fields)] : []),
    ...(trial.isTruncated ? [createElement("p", { className: "note" }, truncationNote)] : []),
  ];
}

// refresh.js replaces this with a request, which reaches every trial.
let loadTrial = async (number) => {
  const trial = trials.find((candidate) => candidate.number === number);
  if (!trial) throw new Error("This report does not include that trial.");
  return trial;
};

async function updateTrialDialog() {
  const dialog = document.getElementById("trial-dialog");
  const hash = location.hash;
  const number = hash.match(/^#trial=(\d+)$/)?.[1];
  if (!number || !document.getElementById("trials")) return dialog.close();
  const content = await loadTrial(Number(number)).then(renderTrial, (error) => [error.message]);
  if (location.hash !== hash) return;
  dialog.querySelector("h2").textContent = `Trial ${number}`;
  dialog.querySelector("article").replaceChildren(...content);
  if (!dialog.open) dialog.showModal();
}
