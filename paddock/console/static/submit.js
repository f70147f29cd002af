// The submit form: presets fill in fields, and every change requests a new preview.
import { load, refresh } from "./console.js";

const spec = document.querySelector("[data-preview]");
if (spec) {
  let timer, latest;
  const preview = async () => {
    const request = load(spec.dataset.preview, spec);
    latest = request;
    const result = await request;
    if (result && request === latest) refresh(result.page);
  };
  const changed = (preset) => {
    for (const [name, value] of Object.entries(JSON.parse(preset?.dataset.fill ?? "{}"))) {
      const field = spec.elements[name];
      if (field.type === "checkbox") field.checked = Boolean(value);
      else field.value = value;
    }
    clearTimeout(timer);
    timer = setTimeout(preview, 300);
  };
  spec.addEventListener("click", ({ target }) => {
    if (target.matches("button[data-fill]")) changed(target);
  });
  spec.addEventListener("input", ({ target }) => {
    if (target.closest(".template")) spec.elements.formatter.value = "custom";
    target.ariaInvalid = null;
    changed(target.selectedOptions?.[0]);
  });
  spec.querySelector("[aria-invalid]")?.focus();
}
