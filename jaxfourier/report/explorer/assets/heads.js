// The view "Attention heads": one of them over (a, b), with its attention pattern and its spectrum.

const headsView = (() => {
  const SIGNED = { colorscale: [[0, "#2166ac"], [0.5, "#f7f7f7"], [1, "#b2182b"]], zmid: 0 };
  let model;

  function open(newModel) {
    model = newModel;
    fill("heads-head", model.heads.map(({ layer, head }) => `Layer ${layer}, attention head ${head}`));
    fill("heads-plane", model.maps.map(maps => planeName(maps.axes)));
    fillExamples("heads-example", model);
  }

  function patternChart(tokens, z) {
    const tickvals = range(0, tokens.length), names = tokens.map(token => plain(token));
    const ticks = { tickvals, ticktext: tokens.map(token => plain(token, 12)), showgrid: false };
    const map = {
      type: "heatmap", z, zmin: 0, zmax: 1, colorscale: [[0, "#f7f7f7"], [1, BLUE]], colorbar, xgap: 1, ygap: 1,
      customdata: names.map(query => names.map(key => `“${query}” looks at “${key}”`)),
      hovertemplate: "%{customdata}: %{z:.1%}<extra></extra>",
    };
    const yaxis = axis("From", { ...ticks, autorange: "reversed" });
    return [[map], { xaxis: axis("To", ticks), yaxis }];
  }

  function update() {
    const index = chosen("heads-head"), { spectrum } = model.heads[index];
    const maps = model.maps[chosen("heads-plane")], example = model.examples[chosen("heads-example")];
    say("heads-note", model.notes.heads,
      !maps ? "There are no maps, since the problems do not have exactly two operands, a and b."
        : !maps.attention_to_a && "Attention to a and b is not mapped, since the prompts do not have them in digits.");
    say("heads-cut", example.hidden_tokens && `The first ${count(example.hidden_tokens)} tokens are left out.`);
    say("heads-features", spectrum && describeFeatures(spectrum));
    for (const operand of ["a", "b"]) {
      const attention = maps?.[`attention_to_${operand}`];
      draw(`heads-${operand}`, attention && (() => planeChart(maps.axes, attention[index], "Attention")));
    }
    draw("heads-logit", maps && (() => planeChart(maps.axes, maps.logit[index], "Support", SIGNED)));
    draw("heads-pattern", () => patternChart(example.tokens, model.patterns[chosen("heads-example")][index]));
    draw("heads-spectrum", spectrum && (() => spectrumChart(spectrum)));
  }

  return { open, update };
})();
