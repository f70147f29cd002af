// The submit form: presets fill in fields, every change requests a new preview, and the Hub is asked for the repo.
import { post } from "./console.js";
import { showProblems } from "./forms.js";

const form = document.querySelector("[data-preview]");
const HUB_FIELDS = ["model_repo", "revision", "hf_auth_token"];

// Posts the form once typing has paused. An answer is dropped if the form has changed or been sent since.
function debounced(url, delay, show) {
  let timer;
  const cancel = () => (timer = clearTimeout(timer));
  form.addEventListener("submit", cancel);
  return () => {
    cancel();
    const mine = (timer = setTimeout(async () => {
      const result = await post(form, null, url);
      if (result && mine === timer) show(result);
    }, delay));
  };
}

const preview = debounced(form.dataset.preview, 300, ({ page, response }) => {
  // The reason for a refusal stays until the form is sent again.
  if (response.ok) page.querySelectorAll("#form-error, #anyway").forEach((region) => region.remove());
  showProblems(form, page);
});

// Apart from the preview, which must not wait for a slow Hub.
const hubStatus = document.querySelector("#hub-status");
const hubUrl = new URL(form.dataset.preview, location);
hubUrl.searchParams.set("ask_hub", "true");
const askHub = debounced(hubUrl, 800, ({ page }) => {
  hubStatus.replaceChildren(...(page.querySelector("#hub-status")?.childNodes ?? []));
});

function fill(preset) {
  for (const [name, value] of Object.entries(JSON.parse(preset?.dataset.fill ?? "{}"))) {
    const field = form.elements[name];
    if (field.type === "checkbox") field.checked = Boolean(value);
    else field.value = value;
  }
  preview();
}

// Choosing "Custom" again, after a look at a preset, brings the edited templates back.
function rememberTemplates() {
  const fields = [...form.querySelectorAll(".template input")];
  const values = fields.map((field) => [field.name, field.type === "checkbox" ? field.checked : field.value]);
  form.elements.formatter.value = "custom";
  form.elements.formatter.selectedOptions[0].dataset.fill = JSON.stringify(Object.fromEntries(values));
}

form.addEventListener("click", ({ target }) => {
  if (target.matches("button[data-fill]")) fill(target);
});
form.addEventListener("input", ({ target }) => {
  if (target.closest(".template")) rememberTemplates();
  if (HUB_FIELDS.includes(target.name)) {
    hubStatus.replaceChildren();
    askHub();
  }
  fill(target.selectedOptions?.[0]);
});
if (form.elements.formatter.value === "custom") rememberTemplates();
if (form.elements.model_repo.value) askHub();
