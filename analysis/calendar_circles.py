"""Are the weekdays and the months circles in a model? python analysis/calendar_circles.py SOURCE"""

import argparse
import calendar
import itertools

import jaxfourier

CYCLES = {"day": list(calendar.day_name), "month": calendar.month_name[1:]}
COUNTS = ["One", "Two", "Three", "Four", "Five", "Six"]
NEIGHBOURS = {
    "The {unit} after {start} is": 1,
    "The {unit} before {start} is": -1,
    "After {start} comes": 1,
    "Before {start} comes": -1,
    "If this {unit} is {start}, then the next {unit} is": 1,
    "If this {unit} is {start}, then the previous {unit} was": -1,
}
SUMS = {
    f"{count} {{unit}}{'s' * (steps > 1)} after {{start}} is": steps
    for steps, count in enumerate(COUNTS, 1)
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", help="a model, such as openai-community/gpt2")
source = parser.parse_args().source
subject = jaxfourier.load(source)

for unit, names in CYCLES.items():
    classes, size = [f" {name}" for name in names], len(names)
    [spectrum] = jaxfourier.embeddings(source, tokens=classes)["models"]
    [circle] = (peak for peak in spectrum["outliers"] if peak["period"] == size)
    share = circle["magnitude"] ** 2 / sum(value**2 for value in spectrum["magnitudes"][1:])
    print(f"{unit}s: period {size} has {share:.0%} of the variance, p = {circle['p_value']:.4f}")

    for kind, templates in {"neighbours": NEIGHBOURS, "sums": SUMS}.items():
        rows = [
            {
                "prompt": template.format(unit=unit, start=names[start]),
                "answer": classes[(start + templates[template]) % size],
            }
            for template, start in itertools.product(templates, range(size))
        ]
        problems = jaxfourier.problems(rows, classes=classes)
        table = jaxfourier.ablate(
            subject, problems=problems, bands=[str(size)], sites=["both"], controls=20
        )
        plain, removed = table["rows"]
        print(
            f"  {kind}: accuracy {plain['accuracy']:.0%}, without the period "
            f"{removed['accuracy']:.0%}, control {removed['control_accuracy']:.0%} "
            f"+- {removed['control_spread']:.0%}; loss {plain['loss']:.2f}, "
            f"{removed['loss']:.2f}, {removed['control_loss']:.2f}"
        )
