import pytest

# Only a table of numbers may be wider than the window, and it scrolls in its own box.
MEASURE = """() => {
  for (const details of document.querySelectorAll("details")) details.open = true;
  const scrolls = element => element.scrollWidth > element.clientWidth;
  const captions = [...document.querySelectorAll("figure:has(img) figcaption")];
  return {
    page_scrolls: scrolls(document.documentElement),
    claims_scroll: [...document.querySelectorAll(".scroll:has(.claims)")].map(scrolls),
    loaded: [...document.images].filter(image => image.naturalWidth > 0).length,
    captions: captions.map(caption => caption.innerText),
    figures: document.querySelectorAll("figure").length,
  };
}"""


@pytest.mark.parametrize("width", [1400, 390])
def test_reports_load_whole_and_fit_the_window(finished, grokked, browser, width):
    for folder in (finished[1], grokked):
        url, errors, requests = (folder / "report.html").as_uri(), [], []
        with browser.new_page(viewport={"width": width, "height": 900}) as tab:
            tab.on("console", lambda message, to=errors: to.append(message.text))
            tab.on("pageerror", lambda error, to=errors: to.append(error.message))
            tab.on("request", lambda request, to=requests: to.append(request.url))
            tab.goto(url)
            seen = tab.evaluate(MEASURE)
        assert (errors, requests) == ([], [url])
        assert not seen["page_scrolls"]
        assert set(seen["claims_scroll"]) == {False}
        assert seen["loaded"] == len(list(folder.glob("figures/*.png"))) > 0
        assert len(seen["captions"]) == seen["figures"]
        for caption in seen["captions"]:
            assert len(caption.partition("Numbers:")[0].split()) >= 15, caption
