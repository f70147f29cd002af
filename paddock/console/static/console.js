// Every page works without this script. It adds live updates, and submits forms without a page reload.
const offline = document.querySelector("#offline");
const main = () => document.querySelector("main");

// Fetches and parses a page, posting the form if one is given. Returns null if the server is down.
export async function load(url, form, button) {
  try {
    const post = form && { method: "POST", body: new URLSearchParams(new FormData(form, button)) };
    const response = await fetch(url, post);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    offline.hidden = Boolean(page.querySelector("main"));
    return offline.hidden ? { page, response } : null;
  } catch {
    offline.hidden = false;
    return null;
  }
}

// Replaces the regions marked data-live that have changed, and leaves the focus where it was.
export function refresh(page) {
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (!fresh || fresh.innerHTML === region.innerHTML) continue;
    if (region.querySelector(":popover-open")) continue;
    const controls = () => [...region.querySelectorAll("a, button")];
    const focusedHtml = controls().includes(document.activeElement) ? document.activeElement.outerHTML : null;
    region.replaceChildren(...fresh.childNodes);
    controls().find((control) => control.outerHTML === focusedHtml)?.focus({ preventScroll: true });
  }
}

async function poll() {
  while (main().dataset.poll) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * main().dataset.poll));
    if (document.hidden) continue;
    const result = await load(location.href);
    if (!result) continue;
    refresh(result.page);
    main().dataset.poll = result.page.querySelector("main").dataset.poll ?? "20";
  }
}

// Resends a chat message that failed with a transient error, such as a model that is waking up.
function retryLater() {
  const form = document.querySelector("[data-retry]");
  if (form) setTimeout(() => form.isConnected && form.requestSubmit(), 2000);
}

// Blocks double submits. A form with data-swap replaces only that part of the page.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.ariaBusy) return event.preventDefault();
  if (form.method === "post") form.ariaBusy = "true";
  if (!form.dataset.swap) return;
  event.preventDefault();
  const result = await load(form.action, form, event.submitter);
  form.ariaBusy = null;
  if (!result) return;
  const target = result.page.querySelector(form.dataset.swap) ? form.dataset.swap : "main";
  document.querySelector(target).replaceWith(result.page.querySelector(target));
  if (result.response.redirected) history.replaceState(null, "", result.response.url);
  const next = document.querySelector(target).querySelector("[autofocus]");
  next?.focus({ preventScroll: true });
  next?.closest("form").scrollIntoView({ block: "nearest" });
  retryLater();
});
addEventListener("pageshow", () => document.querySelectorAll("form").forEach((form) => (form.ariaBusy = null)));

// Keyboard shortcuts for voting. A key that is held down must not vote on the next pair too.
document.addEventListener("keydown", (event) => {
  if (event.repeat) return;
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea")) return;
  const buttons = [...document.querySelectorAll("[aria-keyshortcuts]")];
  buttons.find((button) => button.ariaKeyShortcuts === event.key)?.click();
});

retryLater();
poll();
