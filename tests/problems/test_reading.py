"""`problems` gives the same table however the data was saved."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfourier
from jaxfourier import InputError
from jaxfourier.config import problem_files
from jaxfourier.tasks.files import columns

GREATER_THAN = Path(__file__).parents[3] / "shared/data/greater_than/greater_than_data.csv"
ROWS = [
    {"prompt": "After Monday, é comes", "answer": " Tuesday", "day": 0, "kind": "next"},
    {"prompt": '"Friday" + 3 = ', "answer": "007", "day": 4, "kind": "sum"},
    {"prompt": "=1+1\nis;", "answer": "NA", "day": -2, "kind": "sum"},
]


def as_csv(rows=ROWS, header=None, **options):
    writer = csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options)
    writer.writerows([header or list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def quoted_with_spaces():
    lines = [", ".join(ROWS[0])]
    for row in ROWS:
        lines.append(
            ", ".join('"{}"'.format(str(cell).replace('"', '""')) for cell in row.values())
        )
    return "\n".join(lines)


JSON_LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
SAVED = {
    "csv": as_csv().encode(),
    "semicolons": as_csv(delimiter=";").encode(),
    "tabs": as_csv(delimiter="\t").encode(),
    "windows": as_csv().replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": as_csv(delimiter="\t").encode("utf-16"),
    "title": f"My problems\n\nsep=,\n{as_csv()},,,\n\n".encode(),
    "capitals": as_csv(header=["Prompt", "ANSWER", "Day ", "Kind"]).encode(),
    "spaces": quoted_with_spaces().encode(),
    "pandas": pd.DataFrame(ROWS).to_csv().encode(),
    "json lines": JSON_LINES.encode(),
    "json lines with gaps": ("# A note\n" + JSON_LINES.replace("}\n", "},\r\n\r\n")).encode(),
    "json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return jaxfourier.problems(tmp_path / name, **options)

    return read


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_same_text(read, form):
    assert read(SAVED[form]).to_frame().to_dict("records") == ROWS


def test_a_table_and_a_list_give_it_too():
    frame = pd.DataFrame([*ROWS, dict.fromkeys(ROWS[0])])  # The empty row makes `day` floats.
    for source in (ROWS, frame, jaxfourier.problems(ROWS).to_frame()):
        problems = jaxfourier.problems(source)
        assert problems.to_frame().to_dict("records") == ROWS
        assert problems.variables["day"].dtype == np.int64


TEXT = st.text(' a1,;"=\t\n|#é{[', min_size=1, max_size=8).filter(str.strip)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4))
def test_no_character_is_lost(tmp_path_factory, texts):
    rows = [{"prompt": prompt, "answer": answer} for prompt, answer in texts]
    path = tmp_path_factory.getbasetemp() / "any.txt"
    for text in (as_csv(rows), as_csv(rows, delimiter=";"), "\n".join(map(json.dumps, rows))):
        path.write_text(text, "utf-8")
        assert jaxfourier.problems(path).to_frame().to_dict("records") == rows


def test_a_line_is_divided_at_its_last_separator(read):
    problems = read("Sums, mostly\n12+7=19\n\nx=3 + 40 = 43 \r\n", "sums.txt")
    assert (problems.prompts, problems.answers) == (["12+7=", "x=3 + 40 ="], ["19", " 43"])
    assert problems.operands.tolist() == [[12, 7], [3, 40]]
    assert read("a -> b -> c", "arrows.txt", separator=" ->").answers == [" c"]


def test_operands_keep_their_signs_and_decimals(read):
    variables = read("-3+4=1\n5-2=3\n1.5 - -2=3.5\n", "sums.txt").variables
    assert (variables["a"].tolist(), variables["b"].tolist()) == ([-3, 5, 1.5], [4, 2, -2])


@pytest.mark.parametrize("content", [as_csv(), JSON_LINES, "1+1=2\n"])
def test_a_separator_that_does_nothing_is_refused(read, content):
    with pytest.raises(InputError, match="separator does not apply"):
        read(content, "data.txt", separator="->")


def test_a_json_boolean_keeps_its_spelling(read):
    assert read('{"prompt": "1<2 is", "answer": true}').answers == ["true"]


def test_answers_may_be_missing(read):
    unanswered = read("1+1=\n2+2=\n", "a.txt")
    assert (unanswered.prompts, unanswered.answers) == (["1+1=", "2+2="], None)
    for problems in (
        read("One, two\nThree \n", "a.txt"),
        jaxfourier.problems(["One, two", "Three "]),
    ):
        assert (problems.prompts, problems.answers) == (["One, two", "Three "], None)


def test_columns_are_renamed_and_splits_are_read(read):
    text = "q,answer,gold,Corrupt Prompt,split\nA,x,1,B,Train\nC,y,2,,val\n"
    problems = read(text, columns={"prompt": "Q", "answer": "gold"})
    assert (problems.answers, problems.corrupt_prompts) == (["1", "2"], ["B", None])
    assert problems.to_frame()["original_answer"].tolist() == ["x", "y"]
    assert {name: rows.tolist() for name, rows in problems.splits.items()} == {
        "train": [0],
        "validation": [1],
    }


@pytest.mark.skipif(not GREATER_THAN.exists(), reason="Hanna et al.'s file is not here.")
def test_the_greater_than_prompts():
    with pytest.raises(InputError, match=r"'clean', 'corrupted', 'label'.*--column prompt=NAME"):
        jaxfourier.problems(GREATER_THAN)
    names = {"prompt": "clean", "corrupt_prompt": "corrupted"}
    problems = jaxfourier.problems(GREATER_THAN, columns=names)
    assert problems.prompts == pd.read_csv(GREATER_THAN)["clean"].tolist()
    assert problems.variables["label"][:2].tolist() == [52, 42]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer\n1+1=,2\n", "no column prompt.*'question', 'answer'.*--column prompt="),
        ('{"question": "a"}', "no column prompt.*'question'"),
        ("1+1=,2\n", "no header"),
        ("prompt,answer\na,1\n,2\n", "Line 3 of .*data.csv has an empty prompt"),
        ('prompt,answer\n"a\nb",1\nc,\n', "Line 4 of .* has an empty answer"),
        ("prompt,answer\none, two,3\n", "Line 2 .* more cells"),
        ('prompt,answer\n"a,1\nb,2\n', "Line 2 .* not valid CSV"),
        ("prompt, answer\nToday is, Monday\n", "Line 2 .* not clear whether that space"),
        ("prompt,answer,Answer\na,1,2\n", "more than one column answer"),
        ("prompt,answer,split\na,1,holdout\n", "Line 2 .* split 'holdout'"),
        ("prompt,answer,corrupt_answer\na,1,2\n", "no column corrupt_prompt"),
        ('{"prompt": "a"}\n{"prompt": "b', "Line 2 .* not valid JSON"),
        ('[{"prompt": "a"},', "does not end"),
        ('{"prompt": "a", "answer": [1, 2]}', "must be one text"),
        ("1+1=2\n2+2\n", "Line 2 .* has no '='"),
        ("2+2\n1+1=2\n3+3=6\n", "Line 1 .* has no '='"),
        ("One\nTwo\nLet x=1 and\n", "Line 1 .* prompts alone"),
        ('{"prompt": "a"}\n["b", "c"]', "Line 2 .* is a list"),
        ("1+1=2\n=4\n", "Line 2 .* empty prompt"),
        ("prompt,answer\n", "has no problems"),
        ("\n", "is empty"),
        ("prompt,answer\né,1\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_bad_data_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_an_answer_must_be_one_of_the_classes():
    rows = [{"prompt": "a", "answer": " Monday"}, {"prompt": "b", "answer": "Friday"}]
    with pytest.raises(InputError, match=r"Row 1 .*'Friday'.*' Friday' differs in spaces"):
        jaxfourier.problems(rows, classes=[" Monday", " Friday"])
    for classes in ("ab", {"a", "b"}, ["a"], ["a", "a"]):
        with pytest.raises(InputError, match="classes"):
            jaxfourier.problems(rows, classes=classes)


def test_the_limits_hold(read, monkeypatch):
    monkeypatch.setattr(columns, "MAX_PROBLEMS", 2)
    with pytest.raises(InputError, match="limit of 2 problems"):
        read("1=1\n" * 3)
    monkeypatch.setattr(problem_files, "MAX_FILE_BYTES", 7)
    with pytest.raises(InputError, match="over the limit"):
        read("1=1\n" * 2)


@pytest.mark.parametrize(("cell", "kind"), [("1.2E+03", "i"), ("1200.5", "f"), ("1e30", "f")])
def test_a_variable_is_whole_however_its_numbers_are_written(cell, kind):
    problems = jaxfourier.problems([{"prompt": "x", "n": "7"}, {"prompt": "y", "n": cell}])
    assert problems.variables["n"].dtype.kind == kind
    assert problems.variables["n"].tolist() == [7, float(cell)]
