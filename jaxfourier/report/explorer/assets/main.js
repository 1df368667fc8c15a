// Connects the choice of a model and the tabs to the views. Only the visible view is drawn.
//
// A view's `open(model)` fills its controls, or returns why it has nothing to show. Its `update()`
// draws what the controls ask for.

const VIEWS = { waves: wavesView, spectra: spectraView, heads: headsView, neurons: neuronsView, training: trainingView };
const INDEX = JSON.parse(element("index").textContent);
const ARMS = [...new Set(INDEX.map(entry => entry.arm))];
let currentModel, currentView = "waves";

function showModel() {
  const runs = INDEX.filter(entry => entry.arm === ARMS[chosen("arm")]);
  fill("seed", runs[0].seed === null ? [] : runs.map(run => `${run.seed}`));
  const model = currentModel = readModel(INDEX.indexOf(runs[Math.max(0, chosen("seed"))]));
  const { task, split, prompts, whole_prompts, shots, place, unembedding, basis } = model.method;
  const step = model.checkpoint.step;
  say("about",
    `Accuracy ${percent(model.accuracy)} on ${count(whole_prompts)} prompts of ${task}`,
    `(split: ${split})${step === null ? "" : `, at step ${count(step)}`}.`,
    shots && `Each prompt follows ${shots} solved example${shots > 1 ? "s" : ""}.`,
    place !== null && `Answers have several tokens. This page is about the one at place ${place}, in ${count(prompts)} prompts.`,
    unembedding === "folded" && "The output layer includes the final norm.",
    basis === "paper" && "The modules' spectra use the paper's basis.");
  say("caveats",
    !model.can_do_task && "This model cannot do the task, so what follows does not show how the task is solved.",
    model.status && model.status !== "finished" && `The status of this run is “${model.status}”.`,
    model.leaked_prompts && `The model was trained on ${count(model.leaked_prompts)} of these problems, in some wording or order.`);
  element("caveats").hidden = !element("caveats").textContent;
  showView(currentView);
}

function showView(name) {
  currentView = name;
  for (const other of Object.keys(VIEWS)) {
    element(other).hidden = other !== name;
    element(`${other}-tab`).setAttribute("aria-selected", other === name);
    element(`${other}-tab`).tabIndex = other === name ? 0 : -1;
  }
  const reason = VIEWS[name].open(currentModel);
  say(`${name}-missing`, reason);
  element(`${name}-missing`).hidden = !reason;
  element(`${name}-content`).hidden = Boolean(reason);
  if (reason) return;
  VIEWS[name].update();
  // The window may have been resized while these charts were hidden.
  for (const chart of element(name).querySelectorAll(".js-plotly-plot")) {
    if (chart.offsetParent && Math.abs(chart.querySelector("svg").clientWidth - chart.clientWidth) > 1) {
      Plotly.Plots.resize(chart);
    }
  }
}

for (const [name, view] of Object.entries(VIEWS)) {
  element(`${name}-tab`).onclick = () => showView(name);
  element(name).onchange = view.update;
}
element("training-step").addEventListener("input", trainingView.update);
element("choice").onchange = showModel;
element("tabs").onkeydown = event => {
  const names = Object.keys(VIEWS), index = names.indexOf(currentView);
  const target = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 }[event.key];
  if (target === undefined) return;
  event.preventDefault();
  showView(names.at(target % names.length));
  element(`${currentView}-tab`).focus();
};

say("arm-label", INDEX[0].seed === null ? "Model" : "Arm");
fill("arm", ARMS);
showModel();
requestAnimationFrame(() => setTimeout(() => performance.mark("drawn")));
