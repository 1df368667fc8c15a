// The view "Training": a slider over the steps that a run has logged or saved.

const trainingView = (() => {
  const PLAY_MILLISECONDS = 8000, MODULO_COLOURS = [ORANGE, GREEN, PINK];
  const slider = element("training-step");
  let model, validations, checkpoints, steps, timer = null;

  const curveName = ({ site, layer, explained }) =>
    SITES[site] + (!explained ? "" : layer === null ? ", mean of all layers" : `, layer ${layer}`);
  const latest = (entries, step) => entries.findLast(entry => entry.step <= step);

  function stop() {
    clearInterval(timer);
    timer = null;
    say("training-play", "Play");
  }

  function play() {
    if (slider.value === slider.max) slider.value = 0;
    say("training-play", "Pause");
    update();
    timer = setInterval(() => {
      if (element("training").hidden) return stop();
      slider.stepUp();
      update();
      if (slider.value === slider.max) stop();
    }, Math.min(1000, PLAY_MILLISECONDS / steps.length));
  }

  function open(newModel) {
    stop();
    model = newModel;
    if (!model.history) return "Only a run folder has saved steps. Give one as the source to see its training.";
    validations = model.history.validations;
    checkpoints = [...model.history.earlier_checkpoints, model.checkpoint];
    steps = [...new Set([...validations, ...checkpoints].map(entry => entry.step))].sort((a, b) => a - b);
    slider.max = steps.length - 1;
    slider.oninput = stop;
    element("training-play").onclick = () => (timer ? stop() : play());
    fill("training-site", validations[0]?.strength ? ["Attention", "MLPs"] : [], 1);
    const curves = model.checkpoint.spectra;
    fill("training-curve", curves.map(curveName), curves.findLastIndex(curve => curve.site === "mlp"));
    if (chosen("training-curve") < 0) element("training-curve").selectedIndex = 0;
    fillExamples("training-example", model);
    element("training-saved").hidden = !curves.length;
    say("training-note",
      `The page has the saved weights of step${checkpoints.length > 1 ? "s" : ""}`,
      `${listOf(checkpoints.map(checkpoint => count(checkpoint.step)), Infinity)}.`,
      ...model.history.notes,
      checkpoints.length <= 2 && !model.history.notes.length &&
        "To save more, train with the setting checkpoints.keep_every_steps.");
  }

  // Each scale is the same at every step, so that growth can be seen.
  function strengthChart({ strength }) {
    const site = chosen("training-site"), size = 2 * (strength[site].length - 1);
    const top = largest(validations.flatMap(entry => entry.strength?.[site].slice(1) ?? []));
    const [traces, layout] = periodBars(size, strength[site], "Strength", { range: [0, 1.05 * Math.max(top, 1)] });
    traces[0].marker.line = { color: BLUE, width: 0.7 };
    return [traces, { ...layout, shapes: [level(1)] }];
  }

  function accuracyChart(step) {
    const curve = (name, color, value) => line(name, validations.map(entry => entry.step), validations.map(value), color, {
      hoverinfo: "all", hovertemplate: `${name}: %{y:.1%}<extra></extra>`,
    });
    const moduli = Object.keys(validations[0].accuracy_modulo);
    element("training-moduli").hidden = !moduli.length;
    const traces = [
      ...moduli.map((modulus, i) => curve(`Mod ${modulus}`, MODULO_COLOURS[i], entry => entry.accuracy_modulo[modulus])),
      { ...curve("Exact", BLUE, entry => entry.accuracy), line: { color: BLUE, width: 3 } },
    ];
    const yaxis = axis("Accuracy", { range: [0, 1.03], tickformat: ".0%" });
    return [traces, { xaxis: axis("Step"), yaxis, shapes: [upright(step, "#1b1b1b")], showlegend: true, hovermode: "x" }];
  }

  function drawCheckpoint(checkpoint) {
    const name = element("training-curve").selectedOptions[0].textContent, index = chosen("training-example");
    const curveAt = ({ spectra }) => spectra.find(curve => curveName(curve) === name);
    const top = largest(checkpoints.flatMap(entry => curveAt(entry).magnitude.slice(1)));
    say("training-checkpoint", `The checkpoint at step ${count(checkpoint.step)}`);
    draw("training-spectrum", () => spectrumChart(curveAt(checkpoint), { range: [0, 1.05 * top] }));
    draw("training-logits", checkpoint.logits && (() => {
      const logits = checkpoint.logits[index], all = checkpoints.flatMap(entry => entry.logits[index]);
      const low = -largest(all.map(logit => -logit)), high = largest(all), margin = (high - low) / 20;
      say("training-answer", `The model picks ${answerName(model, logits.indexOf(largest(logits)))}.`);
      const layout = logitLayout(model, model.examples[index], { range: [low - margin, high + margin] });
      return [[answerLine(model, "Model", logits, BLUE)], layout];
    }));
  }

  function update() {
    const step = steps[slider.value], validation = latest(validations, step);
    const accuracy = validation?.step === step ? `: accuracy ${percent(validation.accuracy)}` : "";
    say("training-label", `Step ${count(step)}${accuracy}`);
    slider.setAttribute("aria-valuetext", `Step ${step}`);
    draw("training-strength", validation?.strength && (() => strengthChart(validation)));
    draw("training-accuracy", validation && (() => accuracyChart(step)));
    if (!element("training-saved").hidden) drawCheckpoint(latest(checkpoints, step) ?? checkpoints[0]);
  }

  return { open, update };
})();
