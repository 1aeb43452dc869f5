// Polls the current URL and patches the DOM with the changes.
//
// The token is kept in sessionStorage, because a cookie would also be sent to the host's other
// ports. A new tab gets it from the open tabs of the same origin.

const POLL_INTERVAL_MS = 2000;
const PENDING_PART_POLL_INTERVAL_MS = 100;
const SEARCH_DELAY_MS = 150;
const REQUEST_TIMEOUT_MS = 15000;
const TOKEN_STORAGE_KEY = "qomax-token";

const tokenChannel = new BroadcastChannel(TOKEN_STORAGE_KEY);
let pollTimer;

// Keeps the existing nodes, which preserves the focus, scroll positions and input values.
function patchNode(currentNode, newNode) {
  if (currentNode.isEqualNode(newNode)) return;
  const isSameElement = currentNode.nodeName === newNode.nodeName && currentNode.id === newNode.id;
  if (!isSameElement || !currentNode.attributes) return currentNode.replaceWith(newNode);
  if (currentNode.open) newNode.open = true;
  for (const name of currentNode.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) currentNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (currentNode.getAttribute(name) !== value) currentNode.setAttribute(name, value);
  }
  const selectedValue = newNode.nodeName === "SELECT" ? newNode.value : null;
  const currentChildren = [...currentNode.childNodes];
  const newChildren = [...newNode.childNodes];
  newChildren.forEach((child, index) => {
    if (currentChildren[index]) patchNode(currentChildren[index], child);
    else currentNode.append(child);
  });
  currentChildren.slice(newChildren.length).forEach((child) => child.remove());
  if (selectedValue !== null) currentNode.value = selectedValue;
}

function fetchWithToken(url) {
  const token = sessionStorage.getItem(TOKEN_STORAGE_KEY);
  return fetch(url, {
    headers: { Accept: "text/html", ...(token && { Authorization: `Bearer ${token}` }) },
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
}

async function refreshPage() {
  const query = location.search;
  const response = await fetchWithToken(location.href);
  // The page of a corrupt study has the status 500, and is displayed.
  if (response.status > 500) throw new Error(response.statusText);
  const newDocument = new DOMParser().parseFromString(await response.text(), "text/html");
  if (query !== location.search) return;
  const wasTokenRequired = getTokenInput();
  updateViews(newDocument);
  patchNode(document.querySelector("main"), newDocument.querySelector("main"));
  document.title = newDocument.title;
  if (response.status === 401) sessionStorage.removeItem(TOKEN_STORAGE_KEY);
  else if (wasTokenRequired) updateTrialDialog();
}

loadTrial = async (number) => {
  const name = new URLSearchParams(location.search).get("name");
  const response = await fetchWithToken(`trial?${new URLSearchParams({ name, number })}`);
  if (response.ok) return response.json();
  throw new Error(response.status === 404 ? "The study has no such trial." : response.statusText);
};

const getPollInterval = () =>
  document.querySelector(".pending") ? PENDING_PART_POLL_INTERVAL_MS : POLL_INTERVAL_MS;
const getTokenInput = () => document.querySelector("#token");
const isTokenMissing = () => getTokenInput() && !sessionStorage.getItem(TOKEN_STORAGE_KEY);

function setConnectionState(state) {
  document.body.dataset.state = isTokenMissing() ? "unauthenticated" : state;
  if (isTokenMissing()) getTokenInput().focus();
}

async function pollServer() {
  if (!document.hidden && !isTokenMissing()) {
    setConnectionState(await refreshPage().then(() => "connected", () => "disconnected"));
  }
  schedulePoll(getPollInterval());
}

function schedulePoll(delayMs) {
  clearTimeout(pollTimer);
  pollTimer = setTimeout(pollServer, delayMs);
}

function useToken(token) {
  sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
  schedulePoll(0);
}

// A message is a token, or null to request one.
tokenChannel.addEventListener("message", ({ data: token }) => {
  const ownToken = sessionStorage.getItem(TOKEN_STORAGE_KEY);
  if (token && !ownToken) useToken(token);
  else if (!token && ownToken) tokenChannel.postMessage(ownToken);
});

document.addEventListener("visibilitychange", () => schedulePoll(0));
document.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target.id === "trial-lookup") {
    location.hash = `trial=${parseInt(event.target.elements[0].value)}`;
  } else if (getTokenInput()) {
    useToken(getTokenInput().value.trim());
    getTokenInput().value = "";
  }
});

// A control with a name sets that query parameter.
document.addEventListener("input", ({ target }) => {
  if (!target.name) return;
  const url = new URL(location.href);
  url.searchParams.set(target.name, target.value);
  url.searchParams.delete("page");
  history.replaceState(null, "", url);
  schedulePoll(SEARCH_DELAY_MS);
});

if (isTokenMissing()) tokenChannel.postMessage(null);
setConnectionState(getTokenInput() ? "authenticating" : "connected");
schedulePoll(getTokenInput() ? 0 : getPollInterval());
