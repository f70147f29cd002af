// Sends forms with data-keep in place, so that a refusal leaves every field as it is, files and passwords too.
import { post, refresh } from "./console.js";

// Shows the page's messages beside this form's fields, and returns the first field that has a problem.
export function showProblems(form, page) {
  refresh(page);
  for (const field of form.querySelectorAll(".field :is(input, select, textarea)")) {
    field.ariaInvalid = field.closest(".field").querySelector(".problem") ? "true" : null;
    if (field.ariaInvalid) field.closest("details")?.setAttribute("open", "");
  }
  return form.querySelector("[aria-invalid]");
}

// Some errors, such as a file that is too large, come before the server has read the form.
function showErrorPage(page) {
  const note = Object.assign(document.createElement("p"), { className: "note bad", role: "alert" });
  note.textContent = page.querySelector("main .empty p").textContent;
  document.querySelector("#form-error").replaceChildren(note);
}

async function send(event) {
  const form = event.target;
  event.preventDefault();
  event.stopPropagation();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  document.querySelector("#form-error").replaceChildren();
  const result = await post(form, event.submitter);
  if (result?.response.redirected) return location.assign(result.response.url);
  form.ariaBusy = null;
  if (!result) return;
  if (result.response.ok) {
    document.querySelector("main").replaceWith(result.page.querySelector("main"));
    scrollTo(0, 0);
  } else if (result.page.querySelector("#form-error")) {
    const field = showProblems(form, result.page);
    field?.focus({ preventScroll: true });
    field?.scrollIntoView({ block: "center" });
  } else showErrorPage(result.page);
}

document.querySelector("[data-keep]")?.addEventListener("submit", send);
