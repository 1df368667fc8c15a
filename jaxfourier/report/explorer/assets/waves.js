// The view "Sum of waves": one problem's logits, rebuilt from the components that are switched on.

const wavesView = (() => {
  const LARGEST_SWITCHES = 5, ROWS = 5, NEAR = 15, POINTS_PER_NUMBER = 8;
  let model, waves, preset = "both", isOn = new Set(), clicked = new Set();

  const all = () => range(1, Math.floor(waves.size / 2) + 1);
  const isLong = k => k < waves.first_high_component;
  const isLastDigit = k => !model.classes && k % (waves.size / 10) === 0;
  const magnitude = () => waves.magnitude[chosen("waves-example")];
  const largestFirst = components => [...components].sort((j, k) => magnitude()[k] - magnitude()[j]);
  const PRESETS = {
    none: () => [],
    long: () => all().filter(isLong),
    lastDigit: () => all().filter(isLastDigit),
    both: () => all().filter(k => isLong(k) || isLastDigit(k)),
    largest: () => largestFirst(all()).slice(0, 5),
    all,
  };

  function sumAt(components, numbers) {
    const [cosine, sine] = [waves.cosine, waves.sine].map(rows => rows[chosen("waves-example")]);
    return numbers.map(n => components.reduce((sum, k) => {
      const angle = 2 * Math.PI * k * n / waves.size;
      return sum + cosine[k] * Math.cos(angle) + sine[k] * Math.sin(angle);
    }, 0));
  }

  function turn(components, on) {
    for (const k of components) on ? isOn.add(k) : isOn.delete(k);
    preset = null;
  }

  function toggle(k) {
    clicked.add(k);
    turn([k], !isOn.has(k));
    update();
  }

  /** Some components have a checkbox each, and the others have one for each band. */
  function fillSwitches() {
    const single = new Set([...PRESETS.lastDigit(), ...largestFirst(all()).slice(0, LARGEST_SWITCHES), ...clicked]);
    const others = all().filter(k => !single.has(k));
    const groups = [
      ...all().filter(k => single.has(k)).map(k => [periodName(waves.size, k), [k]]),
      ["Other long periods", others.filter(isLong)],
      [waves.first_high_component > 1 ? "Other short periods" : "Other periods", others.filter(k => !isLong(k))],
    ].filter(([, components]) => components.length);
    const focused = document.activeElement.name;
    element("waves-switches").replaceChildren(...groups.map(([name, components]) => {
      const checked = components.every(k => isOn.has(k));
      const indeterminate = !checked && components.some(k => isOn.has(k));
      const box = Object.assign(document.createElement("input"), { type: "checkbox", name, checked, indeterminate });
      box.onchange = () => turn(components, box.checked);
      const label = Object.assign(document.createElement("label"), { className: "switch" });
      label.append(box, name);
      return label;
    }));
    if (focused) document.getElementsByName(focused)[0]?.focus();
  }

  function describe(example, winners, likeliest) {
    const names = winners.map(index => answerName(model, index));
    const on = `With ${isOn.size} of ${all().length} waves on,`;
    say("waves-result",
      !isOn.size ? "With no wave on, every answer has the same score."
        : names.length > 1 ? `${on} ${names.length} answers tie: ${listOf(names, 3)}.`
        : `${on} the sum picks ${names[0]}.`,
      `The whole model picks ${answerName(model, likeliest)}.`,
      example.answer !== null && `The right answer is ${answerName(model, example.answer)}.`,
      likeliest >= waves.size && `The waves cover only the numbers below ${waves.size}.`);
  }

  /** A row for the long periods together, one for each of the largest others, and the sum. */
  function partsChart(centre) {
    const short = largestFirst([...isOn].filter(k => !isLong(k)));
    const rows = [
      ["Long periods", [...isOn].filter(isLong), ORANGE],
      ...short.slice(0, ROWS).sort((j, k) => j - k).map(k => [`Period ${periodName(waves.size, k)}`, [k], ORANGE]),
      ["Other periods", short.slice(ROWS), ORANGE],
      ["Sum", [0, ...isOn], BLUE],
    ].filter(([, components]) => components.length);
    const first = Math.max(0, Math.min(centre - NEAR, waves.size - 1 - 2 * NEAR));
    const numbers = range(first, Math.min(waves.size, first + 2 * NEAR + 1));
    const fine = range(0, POINTS_PER_NUMBER * (numbers.length - 1) + 1).map(i => first + i / POINTS_PER_NUMBER);
    const customdata = numbers.map(index => plain(answerName(model, index)));
    const layout = {
      xaxis: answerAxis(model, { anchor: `y${rows.length > 1 ? rows.length : ""}`, showgrid: false }),
      shapes: [upright(centre, GREEN)], showlegend: false, annotations: [],
      margin: { l: 92, r: 12, t: 30, b: 40 },
    };
    const traces = rows.flatMap(([name, components, color], row) => {
      // The sum is twice as high as the other rows.
      const top = 1 - row / (rows.length + 1), bottom = name === "Sum" ? 0 : top - 0.85 / (rows.length + 1);
      const suffix = row ? row + 1 : "", yaxis = `y${suffix}`;
      layout[`yaxis${suffix}`] = { domain: [bottom, top], visible: false, fixedrange: true };
      layout.annotations.push({
        text: name, xref: "paper", yref: "paper", x: 0, y: (top + bottom) / 2,
        xanchor: "right", yanchor: "middle", showarrow: false,
      });
      // Between the numbers, a sum of many waves would show peaks that no answer has.
      const x = components.length > 1 ? numbers : fine;
      return [
        line(name, x, sumAt(components, x), color, { yaxis }),
        line(name, numbers, sumAt(components, numbers), color, {
          yaxis, customdata, mode: "markers", marker: { size: 4, color }, hoverinfo: "all",
          hovertemplate: `${name} at %{customdata}: %{y:.2f}<extra></extra>`,
        }),
      ];
    });
    return [traces, layout];
  }

  function update() {
    if (preset) isOn = new Set(PRESETS[preset]());
    for (const button of element("waves-presets").querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button.dataset.preset === preset);
    }
    fillSwitches();
    const example = model.examples[chosen("waves-example")];
    const logits = model.checkpoint.logits[chosen("waves-example")];
    const likeliest = logits.indexOf(largest(logits));
    const sum = sumAt([0, ...isOn], range(0, waves.size));
    const peak = largest(sum);
    const winners = range(0, waves.size).filter(n => peak - sum[n] < 1e-9);
    describe(example, winners, likeliest);

    draw("waves-sum", () => {
      const traces = [answerLine(model, "Model", logits, "#c2c6ca"), answerLine(model, "Sum", sum, BLUE)];
      const marker = { symbol: "diamond", size: 9, color: ORANGE };
      if (isOn.size) traces.push(line("Its peak", winners, winners.map(() => peak), ORANGE, { mode: "markers", marker }));
      return [traces, logitLayout(model, example)];
    });
    draw("waves-parts", () => partsChart(example.answer ?? likeliest));
    const color = all().map(k => (isOn.has(k) ? BLUE : "#c2c6ca"));
    draw("waves-spectrum", () => periodBars(waves.size, magnitude(), "Magnitude", { color }));
    element("waves-spectrum").removeAllListeners("plotly_click");
    element("waves-spectrum").on("plotly_click", event => toggle(event.points[0].x));
  }

  function open(newModel) {
    if (!newModel.waves) return newModel.notes.spectra;
    if (newModel.waves.size !== waves?.size) [preset, clicked] = [preset ?? "both", new Set()];
    [model, waves] = [newModel, newModel.waves];
    fillExamples("waves-example", model);
    fill("waves-period", all().map(k => periodName(waves.size, k)));
    const hasBands = PRESETS.long().length > 0; // Classes and single digits have none.
    element("waves-bands").hidden = !hasBands;
    for (const button of element("waves-presets").querySelectorAll("button")) {
      const name = button.dataset.preset;
      button.hidden = !hasBands && ["long", "lastDigit", "both"].includes(name);
      if (button.hidden && preset === name) preset = "largest";
      button.onclick = () => { preset = name; update(); };
    }
    element("waves-toggle").onclick = () => toggle(chosen("waves-period") + 1);
  }

  return { open, update };
})();
