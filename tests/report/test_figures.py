import base64
import io
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from matplotlib.collections import QuadMesh
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

import jaxfourier
from jaxfourier.analyses.core.seed_statistics import Spread
from jaxfourier.fourier.basis import basis_for
from jaxfourier.report.figures import module_figures, style
from jaxfourier.report.figures import selection as figures
from jaxfourier.report.html import page
from jaxfourier.runs.folder import RunFolder
from jaxfourier.studies.contrasts import GridRow
from jaxfourier.studies.study_results import study_results

TEMPLATES = Path(page.__file__).with_name("templates")


def unlabelled(figure):
    """What a reader could not name: axes without a label, and maps without a colour bar."""
    bars = [axes for axes in figure.axes if axes.get_label() == "<colorbar>"]
    faults = ["a colour bar" for bar in bars if not bar.get_xlabel() + bar.get_ylabel()]
    for axes in figure.axes:
        if axes in bars or not axes.get_visible():
            continue
        for name in "xy":
            axis = getattr(axes, f"{name}axis")
            sharing = getattr(axes, f"get_shared_{name}_axes")().get_siblings(axes)
            is_named = any(getattr(each, f"get_{name}label")() for each in sharing)
            if not is_named and any(label.get_text() for label in axis.get_ticklabels()):
                faults.append(f"{name} of {axes.get_title('left')!r}")
        is_map = axes.images or any(isinstance(each, QuadMesh) for each in axes.collections)
        if is_map and not bars:
            faults.append(f"the colours of {axes.get_title('left')!r}")
    return faults


def test_every_figure_has_labelled_axes_and_colour_bars(
    finished, grokked, tiny_gpt2, tmp_path, monkeypatch
):
    drawn = []
    monkeypatch.setattr(page, "_saved", lambda figure, _, name, *__: drawn.append((name, figure)))
    subject, out = jaxfourier.load(finished[1], "tuned", 0), tmp_path / "out"
    few = {"split": "train", "limit": 16}
    jaxfourier.analyze(subject, out, by=["a"], **few)
    jaxfourier.analyze(subject, out, only="patching", **few)
    jaxfourier.analyze(subject, out, only="places", task={"number_tokens": "tokenizer"})
    jaxfourier.ablate(subject, out, **few)
    jaxfourier.ablate(subject, out, bands="10,5", by_layer=True, controls=1, **few)
    jaxfourier.circuit(grokked / "groks/seed-0", out)

    for name in ("early", "late"):
        shutil.copytree(tiny_gpt2, tmp_path / name)
    over = jaxfourier.analyze(
        tmp_path, revision="early,late", only="embeddings,errors,spectra", task=finished[0], **few
    )
    drawn.append(("revisions", jaxfourier.plot(over["revisions"])))
    (tmp_path / "answers.csv").write_text("a,b,answer\n1,2,13\n")
    drawn.append(("file", jaxfourier.plot(jaxfourier.file_errors(tmp_path / "answers.csv"))))
    study = study_results(RunFolder(finished[1]))
    point = GridRow("point", "tuned", {"train.lr": 0.1}, 1, 1, *[Spread(0.5, None)] * 4)
    for results in (study, replace(study, grid=[point], dynamics=[])):
        drawn += [(name, figure) for name, _, figure in figures.draw_all([], results)]

    # A new figure cannot go unchecked, since the page shows it by its name.
    templates = "".join(path.read_text("utf-8") for path in TEMPLATES.rglob("*.jinja"))
    assert {name for name, _ in drawn} == {*re.findall(r'call figure\("(.+?)"', templates), "file"}
    assert [(name, fault) for name, figure in drawn for fault in unlabelled(figure)] == []

    # The model's one arm has the first colour, and nothing else may have an arm's.
    others = {to_hex(style.colour(index)) for index in range(1, 7)}
    for name, figure in drawn:
        colours = {to_hex(line.get_color()) for line in figure.findobj(Line2D)}
        assert name in ("accuracy", "contrasts", "dynamics") or not colours & others, name


@pytest.mark.renders
@pytest.mark.parametrize(("inches", "kind"), [(1, "webp"), (110, "png")])
def test_the_page_holds_the_pixels_of_the_file(tmp_path, inches, kind):
    figure = Figure(figsize=(0.5, inches), dpi=150)
    figure.figimage(np.random.default_rng(0).random((50, 50)))
    header, content = page._saved(figure, tmp_path, "noise").split(",")
    assert header == f"data:image/{kind};base64"
    sources = io.BytesIO(base64.b64decode(content)), tmp_path / "noise.png"
    held, saved = (np.array(Image.open(source).convert("RGB")) for source in sources)
    assert saved.std() > 0
    np.testing.assert_array_equal(held, saved)


def test_no_peak_falls_between_the_pixels_of_a_map(tmp_path):
    """A thousand numbers give more components than a panel has pixels."""
    magnitude = np.zeros((1, 501))
    magnitude[0, 100:500:5] = 1
    figure, rows = style.panels(3, 2, 1.9)
    figure.set_figwidth(8)  # As narrow as long tick labels leave the panels.
    spectra = dict.fromkeys(("magnitude", "baseline", "explained"), magnitude)
    module_figures._draw_maps([row[0] for row in rows], "peaks", spectra, basis_for(1000))
    for row in rows:
        style.heatmap(row[1], magnitude, 1, "Beside it")
    pixels = style.save_figure(figure, tmp_path, "peaks")
    box = rows[0][0].bbox
    line = pixels[len(pixels) - int(box.intervaly.mean()), int(box.x0) : int(box.x1)]
    is_yellow = (line[:, 0] > 200) & (line[:, 2] < 100)
    assert box.width < 450
    assert (np.diff(is_yellow.astype(int)) == 1).sum() == magnitude.sum()
