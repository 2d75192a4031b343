// Keeps a page current by fetching it again. Everything else works without this script.
const REFRESH_MS = 2000;
const SLOW_MS = 5000;
const PATIENCE_MS = 40000;
const indicator = document.querySelector("#live");
const outage = document.querySelector("#outage");
const isLive = Boolean(document.querySelector("[data-live]"));
const awaitsRecovery = Boolean(document.querySelector("[data-retry]"));

// Replaces only the nodes that differ, so that a selection elsewhere survives.
function patch(shown, fresh) {
  if (shown.isEqualNode(fresh)) return;
  const children = [...fresh.childNodes];
  const alike = shown.cloneNode().isEqualNode(fresh.cloneNode());
  if (!alike || shown.childNodes.length !== children.length) shown.replaceWith(fresh);
  else [...shown.childNodes].forEach((child, place) => patch(child, children[place]));
}

// Returns a function that finds the same button after an update, by what it does.
function follow(state) {
  const button = document.querySelector(`[data-live] a.button${state}`);
  if (!button) return () => null;
  const part = button.closest("[data-live]").id;
  const buttons = () => [...document.querySelectorAll(`#${part} a.button`)];
  return () => buttons().find((other) => other.href === button.href);
}

// New rows can push a button away from the pointer. Freezing that part of the page could hide an
// incident, so we update everything and then scroll the button back under the pointer.
function update(page) {
  const [aimedAt, focused] = [follow(":hover"), follow(":focus")];
  const top = aimedAt()?.getBoundingClientRect().top;
  for (const part of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(part.id);
    // The server leaves out the parts that are costly to read, unless the version has changed.
    if (fresh) patch(part, fresh);
  }
  focused()?.focus({ preventScroll: true });
  const shift = aimedAt()?.getBoundingClientRect().top - top;
  if (shift) {
    document.body.style.minHeight = `${scrollY + shift + innerHeight}px`;
    scrollBy(0, shift);
  }
}

// Marks the page as out of date, or as current again if the heading is empty.
function report(heading, cause) {
  document.body.classList.toggle("stale", Boolean(heading));
  indicator.textContent = heading ? "Out of date" : "Live";
  outage.hidden = !heading;
  for (const [selector, text] of [["h1", heading], ["p", cause]]) {
    const line = outage.querySelector(selector);
    if (line.textContent !== text) line.textContent = text;
  }
}

async function refresh() {
  const response = await fetch(location.href, {
    headers: { "X-Refresh": document.querySelector("[data-version]")?.dataset.version ?? "1" },
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const error = page.querySelector("#error");
  if (awaitsRecovery && response.status < 500) {
    location.reload();
  } else if (error) {
    report(error.querySelector("h1").textContent, error.querySelector("p").textContent);
  } else if (response.ok && page.querySelector("[data-live]")) {
    report("", "");
    update(page);
  } else {
    report("Something else answered", `Its status was ${response.status}. Reload to see it.`);
  }
}

async function keepFresh() {
  if (!document.hidden) {
    const silent = () => report("No answer", "The dashboard or PostgreSQL does not answer.");
    const slow = setTimeout(silent, SLOW_MS);
    await refresh().catch(silent);
    clearTimeout(slow);
  }
  setTimeout(keepFresh, REFRESH_MS);
}

if (isLive) indicator.textContent = "Live";
if (isLive || awaitsRecovery) setTimeout(keepFresh, REFRESH_MS);

// The browser shows this page until the next one has answered.
const patient = document.querySelector("#patient");
if (patient) addEventListener("load", () => setTimeout(() => location.replace(patient.href)));

// A reload or a copied link must not show the result of a change again.
const address = new URL(location.href);
if (address.searchParams.has("did") || address.searchParams.has("patient")) {
  for (const name of ["did", "changed", "deliveries", "patient"]) address.searchParams.delete(name);
  history.replaceState(null, "", address);
}
