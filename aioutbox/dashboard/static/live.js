// Keeps a page current by fetching it again. Everything else works without this script.
const REFRESH_MS = 2000;
const indicator = document.querySelector("#live");

let pointedAt = -Infinity;
for (const name of ["pointermove", "pointerdown"]) {
  addEventListener(name, () => (pointedAt = performance.now()));
}

// Replacing a part that someone is aiming at or selecting would take it from under their hand.
function inUse(part) {
  const selection = getSelection();
  const aiming = performance.now() - pointedAt < REFRESH_MS;
  return (
    (aiming && part.querySelector("a:hover, button:hover")) ||
    part.querySelector(":focus-visible") ||
    (!selection.isCollapsed && selection.containsNode(part, true))
  );
}

async function refresh() {
  const response = await fetch(location.href, {
    headers: { "X-Refresh": "1" },
    signal: AbortSignal.timeout(15000),
  });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!response.ok || !page.querySelector("[data-live]")) throw new Error(response.status);
  let state = "Live";
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    if (fresh.isEqualNode(part)) continue;
    if (inUse(part)) state = "Held";
    else part.replaceWith(fresh);
  }
  return state;
}

async function keepFresh() {
  if (!document.hidden) {
    const state = await refresh().catch(() => null);
    document.body.classList.toggle("stale", !state);
    indicator.textContent = state ?? "Out of date: reload to see why";
  }
  setTimeout(keepFresh, REFRESH_MS);
}

if (document.querySelector("[data-live]")) {
  indicator.textContent = "Live";
  setTimeout(keepFresh, REFRESH_MS);
}

// The outcome of an action is news once: a reload or a copied link must not repeat it.
const address = new URL(location.href);
if (address.searchParams.has("did")) {
  for (const name of ["did", "changed"]) address.searchParams.delete(name);
  history.replaceState(null, "", address);
}
