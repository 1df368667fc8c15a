"""Identifies the columns of an answers file, and the operation that each row belongs to."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from jaxfourier.errors import InputError, require_choice

NAMES = ("a", "b", "operands", "answer", "task", "model")
CUT_OFF_REASONS = (
    *("length", "max_tokens", "max_output_tokens", "max_new_tokens", "token_limit"),
    *("model_length", "model_context_window_exceeded", "content_filter", "safety"),
)
"""The finish reasons with which model providers mark a reply that the model did not finish."""

_FINISH_REASON_COLUMN = re.compile(r"(?:finish|stop|done)[ _-]?reasons?\Z")
_REPLY_COLUMN = re.compile(
    r"(?:response|resp|reply|replies|output|completion|prediction|predicted|(?<![a-z])pred|generation"
    r"|generated|guess|(?:model|llm|assistant|extracted|parsed)[ _-]?answer)s?"
    r"(?:[ _.-]?(?:text|content|raw|answer|value|\d+))?\Z"
)
# Excludes names such as "expected_output" and "max_output".
_NOT_A_REPLY = re.compile(r"(?:expected|correct|target|gold|true|reference|max|num|has|is)[ _-]")
_TASK_COLUMNS = ("task", "operation", "operator", "op")
_MODEL_COLUMNS = ("model_name", "model name", "model_id", "modelname", "llm")
_LABEL_COLUMNS = ("variant", "type", "kind", "category")
_OPERATIONS = {
    "addition": "add addition sum plus +",
    "subtraction": "sub subtract subtraction minus diff difference - −",
    "multiplication": "mul mult multiply multiplication times prod product * × x",
    "division": "div divide division quotient / // ÷",
    "remainder": "mod modulo remainder %",
    "power": "pow power exp exponent ** ^",
}
_OPERATION_BY_WORD = {word: name for name, words in _OPERATIONS.items() for word in words.split()}
# Outside a column of operations, the excluded words are as likely to mean something else.
_UNAMBIGUOUS_WORDS = {
    word: name
    for word, name in _OPERATION_BY_WORD.items()
    if word not in ("exp", "prod", "diff", "mod", "x")
}
_WORD = r"\w[\w-]*"
_NOT_WHOLE = {"float", "decimal", "real", "fraction"}

Fields = Mapping[str, str]


def column_name(text: str) -> str:
    """Return a column's name in lower case, without surrounding spaces, quotes or a leading "#"."""
    return text.strip().lstrip("\ufeff#").strip(' "').lower()


class Columns:
    """Maps the standard column names in `NAMES` to the names that a file uses.

    `given` holds the names that the user chose. In the methods, `found` holds the names of the
    columns that the file has.
    """

    def __init__(self, given: Mapping[str, str] | None = None) -> None:
        if not isinstance(given := given or {}, Mapping):
            raise InputError('columns maps our names to the file\'s, as in {"answer": "reply"}.')
        self._chosen_names = {column_name(str(key)): column_name(str(given[key])) for key in given}
        for name, chosen_name in self._chosen_names.items():
            require_choice("column", name, NAMES)
            if not chosen_name and name != "task":  # An empty name means "no task column".
                raise InputError(f"--column {name} needs the file's name for it: {name}=THEIRS.")
        if "operands" in self._chosen_names and self._chosen_names.keys() & {"a", "b"}:
            raise InputError("--column names both operands and a or b. Keep one of the two ways.")
        if len(set(self._chosen_names.values())) < len(self._chosen_names):
            raise InputError(
                "--column names one of the file's columns twice. For a column that holds a and b, "
                "use operands=THEIRS."
            )

    def __getitem__(self, name: str) -> str:
        return self._chosen_names.get(name, "" if name in self._chosen_names.values() else name)

    def are_joined(self, found: Collection[str]) -> bool:
        """Return whether one column holds both operands."""
        if self._chosen_names.keys() & {"a", "b", "operands"}:
            return "operands" in self._chosen_names
        return self["operands"] in found and not (self["a"] in found and self["b"] in found)

    def needed(self, found: Collection[str]) -> list[str]:
        """Return the standard names of the columns that the file must have."""
        operands = ["operands"] if self.are_joined(found) else ["a", "b"]
        return list(
            dict.fromkeys(
                [*operands, "answer", *filter(self._chosen_names.get, self._chosen_names)]
            )
        )

    def missing(self, found: Collection[str]) -> list[str]:
        """Return the standard names of the needed columns that the file lacks."""
        return [name for name in self.needed(found) if not self[name] or self[name] not in found]

    def advice(self, found: Sequence[str]) -> str:
        """Return the part of an error message that lists the missing columns and the remedy."""
        missing = self.missing(found)
        missing_names = " and no ".join(self[name] or name for name in missing)
        flags = " ".join(f"--column {name}=NAME" for name in missing)
        operands_hint = ""
        if "a" in missing:
            operands_hint = " For a column that holds both a and b, use --column operands=NAME."
        return (
            f"has no column {missing_names}. Its columns are {', '.join(map(ascii, found)):.600}. "
            f"Say which to use: {flags}.{operands_hint}"
        )

    def rival_answer_column(self, found: Sequence[str]) -> str | None:
        """Return a column that may hold the model's reply, if none was chosen as the answer.

        Beside such a column, `answer` often holds the right answer, which would score 100%.
        """
        if "answer" in self._chosen_names:
            return None
        unused = (key for key in found if key not in self._chosen_names.values())
        replies = (
            key for key in unused if _REPLY_COLUMN.search(key) and not _NOT_A_REPLY.match(key)
        )
        return next(replies, None)

    def model_column(self, found: Collection[str]) -> str:
        """Return the column that names the model, or "" if there is none."""
        alternatives = () if "model" in self._chosen_names else _MODEL_COLUMNS
        return next((key for key in (self["model"], *alternatives) if key in found), "")

    def task_column(self, rows: Sequence[Fields]) -> str:
        """Return the column that names the operation, or "" if there is none.

        A column with a name such as "task" is preferred. Otherwise it is a column whose labels name
        operations.
        """
        if "task" in self._chosen_names:
            return self["task"]
        used = {self[name] for name in NAMES if name != "task"}
        unused = [
            key for key in dict.fromkeys(key for row in rows for key in row) if key not in used
        ]
        if task_columns := [key for key in _TASK_COLUMNS if key in unused]:
            return task_columns[0]
        for key in sorted(unused, key=lambda key: key not in _LABEL_COLUMNS):
            labels = Counter(row.get(key, "") for row in rows)
            if key not in _LABEL_COLUMNS:  # Free text, in which a symbol may mean nothing.
                labels = Counter(
                    {label: n for label, n in labels.items() if re.fullmatch(_WORD, label)}
                )
            operations = {label: operation_in(label, _UNAMBIGUOUS_WORDS) for label in labels}
            count = sum(labels[label] for label, operation in operations.items() if operation)
            # Labels such as "simple sum" and "carry" are all of one task.
            has_other_operation = bool(set(operations.values()) - {None, "addition"})
            if key == "variant" and count:
                return key
            if has_other_operation and (key in _LABEL_COLUMNS or count > len(rows) / 2):
                return key
        return ""


def is_cut_off(fields: Fields) -> bool:
    """Return whether a row says that its reply was cut off."""
    finish_values = (value for key, value in fields.items() if _FINISH_REASON_COLUMN.search(key))
    # Some clients write the name of an enum, such as "FinishReason.MAX_TOKENS".
    reasons = (column_name(finish_value).rpartition(".")[2] for finish_value in finish_values)
    is_flagged = column_name(fields.get("truncated", "")) in ("true", "1", "1.0", "yes")
    return is_flagged or any(reason in CUT_OFF_REASONS for reason in reasons)


def operation_in(label: str, known: Mapping[str, str] = _OPERATION_BY_WORD) -> str | None:
    """Return the operation that a label names, or None if it names none.

    Examples of labels are "add", "int_add", "intAdd", "3-digit products" and "*".
    """
    label_words = re.findall("[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])", label)
    words = {
        label.strip(),
        *(word.lower().removesuffix(suffix) for word in label_words for suffix in ("", "s")),
    }
    if not (operations := sorted({known[word] for word in words if word in known})):
        return None
    return " and ".join(operations) + (" of fractions" if words & _NOT_WHOLE else "")
