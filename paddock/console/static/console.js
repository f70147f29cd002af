// Every page works without this script. It adds live updates and keyboard shortcuts.
const offline = document.querySelector("#offline");
const main = () => document.querySelector("main");

// Fetches and parses a page. Returns null if the server is down.
export async function load(url, body) {
  try {
    const response = await fetch(url, body && { method: "POST", body });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    offline.hidden = Boolean(page.querySelector("main"));
    return offline.hidden ? { page, response } : null;
  } catch {
    offline.hidden = false;
    return null;
  }
}

// Signing in or out in another tab changes the CSRF token, so a refused post is sent again with the new one.
export async function post(form, button, url = button?.getAttribute("formaction") ?? form.action) {
  const data = new FormData(form, button);
  data.set("in_place", "true");
  const body = form.enctype === "multipart/form-data" ? data : new URLSearchParams(data);
  const result = await load(url, body);
  if (result?.response.status !== 403) return result;
  const token = (await load("/sign-in"))?.page.querySelector('[name="csrf"]')?.value;
  if (!token || token === body.get("csrf")) return result;
  document.getElementsByName("csrf").forEach((field) => (field.value = token));
  body.set("csrf", token);
  return load(url, body);
}

// Replaces the regions marked data-live that have changed, and keeps the focus and what is unfolded.
export function refresh(page) {
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (!fresh || region.querySelector(":popover-open")) continue;
    const folds = region.querySelectorAll("details");
    fresh.querySelectorAll("details").forEach((fold, index) => (fold.open = (folds[index] ?? fold).open));
    if (fresh.innerHTML === region.innerHTML) continue;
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

// Blocks double submits, except of forms that another script sends.
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (event.defaultPrevented || form.matches("[data-keep]")) return;
  if (form.ariaBusy) event.preventDefault();
  else if (form.method === "post") form.ariaBusy = "true";
});
addEventListener("pageshow", () => document.querySelectorAll("form").forEach((form) => (form.ariaBusy = null)));

// A file that is too large is refused by its field, since the server would refuse the whole form.
document.addEventListener("change", ({ target }) => {
  const limit = target.dataset.maxMegabytes;
  if (!limit) return;
  const isTooLarge = target.files[0]?.size > 1e6 * limit;
  target.setCustomValidity(isTooLarge ? `This file is larger than ${limit} MB. Choose a smaller one.` : "");
  if (isTooLarge) target.reportValidity();
});

// Keyboard shortcuts for voting. A key that is held down must not vote on the next pair too.
document.addEventListener("keydown", (event) => {
  if (event.repeat) return;
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea")) return;
  const buttons = [...document.querySelectorAll("[aria-keyshortcuts]")];
  buttons.find((button) => button.ariaKeyShortcuts === event.key)?.click();
});

poll();
