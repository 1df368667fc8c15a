"""Which column of a file of answers is which, and which operation a row is of."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from jaxfourier.errors import InputError, require_choice

NAMES = ("a", "b", "operands", "answer", "task", "model")
CUT_OFF_REASONS = (
    *("length", "max_tokens", "max_output_tokens", "max_new_tokens", "token_limit"),
    *("model_length", "model_context_window_exceeded", "content_filter", "safety"),
)
"""What the providers of models call a reply that the model did not finish."""

_ENDING_COLUMN = re.compile(r"(?:finish|stop|done)[ _-]?reasons?\Z")
_REPLY_COLUMN = re.compile(
    r"(?:response|resp|reply|replies|output|completion|prediction|predicted|(?<![a-z])pred|generation"
    r"|generated|guess|(?:model|llm|assistant|extracted|parsed)[ _-]?answer)s?"
    r"(?:[ _.-]?(?:text|content|raw|answer|value|\d+))?\Z"
)
# As in "expected_output" and "max_output".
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
_BY_WORD = {word: name for name, words in _OPERATIONS.items() for word in words.split()}
# Outside a column of operations, these are as likely to mean something else.
_CLEAR = {
    word: it for word, it in _BY_WORD.items() if word not in ("exp", "prod", "diff", "mod", "x")
}
_WORD = r"\w[\w-]*"
_NOT_WHOLE = {"float", "decimal", "real", "fraction"}

Fields = Mapping[str, str]


def column_name(text: str) -> str:
    return text.strip().lstrip("\ufeff#").strip(' "').lower()


class Columns:
    """Ours, and the file's own names for them."""

    def __init__(self, given: Mapping[str, str] | None = None) -> None:
        if not isinstance(given := given or {}, Mapping):
            raise InputError('columns maps our names to the file\'s, as in {"answer": "reply"}.')
        self._given = {column_name(str(it)): column_name(str(given[it])) for it in given}
        for name, theirs in self._given.items():
            require_choice("column", name, NAMES)
            if not theirs and name != "task":  # That one may be none.
                raise InputError(f"--column {name} needs the file's name for it: {name}=THEIRS.")
        if "operands" in self._given and self._given.keys() & {"a", "b"}:
            raise InputError("--column names both operands and a or b. Keep one of the two ways.")
        if len(set(self._given.values())) < len(self._given):
            raise InputError(
                "--column names one of the file's columns twice. For a column that holds a and b, "
                "use operands=THEIRS."
            )

    def __getitem__(self, name: str) -> str:
        return self._given.get(name, "" if name in self._given.values() else name)

    def are_joined(self, found: Collection[str]) -> bool:
        """Whether one column holds both operands."""
        if self._given.keys() & {"a", "b", "operands"}:
            return "operands" in self._given
        return self["operands"] in found and not (self["a"] in found and self["b"] in found)

    def needed(self, found: Collection[str]) -> list[str]:
        operands = ["operands"] if self.are_joined(found) else ["a", "b"]
        return list(dict.fromkeys([*operands, "answer", *filter(self._given.get, self._given)]))

    def missing(self, found: Collection[str]) -> list[str]:
        return [name for name in self.needed(found) if not self[name] or self[name] not in found]

    def advice(self, found: Sequence[str]) -> str:
        """For a file that lacks some."""
        missing = self.missing(found)
        lacked = " and no ".join(self[name] or name for name in missing)
        flags = " ".join(f"--column {name}=NAME" for name in missing)
        joined = " For a column that holds both a and b, use --column operands=NAME."
        return (
            f"has no column {lacked}. Its columns are {', '.join(map(ascii, found)):.600}. "
            f"Say which to use: {flags}.{joined * ('a' in missing)}"
        )

    def rival_answer_column(self, found: Sequence[str]) -> str | None:
        """Return a column that may hold the model's reply, if none was chosen as the answer.

        Beside such a column, `answer` often holds the right answer, which would score 100%.
        """
        if "answer" in self._given:
            return None
        free = (key for key in found if key not in self._given.values())
        replies = (key for key in free if _REPLY_COLUMN.search(key) and not _NOT_A_REPLY.match(key))
        return next(replies, None)

    def model_column(self, found: Collection[str]) -> str:
        others = () if "model" in self._given else _MODEL_COLUMNS
        return next((key for key in (self["model"], *others) if key in found), "")

    def task_column(self, rows: Sequence[Fields]) -> str:
        """The one that is called so, or else one whose labels name operations."""
        if "task" in self._given:
            return self["task"]
        used = {self[name] for name in NAMES if name != "task"}
        free = [key for key in dict.fromkeys(key for row in rows for key in row) if key not in used]
        if called := [key for key in _TASK_COLUMNS if key in free]:
            return called[0]
        for key in sorted(free, key=lambda key: key not in _LABEL_COLUMNS):
            labels = Counter(row.get(key, "") for row in rows)
            if key not in _LABEL_COLUMNS:  # Free text, in which a sign may stand for nothing.
                labels = Counter({it: n for it, n in labels.items() if re.fullmatch(_WORD, it)})
            named = {label: operation_in(label, _CLEAR) for label in labels}
            count = sum(labels[label] for label, operation in named.items() if operation)
            # Labels such as "simple sum" and "carry" are all of one task.
            has_other = bool(set(named.values()) - {None, "addition"})
            if key == "variant" and count:
                return key
            if has_other and (key in _LABEL_COLUMNS or count > len(rows) / 2):
                return key
        return ""


def is_cut_off(fields: Fields) -> bool:
    """Return whether a row says that its reply was cut off."""
    endings = (value for key, value in fields.items() if _ENDING_COLUMN.search(key))
    # Some clients write the name of an enum, such as "FinishReason.MAX_TOKENS".
    reasons = (column_name(ending).rpartition(".")[2] for ending in endings)
    is_flagged = column_name(fields.get("truncated", "")) in ("true", "1", "1.0", "yes")
    return is_flagged or any(reason in CUT_OFF_REASONS for reason in reasons)


def operation_in(label: str, known: Mapping[str, str] = _BY_WORD) -> str | None:
    """As in "add", "int_add", "intAdd", "3-digit products" and "*"."""
    found = re.findall("[A-Z]?[a-z]{2,}|[A-Z]{2,}(?![a-z])", label)
    words = {
        label.strip(),
        *(word.lower().removesuffix(end) for word in found for end in ("", "s")),
    }
    if not (operations := sorted({known[word] for word in words if word in known})):
        return None
    return " and ".join(operations) + " of fractions" * bool(words & _NOT_WHOLE)
