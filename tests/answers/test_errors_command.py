import csv
import json
import subprocess
import sys

import pytest
from scipy.stats import binomtest

import jaxfourier
from jaxfourier.answers import reading
from tests.support import invoke

ROWS = [(15, 93, "108"), (20, 31, "61"), (7, 8, "16"), (100, 200, "280"), (1, 2, "no idea")]
CSV = "a,b,answer\n" + "".join(f"{a},{b},{answer}\n" for a, b, answer in ROWS)
OBJECTS = [{"a": a, "b": b, "answer": answer} for a, b, answer in ROWS]
JSONL = "".join(json.dumps(each) + "\n" for each in OBJECTS)
COUNTS = {"total": 5, "wrong": 3, "unparsed": 1, "multiple_of_10": 2}


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "answers.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def errors(*arguments):
    return invoke("errors", *arguments)


SAVED_AS = {
    "clean": CSV,
    "semicolons": CSV.replace(",", ";").replace("108", "108,0"),
    "tabs in UTF-16": CSV.replace(",", "\t").encode("utf-16"),
    "byte-order mark": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows-1252": ("Réponses\n" + CSV).encode("cp1252"),
    "case and spaces": CSV.replace("a,b,answer", 'A, "B" ,Answer').replace(",6", ", 6"),
    "blank rows": CSV.replace("\n", "\n\n,,\n"),
    "title": 'Answers of "our, model; 2026\n\n' + CSV,
    "floats": CSV.replace("15,93,108", "15.0,93.0,108.0"),
    "sentence": CSV.replace("108", '"Well,\n15 + 93 = 108."'),
    "questions": CSV.replace("answer\n", "answer,q\n")
    .replace("8\n", "8,1 times 2\n")
    .replace("1\n", "1,3 plus 4\n")
    .replace("6\n", "6,5 plus 6\n"),
    "other columns": "".join(f"x,{line},\n" for line in CSV.splitlines()),
    "joined files": CSV.replace("7,8", "a,b,answer\n7,8"),
    "fenced": f"```csv\n{CSV}# The end\n```\n",
    "lines": JSONL,
    "array": json.dumps(OBJECTS),
    "indented array": f"Title\n```json\n{json.dumps(OBJECTS, indent=2)}\n```\n",
    "array of lines": "[\n" + ",\n".join(JSONL.splitlines()) + "\n]",
    "joined arrays": json.dumps(OBJECTS[:2]) + json.dumps(OBJECTS[2:]),
    "indented objects": "\n".join(json.dumps(each, indent=2) for each in OBJECTS),
    "fenced lines": f"```json\n{JSONL}```\n",
    "loose lines": "\ufeffTitle\n\n" + JSONL.replace('"108"', "108.0").replace('"a"', '"A"'),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_files_as_people_save_them_give_the_same_result(saved, name):
    document = json.loads(errors(saved(SAVED_AS[name]), "--json").stdout)
    assert {key: document[key] for key in COUNTS} == COUNTS
    assert document["histogram"] == {"-20": 1, "1": 1, "10": 1}
    assert document["by_last_digit"] == [2, 1, 0, 0, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ('Title\na,b,answer\n1,2,"x\ny"\n\n30,36,1,080\nx,2,3\n4,5\n1,2,3\n', [3, 6, 7, 8]),
        (JSONL + '[1]\n{"a": 1, "b": 2, "answer": null}\n{"a": 1, "b": 2, "an', [5, 6, 7, 8]),
        ("a,b,answer,truncated\n15,93,10,TRUE\n15,93,108,FALSE\n", [2]),
        ("\n" + json.dumps([*OBJECTS, [7], None], indent=1), [23, 28, 31]),
    ],
)
def test_unreadable_rows_are_counted_and_listed(saved, content, lines):
    document = jaxfourier.file_errors(saved(content))
    assert [row["line"] for row in document["unparsed_answers"]] == lines
    assert document["unparsed"] == len(lines)
    assert all(f"line {line}, " in errors(saved(content)).stdout for line in lines)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", [], "It is empty"),
        ("x,y,answer\n1,2,3\n", [], "are 'x', 'y', 'answer'. Say which to use: --column a=NAME"),
        (b"PK\x03\x04\x00\xff", [], "no columns a, b and answer"),
        ("a,b,answer\n", [], "no answers"),
        ("a,b,answer\nx,y,3\n", [], "Line 2"),
        ("a,b,answer,Answer\n1,2,3,4\n", [], "more than one column answer"),
        ('a,b,answer\n1,2,"3\n4,5,9\n', [], "Line 2"),
        (json.dumps(OBJECTS, indent=1)[:-2], [], "Line 26"),
        ('[{"x": 1, "answer": 3}]', [], "no column a and no b"),
        (CSV, ["--column", "reply=answer"], "no column 'reply'"),
        (CSV, ["--column", "model=who"], "no column who"),
        (CSV, ["--column", "answer"], "answer=THEIRS"),
        (CSV, ["--column", "a=b", "--column", "a=x"], "one name twice"),
        ("a,b,answer,variant\n6,3,3,gcd\n6,3,6,lcm\n6,3,18,mul\n", [], "mixes"),
        *(
            (f"a,b,answer,kind\n6,3,9,{sums}\n6,3,18,{products}\n", [], "mixes")
            for sums, products in [
                "+*",
                ("add_2x2", "mul_2x2"),
                ("intAdd", "intMul"),
                ("Sums", "PRODUCTS"),
            ]
        ),
        ("a,b,answer,op\n6,3,2,/\n", [], "the task 'division'"),
        ("a,b,answer,kind\n6,3,18,int_mul\n", ["--task", "addition"], "is multiplication"),
        (CSV, ["--task", "sharding"], "multiplication"),
        ("a,b,answer,task\n2,3,6,multiplication\n", ["--task", "addition"], "Leave out --task"),
        ("a,b,answer,task\n2,3,6,multiplication\n2,3,5,rpn\n", [], "mixes"),
        (CSV + " " * 1000, [], "limit"),
    ],
)
def test_bad_input_is_named(saved, tmp_path, monkeypatch, content, options, message):
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 1000)
    result = errors(saved(content), "--out", tmp_path / "out", *options)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_long_reply_is_read_and_the_csv_modules_limit_is_restored(saved):
    before, thoughts = csv.field_size_limit(), "Let me think. " * 12_000
    assert len(thoughts) > before
    path = saved(f'a,b,answer\n15,93,"<think>{thoughts}</think>118"\n')
    assert jaxfourier.file_errors(path)["histogram"] == {"10": 1}
    with pytest.raises(jaxfourier.InputError, match="quotation marks"):
        jaxfourier.file_errors(saved(f'a,b,answer\n15,93,"{thoughts}'))
    assert csv.field_size_limit() == before


@pytest.mark.parametrize("column", ["model", "Model_Name"])
def test_each_model_has_its_own_counts(saved, tmp_path, caplog, column):
    path = saved(f"a,b,answer,{column}\n1,2,3,big\n1,2,13,small\n1,3,5,small\nx,3,4,big\n1,3,4,\n")
    document = jaxfourier.file_errors(path)
    assert (document["total"], document["models"]) == (5, ["big", "small"])
    assert {
        name: (each["total"], each["unparsed"], each["histogram"])
        for name, each in document["by_model"].items()
    } == {"": (1, 0, {}), "big": (2, 1, {}), "small": (2, 0, {"1": 1, "10": 1})}
    assert "pool 3 models" in caplog.text
    text = " ".join(errors(path, "--out", tmp_path).stdout.split())
    assert "big 2 1 0 1 0 - small 2 0 2 0 1 9.5% to 90.5%" in text
    assert "50.0% off by a multiple of 10" in (tmp_path / "errors.svg").read_text("utf-8")


def test_one_name_is_two_models_if_ask_was_set_up_differently(saved, caplog):
    line = OBJECTS[0] | {"model": "m", "via": "local", "questions": "q", "format": 1, "shots": 0}
    # Resumed after an upgrade, and torn by a kill.
    same = "\n".join([json.dumps(line), json.dumps(line | {"fingerprint": "f"}), '{"a'])
    assert list(jaxfourier.file_errors(saved(same))["by_model"]) == ["m"]
    assert "pool" not in caplog.text
    joined = saved(json.dumps([line, line | {"shots": 4}]))
    assert list(jaxfourier.file_errors(joined)["by_model"]) == ["m (shots 0)", "m (shots 4)"]
    joined = saved(json.dumps([line, line | {"reasoning_effort": "low"}]))
    names = ["m (reasoning_effort default)", "m (reasoning_effort low)"]
    assert list(jaxfourier.file_errors(joined)["by_model"]) == names


def test_paths_that_cannot_be_used(tmp_path):
    (own := tmp_path / "errors.json").write_text(JSONL)
    for arguments in ([tmp_path], [tmp_path / "missing.csv"], [own, "--out", tmp_path]):
        assert errors(*arguments).exit_code == 2
    assert own.read_text() == JSONL


def test_multiplication(saved):
    products = saved("a,b,answer\n6,7,42\n6,8,58\n")
    assert jaxfourier.file_errors(products, task="multiplication")["histogram"] == {"10": 1}
    recorded = saved('{"a": 6, "b": 8, "answer": "58", "task": "multiplication"}')
    assert jaxfourier.file_errors(recorded)["histogram"] == {"10": 1}


@pytest.mark.parametrize(("count", "total"), [(0, 7), (7, 7), (2, 3), (93, 1000)])
def test_the_interval_is_wilsons(saved, count, total):
    path = saved("a,b,answer\n" + "1,2,13\n" * count + "1,2,4\n" * (total - count))
    share = jaxfourier.file_errors(path)["multiple_of_10_share"]
    assert (share["low"], share["high"]) == pytest.approx(
        binomtest(count, total).proportion_ci(0.95, "wilson")
    )


def test_without_wrong_answers_the_share_is_null(saved):
    share = jaxfourier.file_errors(saved("a,b,answer\n1,2,3\n"))["multiple_of_10_share"]
    assert share == {"value": None, "low": None, "high": None, "chance": 0.1}


def test_text_and_figure(saved, tmp_path):
    result = errors(saved(CSV), "--out", tmp_path / "out")
    assert "2 of 3, or 66.7% (95% interval 20.8% to 93.9%; chance 10%)" in result.stdout
    written = json.loads((tmp_path / "out/errors.json").read_text())
    assert written == jaxfourier.file_errors(saved(CSV))
    assert "66.7% off by a multiple of 10" in (tmp_path / "out/errors.svg").read_text("utf-8")


def test_the_counts_wait_for_no_large_library(saved):
    script = (
        "import sys, jaxfourier.cli; jaxfourier.file_errors(sys.argv[1]); "
        "print({'jax', 'openai', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, saved(CSV)]).strip() == b"set()"


def test_an_unknown_task_is_not_scored_as_a_sum(tmp_path):
    (tmp_path / "answers.csv").write_text("a,b,answer,task\n6,3,2,division\n")
    with pytest.raises(jaxfourier.InputError, match="name the task 'division'"):
        jaxfourier.file_errors(tmp_path / "answers.csv")


BENCHMARK = [
    {"model": "m", "variant": variant, "operands": operands, "raw_response": reply}
    for variant, operands, reply in [
        ("int_add", [37, 76], "113"),
        ("int_add", [1_000, 76], "1,086"),
        ("int_add", [1, 2, 3], "6"),
        ("int_mul", [2, 3], "6"),
        ("float_add", [1.0, 2.0], "3.0"),
        ("gcd", [4, 6], "2"),
    ]
]


@pytest.mark.parametrize("form", ["lines", "[{}]", "({})", "{}"])
def test_another_groups_columns_and_operations(saved, form):
    text = "".join(json.dumps(row) + "\n" for row in BENCHMARK)
    if form != "lines":
        text = "Model;Variant;Operands;Raw_Response\n" + "".join(
            f"m;{variant};{form.format(', '.join(map(str, operands)))};{reply}\n"
            for _, variant, operands, reply in map(dict.values, BENCHMARK)
        )
    file, columns = saved(text), {"answer": "raw_response"}
    with pytest.raises(jaxfourier.InputError, match=r"'raw_response'.*--column answer=NAME"):
        jaxfourier.file_errors(file)
    with pytest.raises(jaxfourier.InputError, match=r"mixes.*--task"):
        jaxfourier.file_errors(file, columns=columns)
    flags = "--column", "answer=raw_response", "--task", "addition", "--json"
    found = json.loads(errors(file, *flags).stdout)
    assert [found[key] for key in COUNTS] == [3, 1, 1, 1]
    assert found["other_tasks"] == {"float_add": 1, "gcd": 1, "int_mul": 1}
    assert jaxfourier.file_errors(file, columns=columns, task="multiplication")["accuracy"] == 1


@pytest.mark.parametrize(
    "column", ["response", "Reply", "raw_output", "completion", "prediction", "modelAnswer"]
)
def test_answer_beside_a_reply_column_is_ambiguous(saved, column):
    file = saved(json.dumps({"a": 15, "b": 93, "answer": 108, column: "118"}))
    result = errors(file)
    assert result.exit_code == 2
    assert f"--column answer={column.lower()} or --column answer=answer" in result.stderr
    assert jaxfourier.file_errors(file, columns={"answer": column})["histogram"] == {"10": 1}
    assert jaxfourier.file_errors(file, columns={"answer": "answer"})["accuracy"] == 1


def test_columns_about_a_reply_are_not_replies(saved):
    file = saved("a,b,answer,response_time,completion_tokens,expected_output\n15,93,118,2,3,108\n")
    assert jaxfourier.file_errors(file)["histogram"] == {"10": 1}


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (["93,15,78"], "--task subtraction"),
        (["93,15,93 - 15 = 78", "50,8,no idea"], "--task subtraction"),
        (["15,93,78"], "--task subtraction --column a=b --column b=a"),
        (["93,15,1385", "26,43,1128", "27,43,1161", "20,0,20"], "--task multiplication"),
    ],
)
def test_answers_to_another_operation_are_not_scored_as_sums(saved, rows, flags):
    file = saved("a,b,answer\n" + "\n".join(rows))
    result = errors(file)
    assert (result.exit_code, f"Give {flags}, or" in result.stderr) == (2, True), result.stderr
    assert json.loads(errors(file, *flags.split(), "--json").stdout)["accuracy"] > 0
    as_sums = jaxfourier.file_errors(file, task="addition")
    assert (as_sums["task"], as_sums["total"]) == ("addition", len(rows))


def test_a_few_answers_to_another_operation_are_wrong_sums(saved, caplog):
    assert jaxfourier.file_errors(saved(CSV + "93,15,78\n"))["wrong"] == 4
    assert "Is this" not in caplog.text
    assert jaxfourier.file_errors(saved("a,b,answer\n93,15,108\n93,14,79\n"))["wrong"] == 1
    assert "Is this --task subtraction?" in caplog.text


@pytest.mark.parametrize(
    ("column", "reason", "is_cut"),
    [
        ("finish_reason", "length", True),
        ("finish_reason", ["content_filter"], True),
        ("stop_reason", "max_tokens", True),
        ("finishReason", "FinishReason.MAX_TOKENS", True),
        ("done_reason", "length", True),
        ("finish_reason", "stop", False),
        ("stop_reason", 128009, False),
    ],
)
def test_a_providers_reason_for_stopping_marks_a_cut(saved, column, reason, is_cut):
    row = {"a": 15, "b": 93, "answer": "10", column: reason}
    found = jaxfourier.file_errors(saved(json.dumps(row)))
    assert (found["truncated"], found["unparsed"], found["wrong"]) == (is_cut, is_cut, not is_cut)


@pytest.mark.parametrize("as_csv", [False, True])
def test_a_list_of_one_reply_is_that_reply(saved, as_csv):
    answers = [["118"], [118], [["So:\n118"]], ["The answer is 108.", "no"], [["108", "108"]], []]
    text = "\n".join(json.dumps({"a": 15, "b": 93, "answer": answer}) for answer in answers)
    if as_csv:  # As pandas writes lists.
        text = "a,b,answer\n" + "".join(f'15,93,"{answer}"\n' for answer in answers)
    found = jaxfourier.file_errors(saved(text))
    assert (found["histogram"], found["unparsed"]) == ({"10": 3}, 3)
    assert found["unparsed_answers"][0]["reason"] == "a list of several replies"


def test_a_named_column_takes_the_place_of_its_namesake(saved):
    file = saved("x,y,answer,reply\n1,2,3,13\n")
    assert (
        jaxfourier.file_errors(file, columns={"a": "X", "b": "y", "answer": "reply"})["wrong"] == 1
    )


@pytest.mark.parametrize(
    ("header", "cells", "columns"),
    [
        ("env,variant", ["prod,exp1"] * 2, {}),
        ("task,engine", ["RPN,multi-times"] * 2, {}),
        ("category,note", ["simple sum,-", "carry,-"], {}),
        ("kind", ["times", "div"], {"task": ""}),
    ],
)
def test_other_labels_are_no_operations(saved, header, cells, columns):
    file = saved(f"a,b,answer,{header}\n" + "".join(f"2,3,5,{own}\n" for own in cells))
    found = jaxfourier.file_errors(file, columns=columns)
    assert (found["total"], found["accuracy"]) == (2, 1)
