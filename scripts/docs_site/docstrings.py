"""A griffe extension that prepares our docstrings and signatures for mkdocstrings.

Our docstrings are in Google's style, with three differences: an example has no heading, one entry
may describe several names, and a dataclass may describe each field below that field. Signatures
show their defaults as values and their parameters have no annotations, since
both would name private objects.
"""

import re
import textwrap
from typing import Any

import griffe

_EXAMPLES = re.compile(r"^>>> .*", re.MULTILINE | re.DOTALL)
_SEVERAL_NAMES = re.compile(r"^    \w+(?:, \w+)+(?=:)", re.MULTILINE)
_ARRAY_TYPES = {"Bool", "Complex", "Float", "Int", "Num", "Shaped"}


class OurDocstrings(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        # The star imports for type checkers also bring in names that are not public.
        for name, member in list(pkg.members.items()):
            if member.is_alias and name not in pkg.exports:
                del pkg.members[name]

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        for parameter in func.parameters:
            parameter.annotation = None
            parameter.default = _with_values(parameter.default, func)
        func.returns = _with_shapes(_with_values(func.returns, func))
        _add_examples_heading(func)

    def on_attribute(self, *, attr: griffe.Attribute, **_: Any) -> None:
        _add_examples_heading(attr)

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        cls.docstring = cls.docstring or griffe.Docstring("", parent=cls)
        if "__init__" in cls.members:
            # Parsing the class's docstring copies the annotations of these parameters.
            self.on_function(func=cls["__init__"])
        _add_examples_heading(cls)
        # Griffe reads the text after a space as the attribute's type.
        cls.docstring.value = _SEVERAL_NAMES.sub(
            lambda names: names[0].replace(", ", ","), cls.docstring.value
        )
        sections = cls.docstring.parsed
        if not any(isinstance(section, griffe.DocstringSectionAttributes) for section in sections):
            sections.append(griffe.DocstringSectionAttributes(_fields(cls)))
        for section in sections:
            if isinstance(section, griffe.DocstringSectionAttributes):
                for entry in section.value:
                    _describe_type(entry, cls)
        sections[:] = filter(None, sections)


def _add_examples_heading(owner: griffe.Object) -> None:
    if owner.docstring is not None:
        owner.docstring.value = _EXAMPLES.sub(
            lambda examples: f"Examples:\n{textwrap.indent(examples[0], '    ')}",
            owner.docstring.value,
        )


def _fields(cls: griffe.Class) -> list[griffe.DocstringAttribute]:
    """Return the public fields of a dataclass, starting with the inherited ones."""
    fields = {
        name: member
        for base in [*reversed(cls.mro()), cls]
        for name, member in base.members.items()
        if member.is_attribute and "instance-attribute" in member.labels and member.annotation
    }
    return [
        griffe.DocstringAttribute(
            name, description=field.docstring.value if field.docstring else ""
        )
        for name, field in fields.items()
        if not name.startswith("_")
    ]


def _describe_type(entry: griffe.DocstringAttribute, cls: griffe.Class) -> None:
    names = entry.name.split(",")
    entry.name = ", ".join(names)
    members = [cls.all_members[name] for name in names if name in cls.all_members]
    types = [_with_shapes(_with_values(member.annotation, cls)) for member in members]
    entry.annotation = types[0] if len(set(map(str, types))) == 1 else None


def _with_values(expression: Any, scope: griffe.Object) -> Any:
    """Return the value of a constant or a type alias, and any other expression as it is."""
    if isinstance(expression, griffe.ExprTuple):
        elements = []
        for element in expression.elements:
            if isinstance(element, griffe.ExprVarPositional):
                unpacked = _with_values(element.value, scope)
                is_dictionary = isinstance(unpacked, griffe.ExprDict)
                elements += getattr(unpacked, "keys" if is_dictionary else "elements", [element])
            else:
                elements.append(_with_values(element, scope))
        return griffe.ExprTuple(elements)
    target = _target(expression, scope)
    if target is not None and target.is_attribute and target.value is not None:
        return _with_values(target.value, scope)
    return expression


def _with_shapes(annotation: Any) -> Any:
    """Write `Float[np.ndarray, "layers neurons"]` as `array (layers, neurons)`."""
    if isinstance(annotation, griffe.ExprBinOp):
        left, right = _with_shapes(annotation.left), _with_shapes(annotation.right)
        return griffe.ExprBinOp(left, annotation.operator, right)
    if isinstance(annotation, griffe.ExprTuple):
        return griffe.ExprTuple(list(map(_with_shapes, annotation.elements)), annotation.implicit)
    if isinstance(annotation, griffe.ExprSubscript):
        if str(annotation.left) not in _ARRAY_TYPES:
            return griffe.ExprSubscript(annotation.left, _with_shapes(annotation.slice))
        axes = str(annotation.slice.elements[1]).strip("'").split()
        return "array" if axes == ["..."] else f"array ({', '.join(axes)})"
    return "array" if str(annotation) == "np.ndarray" else annotation


def _target(expression: Any, scope: griffe.Object) -> griffe.Object | None:
    """Return the object of our package that an expression names, if there is one."""
    if not isinstance(expression, griffe.ExprName | griffe.ExprAttribute):
        return None
    try:
        target = scope.modules_collection[expression.canonical_path]
        return target.final_target if target.is_alias else target
    except (KeyError, griffe.AliasResolutionError):
        return None
