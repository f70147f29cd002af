// Every page works without this script. It keeps pages up to date, and forms from reloading them.
const offline = document.querySelector("#offline");
const main = () => document.querySelector("main");

// Gives the page that the server answers with, or null if there is none.
async function load(address, form, button) {
  try {
    const post = form && { method: "POST", body: new URLSearchParams(new FormData(form, button)) };
    const response = await fetch(address, post);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    offline.hidden = Boolean(page.querySelector("main"));
    return offline.hidden ? { page, response } : null;
  } catch {
    offline.hidden = false;
    return null;
  }
}

// Replaces the regions marked data-live that have changed, and leaves the focus where it was.
function refresh(page) {
  for (const region of document.querySelectorAll("[data-live]")) {
    const fresh = page.getElementById(region.id);
    if (!fresh || fresh.innerHTML === region.innerHTML || region.querySelector(":popover-open")) continue;
    const controls = () => [...region.querySelectorAll("a, button")];
    const focused = controls().includes(document.activeElement) && document.activeElement.outerHTML;
    region.replaceChildren(...fresh.childNodes);
    controls().find((control) => control.outerHTML === focused)?.focus({ preventScroll: true });
  }
}

async function poll() {
  while (main().dataset.poll) {
    await new Promise((wake) => setTimeout(wake, 1000 * main().dataset.poll));
    const answer = !document.hidden && (await load(location.href));
    if (!answer) continue;
    refresh(answer.page);
    main().dataset.poll = answer.page.querySelector("main").dataset.poll ?? "20";
  }
}

function retryLater() {
  const form = document.querySelector("[data-retry]");
  if (form) setTimeout(() => form.isConnected && form.requestSubmit(), 2000);
}

document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.ariaBusy) return event.preventDefault();
  if (form.method === "post") form.ariaBusy = "true";
  if (!form.dataset.swap) return;
  event.preventDefault();
  const answer = await load(form.action, form, event.submitter);
  form.ariaBusy = null;
  if (!answer) return;
  const target = answer.page.querySelector(form.dataset.swap) ? form.dataset.swap : "main";
  document.querySelector(target).replaceWith(answer.page.querySelector(target));
  if (answer.response.redirected) history.replaceState(null, "", answer.response.url);
  const next = document.querySelector(target).querySelector("[autofocus]");
  next?.focus({ preventScroll: true });
  next?.closest("form").scrollIntoView({ block: "nearest" });
  retryLater();
});
addEventListener("pageshow", () => document.querySelectorAll("form").forEach((form) => (form.ariaBusy = null)));

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, textarea")) return;
  const buttons = [...document.querySelectorAll("[aria-keyshortcuts]")];
  buttons.find((button) => button.ariaKeyShortcuts === event.key)?.click();
});

// The submit form: presets fill fields in, and every change asks for a new preview.
const spec = document.querySelector("[data-preview]");
if (spec) {
  let timer, latest;
  const preview = async () => {
    const asked = (latest = load(spec.dataset.preview, spec));
    const answer = await asked;
    if (answer && asked === latest) refresh(answer.page);
  };
  const changed = (preset) => {
    for (const [name, value] of Object.entries(JSON.parse(preset?.dataset.fill ?? "{}"))) {
      const field = spec.elements[name];
      field.type === "checkbox" ? (field.checked = Boolean(value)) : (field.value = value);
    }
    clearTimeout(timer);
    timer = setTimeout(preview, 300);
  };
  spec.addEventListener("click", ({ target }) => target.matches("button[data-fill]") && changed(target));
  spec.addEventListener("input", ({ target }) => {
    if (target.closest(".template")) spec.elements.formatter.value = "custom";
    target.ariaInvalid = null;
    changed(target.selectedOptions?.[0]);
  });
  spec.querySelector("[aria-invalid]")?.focus();
}

retryLater();
poll();
