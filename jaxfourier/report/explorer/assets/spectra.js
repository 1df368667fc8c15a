// The view "Spectra": one module's spectrum beside its baseline.

const spectraView = (() => {
  let model, sites;

  function open(newModel) {
    model = newModel;
    sites = Object.keys(SITES).filter(site => model.checkpoint.spectra.some(curve => curve.site === site));
    if (!sites.length) return model.notes.spectra;
    fill("spectra-site", sites.map(site => SITES[site]));
    const layers = model.checkpoint.spectra.filter(curve => curve.site === "mlp").map(curve => curve.layer);
    fill("spectra-layer", layers.map(layer => `${layer ?? "Mean of all layers"}`), layers.length - 2);
  }

  function update() {
    const curves = model.checkpoint.spectra.filter(curve => curve.site === sites[chosen("spectra-site")]);
    const isEmbedding = !curves[0].explained;
    const curve = curves[isEmbedding ? 0 : chosen("spectra-layer")];
    element("spectra-layer").closest("label").hidden = element("spectra-of-logits").hidden = isEmbedding;
    element("spectra-of-embedding").hidden = !isEmbedding;
    say("spectra-result", describeFeatures(curve), model.notes.spectra);
    draw("spectra-magnitude", () => spectrumChart(curve, { type: element("spectra-log").checked ? "log" : "linear" }));
    const options = { format: ".0%", tickformat: ".0%", range: [0, 1.03] };
    draw("spectra-explained", curve.explained && (() => periodBars(curve.size, curve.explained, "Explained", options)));
  }

  return { open, update };
})();
