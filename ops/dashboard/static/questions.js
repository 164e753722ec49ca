// The question form: the checked radio button is the answer, and Enter in a field never submits.

/** Returns, for each question, the index of the checked choice or the free-text answer. */
export function readAnswers(form) {
  return [...form.querySelectorAll("[data-question]")].map((question) => {
    const choice = question.querySelector(":checked:not([data-custom])");
    return choice ? Number(choice.value) : (question.querySelector("[type=text]")?.value.trim() ?? "");
  });
}

document.addEventListener("input", ({ target }) => {
  if (!target.matches("[data-question] [type=text]")) return;
  const customChoice = target.closest("[data-question]").querySelector("[data-custom]");
  if (customChoice) customChoice.checked = true;
});

// Implicit submission would send the preselected recommendations of questions that the user has not read.
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.isComposing || !event.target.matches("[data-question] input")) return;
  event.preventDefault();
  const { form } = event.target;
  const questions = [...form.querySelectorAll("[data-question]")];
  const nextQuestion = questions[questions.indexOf(event.target.closest("[data-question]")) + 1];
  const field = nextQuestion?.querySelector(":checked") ?? nextQuestion?.querySelector("input");
  (field ?? form.querySelector("button[value=answer]")).focus();
});
