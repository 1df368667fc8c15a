// The view "Neurons": one top neuron over (a, b), and beside its fitted wave.

const neuronsView = (() => {
  const PERIODS_SHOWN = 4, FEWEST_VALUES_SHOWN = 30, POINTS = 600;
  let model, shownNeuron;

  const rounded = period => +period.toPrecision(3);

  function open(newModel) {
    [model, shownNeuron] = [newModel, null];
    if (!model.neurons.length) return model.notes.neurons;
    fill("neurons-neuron", model.neurons.map(({ fit }) => {
      const wave = fit.period ? `period ${rounded(fit.period)} in ${fit.variable}` : "no wave";
      return `Layer ${fit.layer}, neuron ${fit.neuron}: ${wave}`;
    }));
    fill("neurons-plane", model.maps.map(maps => planeName(maps.axes)));
    say("neurons-note", model.notes.neurons, "The shares of variance are measured on problems that the fits did not use.",
      !model.maps.length && "There is no map, since the problems do not have exactly two operands, a and b.");
  }

  function waveChart({ variable, values, activation, wave }, period) {
    // Over all values, a short period would be a blur, so a few periods in the middle are shown.
    const width = Math.max(FEWEST_VALUES_SHOWN, PERIODS_SHOWN * (period ?? Infinity));
    const middle = values[Math.floor(values.length / 2)];
    const shown = range(0, values.length).filter(i => Math.abs(values[i] - middle) <= width / 2);
    const x = shown.map(i => values[i]), traces = [];
    if (wave) {
      const fine = range(0, POINTS + 1).map(i => x[0] + (x.at(-1) - x[0]) * i / POINTS);
      const angles = fine.map(value => 2 * Math.PI * value / period);
      const y = angles.map(angle => wave[0] + wave[1] * Math.cos(angle) + wave[2] * Math.sin(angle));
      traces.push(line(`Wave of period ${rounded(period)}`, fine, y, ORANGE));
    }
    traces.push(line("Activation", x, shown.map(i => activation[i]), BLUE, {
      mode: "markers", marker: { size: x.length > 100 ? 4 : 6, color: BLUE }, hoverinfo: "all",
      customdata: x.map(value => `${plain(variable)} = ${value}`),
      hovertemplate: "%{customdata}<br>Activation %{y:.3g}<extra></extra>",
    }));
    return [traces, { xaxis: axis(plain(variable)), yaxis: axis("Activation") }];
  }

  function update() {
    const index = chosen("neurons-neuron"), { fit, response } = model.neurons[index];
    if (index !== shownNeuron && model.maps.length > 1) {
      // Start with the map in which this neuron's period can be seen.
      element("neurons-plane").selectedIndex = fit.period > model.maps[0].axes.side ? 1 : 0;
    }
    shownNeuron = index;
    say("neurons-result",
      fit.period
        ? `A wave of period ${rounded(fit.period)} in ${fit.variable} explains ${percent(fit.explained)} of its variance.`
        : "No wave fits this neuron.",
      fit.rule && `The best simple rule, “${fit.rule}”, explains ${percent(fit.rule_explained)}.`);
    const maps = model.maps[chosen("neurons-plane")];
    draw("neurons-map", maps && (() => planeChart(maps.axes, maps.activation[index], "Activation")));
    draw("neurons-wave", response && (() => waveChart(response, fit.period)));
  }

  return { open, update };
})();
