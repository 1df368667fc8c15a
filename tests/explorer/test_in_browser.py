"""The explorer in Chromium: it responds to clicks, and draws the public analyses' numbers."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import jaxfourier
from tests.support import read_json, read_log, save_tiny, tiny_tokenizer

VIEWS = ("waves", "spectra", "heads", "neurons", "training")
PROMPT = "Calculate 15 + 23."
HOSTILE = ["</script>", "<b>x</b>", "$x$", "<!--", "&lt;%{y}"]


@contextmanager
def opened(browser, path, width=1200):
    """The page must log nothing, and ask for nothing but itself."""
    messages, requests = [], []
    size = {"width": width, "height": 900}
    with browser.new_page(viewport=size, has_touch=width < 500) as tab:
        tab.on("console", lambda message: messages.append(message.text))
        tab.on("pageerror", lambda error: messages.append(error.message))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(path.as_uri())
        yield tab
    # Plotly draws a map as an image in a data URL.
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert messages == []


def drawn(tab, chart, name=None, axis="y"):
    """The values that Plotly has drawn, of the trace with this name or else the first."""
    script = """([chart, name, axis]) =>
        document.getElementById(chart).data.find(trace => !name || trace.name === name)[axis]"""
    return np.array(tab.evaluate(script, [chart, name, axis]), float)


def point_at(tab, chart, x, y):
    """Move the mouse to a point of a chart, and return its position."""
    tab.locator(f"#{chart}").scroll_into_view_if_needed()
    script = """([id, x, y]) => {
        const chart = document.getElementById(id), { xaxis, yaxis } = chart._fullLayout;
        const box = chart.getBoundingClientRect();
        return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(y)];
    }"""
    position = tab.evaluate(script, [chart, float(x), float(y)])
    tab.mouse.move(*position)
    return position


def hover_text(tab, chart, x, y):
    point_at(tab, chart, x, y)
    return tab.locator(f"#{chart} .hovertext").text_content()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def subject(smoke):
    return jaxfourier.load(smoke)


@pytest.fixture(scope="module")
def page(smoke, tmp_path_factory):
    path = tmp_path_factory.mktemp("explorer") / "page.html"
    jaxfourier.explore(smoke, path, prompt=PROMPT)
    return path


@pytest.fixture(scope="module")
def tab(browser, page):
    with opened(browser, page) as tab:
        yield tab


def test_the_waves_that_are_on_add_up(tab, subject):
    logits = subject.run([PROMPT]).number_logits[0]
    tab.click("#waves-tab")

    def expect(*components):
        total = np.asarray(jaxfourier.fourier.keep(logits, [0, *components]))
        assert_close(drawn(tab, "waves-sum", "Sum"), total)
        return total.argmax()

    tab.click("[data-preset=all]")
    assert_close(drawn(tab, "waves-sum", "Model"), logits)
    assert_close(drawn(tab, "waves-sum", "Sum"), logits)
    magnitude = drawn(tab, "waves-spectrum")
    assert_close(magnitude, jaxfourier.fourier.spectrum(logits)[1:])

    tab.click("[data-preset=largest]")
    largest = jaxfourier.reconstruct_logits(subject, PROMPT, largest=5)
    winner = expect(*np.round(1000 / largest.periods).astype(int))
    assert f"5 of 500 waves on, the sum picks {winner}." in tab.inner_text("#waves-result")

    tab.click("[data-preset=none]")
    tab.check("#waves-switches [name='10']")
    expect(100)
    assert "100 answers tie" in tab.inner_text("#waves-result")
    tab.mouse.click(*point_at(tab, "waves-spectrum", 7, magnitude[6] / 2))
    tab.locator("#waves-result", has_text="2 of 500").wait_for()
    colours = np.array(tab.evaluate("element('waves-spectrum').data[0].marker.color"))
    clicked, _ = np.flatnonzero(colours == colours[99]) + 1
    assert abs(clicked - 7) <= 1  # A bar is two pixels wide.
    tab.select_option("#waves-period", "4")
    tab.click("#waves-toggle")
    tab.uncheck("#waves-switches [name='10']")
    expect(clicked, 250)

    problem = jaxfourier.dataset("smoke", "test")
    tab.select_option("#waves-example", index=3)
    prompt = tab.input_value("#waves-example")
    assert prompt == problem.prompts[2]
    assert_close(drawn(tab, "waves-sum", "Model"), subject.run([prompt]).number_logits[0])
    assert f"The right answer is {problem.answers[2]}." in tab.inner_text("#waves-result")


def test_spectra_are_those_of_the_analyses(tab, subject):
    spectra = jaxfourier.module_spectra(subject)
    tab.click("#spectra-tab")
    for site, module, layer in ((0, "Attention", 1), (1, "MLP", 0)):
        tab.select_option("#spectra-site", module)
        tab.select_option("#spectra-layer", str(layer))
        magnitude = drawn(tab, "spectra-magnitude", "Magnitude")
        assert_close(magnitude, spectra.magnitude[site, layer, 1:])
        assert_close(drawn(tab, "spectra-magnitude", "Baseline"), spectra.baseline[site, layer, 1:])
        assert_close(drawn(tab, "spectra-explained"), spectra.explained[site, layer, 1:])
    k = magnitude.argmax() + 1
    assert hover_text(tab, "spectra-magnitude", k, magnitude.max()).startswith(
        f"Period {1000 / k:.5g}Magnitude"
    )
    tab.select_option("#spectra-site", "Embedding")
    columns = jaxfourier.fourier.spectrum(subject.number_embedding(), axis=0)
    assert_close(drawn(tab, "spectra-magnitude", "Magnitude"), np.linalg.norm(columns, axis=1)[1:])
    assert not tab.is_visible("#spectra-layer") and not tab.is_visible("#spectra-explained")


def test_an_attention_head_is_what_a_plain_pass_gives(tab, subject):
    tab.click("#heads-tab")
    tab.select_option("#heads-head", "Layer 1, attention head 0")
    patterns = jaxfourier.attention_patterns(subject, PROMPT, heads=["a1.h0"])
    assert_close(drawn(tab, "heads-pattern", axis="z"), patterns.pattern[0])
    assert tab.locator("#heads-pattern .xtick text").all_text_contents() == patterns.tokens
    magnitude = jaxfourier.head_spectra(subject).magnitude[1, 0, 1:]
    assert_close(drawn(tab, "heads-spectrum", "Magnitude"), magnitude)

    a, b = np.indices((41, 41))
    prompts = [f"Calculate {x} + {y}." for x, y in zip(a.flat, b.flat, strict=True)]
    pattern, output = ("attn_pattern", 1, 0), ("head_out", 1, 0)
    cache = subject.run(prompts, capture=[pattern, output]).cache
    for name, operand in (("a", "15"), ("b", "23")):
        position = [token.strip() for token in patterns.tokens].index(operand)
        assert_close(drawn(tab, f"heads-{name}", axis="z").ravel(), cache[pattern][:, -1, position])
    outputs = cache[output][:, -1]
    logits = (outputs - outputs.mean(axis=0)) @ subject.number_embedding().T  # They are tied.
    support = logits[np.arange(a.size), (a + b).ravel()] - logits.mean(axis=1)
    assert_close(drawn(tab, "heads-logit", axis="z").ravel(), support)
    assert hover_text(tab, "heads-logit", 30, 5).startswith("a = 5, b = 30")


def test_a_neuron_is_that_of_the_survey(tab, subject):
    survey = jaxfourier.neurons(subject)
    tab.click("#neurons-tab")
    rank = max(range(12), key=lambda rank: survey.top[rank].explained)
    neuron = survey.top[rank]
    tab.select_option("#neurons-neuron", index=rank)
    assert f"Layer {neuron.layer}, neuron {neuron.neuron}:" in tab.input_value("#neurons-neuron")
    assert f"in {neuron.variable} explains {neuron.explained:.1%}" in tab.inner_text("#neurons")
    grid = jaxfourier.operand_grid(subject, "neurons", neuron.layer, units=[neuron.neuron])[..., 0]
    assert_close(drawn(tab, "neurons-map", axis="z"), grid)

    # The task has so few pairs that all are fitted, and those with a = b twice.
    a, b = np.c_[np.indices((41, 41)).reshape(2, -1), np.tile(np.arange(41), (2, 1))]
    variable, values = {"a": a, "b": b, "a + b": a + b}[neuron.variable], grid.data[a, b]
    means = [values[variable == x].mean() for x in drawn(tab, "neurons-wave", "Activation", "x")]
    assert_close(drawn(tab, "neurons-wave", "Activation"), means)

    def waves(x):
        angles = 2 * np.pi * x / neuron.period
        return np.c_[np.ones(len(x)), np.cos(angles), np.sin(angles)]

    fitted = np.linalg.lstsq(waves(variable), values)[0]
    assert_close(drawn(tab, "neurons-wave"), waves(drawn(tab, "neurons-wave", axis="x")) @ fitted)


def test_the_slider_moves_through_the_log_and_the_checkpoints(tab, smoke, subject):
    records, metrics = (read_log(smoke / "scratch/seed-0", log) for log in ("dynamics", "metrics"))
    first, last = (model.run([PROMPT]) for model in (jaxfourier.load(smoke, step=0), subject))
    tab.click("#training-tab")
    assert_close(drawn(tab, "training-accuracy", "Exact"), [row["val_accuracy"] for row in metrics])
    tab.focus("#training-step")
    for key, record, saved in (("ArrowRight", records[1], first), ("End", records[-1], last)):
        tab.keyboard.press(key)
        assert tab.inner_text("#training-label").startswith(f"Step {record['step']:,}:")
        strength = np.divide(record["following"], record["baseline"])[1, 1:]
        assert_close(drawn(tab, "training-strength"), strength)
        assert_close(drawn(tab, "training-logits"), saved.number_logits[0])
    play = "button => { button.click(); return element('training-step').value; }"
    assert tab.locator("#training-play").evaluate(play) == "0"  # From the end, it starts again.
    tab.wait_for_function("() => element('training-step').value > 0")
    tab.click("#waves-tab")


def test_the_keyboard_reaches_every_view_and_each_fits_a_phone(tab):
    fits = """view => [...document.querySelectorAll(`#${view} .chart`)].every(chart => {
        const width = chart.querySelector("svg").clientWidth;
        return 300 < width && width < 375;
    }) && document.documentElement.scrollWidth === 375"""
    tab.click("#spectra-tab")
    tab.select_option("#spectra-site", "MLP")  # An embedding has one chart fewer.
    tab.set_viewport_size({"width": 375, "height": 700})
    tab.focus("#spectra-tab")
    tab.keyboard.press("Home")
    for view in VIEWS:
        tab.wait_for_function(fits, arg=view)
        tab.keyboard.press("ArrowRight")
    assert tab.is_visible("#waves")
    tab.set_viewport_size({"width": 1200, "height": 900})


def test_arms_and_seeds_are_chosen_on_a_touch_screen(browser, finished, tmp_path):
    jaxfourier.explore(finished[1], tmp_path / "page.html")
    arms = read_json(finished[1] / "results/spectra.json")["arms"]
    with opened(browser, tmp_path / "page.html", width=375) as tab:
        tab.tap("[data-preset=none]")
        assert "no wave on" in tab.inner_text("#waves-result")
        tab.focus("#waves-switches [name='2']")
        for is_on in (True, False):  # The checkbox keeps the focus, though it is made anew.
            tab.keyboard.press("Space")
            assert ("1 of 40" in tab.inner_text("#waves-result")) == is_on
        assert "cannot do the task" in tab.inner_text("#caveats")
        tab.tap("#spectra-tab")
        for menu, choice, arm in (("seed", "1", 0), ("arm", "scratch", 1)):
            tab.select_option(f"#{menu}", choice)
            magnitude = arms[arm]["seeds"][1]["magnitude"][1][1][1:]
            assert_close(drawn(tab, "spectra-magnitude", "Magnitude"), magnitude)


def test_users_texts_stay_text_in_a_notebooks_frame(browser, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(HOSTILE)
    source = tmp_path / "<i>$x$&amp;"
    save_tiny(source, "gpt2", tokenizer)
    rows = [
        {"prompt": f"{text}Add {n}", "answer": HOSTILE[n % 5], "<b>n</b>": n}
        for text in HOSTILE
        for n in range(8)
    ]
    explorer = jaxfourier.explore(
        source, problems=pd.DataFrame(rows), classes=HOSTILE, prompt="".join(HOSTILE)
    )
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f"<meta charset=utf-8>{explorer._repr_html_()}", "utf-8")
    with opened(browser, notebook) as tab:
        frame = tab.frames[1]
        assert frame.inner_text("h1") == f"Explorer {source}"
        assert frame.input_value("#arm") == str(source)
        assert frame.input_value("#waves-example") == "".join(HOSTILE)
        assert frame.locator("#waves-sum .xtick text").all_text_contents() == HOSTILE

        def hovered(chart, where):
            frame.evaluate("([chart, where]) => Plotly.Fx.hover(chart, where)", [chart, where])
            return frame.locator(f"#{chart} .hovertext").text_content()

        assert "“<b>x</b>”" in hovered("waves-sum", [{"curveNumber": 0, "pointNumber": 1}])
        assert "“&lt;%{y}”" in hovered("waves-parts", [{"curveNumber": 1, "pointNumber": 4}])
        frame.click("[data-preset=all]")  # With five classes, no period is 2.
        assert_close(drawn(frame, "waves-sum", "Sum"), drawn(frame, "waves-sum", "Model"))
        frame.click("#heads-tab")
        assert frame.locator("#heads-pattern .ytick text").all_text_contents() == HOSTILE
        assert "“<b>x</b>” looks at “</script>”" in hovered("heads-pattern", {"xval": 0, "yval": 1})
        assert "There are no maps" in frame.inner_text("#heads-note")
        frame.click("#neurons-tab")
        labels = frame.locator("#neurons-neuron option").all_text_contents()
        rank = next(rank for rank, label in enumerate(labels) if label.endswith("in <b>n</b>"))
        frame.select_option("#neurons-neuron", index=rank)
        assert frame.locator("#neurons-wave .xtitle").text_content() == "<b>n</b>"
        frame.click("#training-tab")
        assert "Only a run folder" in frame.inner_text("#training")
        assert frame.locator("b, i").count() == 0
