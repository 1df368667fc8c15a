"""Counts the kernels of a compiled GPU program, and the bytes that they read and write.

A kernel reads each operand once and writes each result once, but for the parts that it skips.
Caches are ignored, so this counts work. It is no timing.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.S | re.M)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)$", re.M)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_WORKSPACE = re.compile(r"s8\[\d+\]")  # cuBLAS's.
_NO_KERNEL = {"parameter", "constant", "get-tuple-element", "tuple", "bitcast", "opt-barrier"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}
"""With the place of the update among the operands."""


class Instruction(NamedTuple):
    name: str
    shape: str
    operation: str
    operands: list[str]
    arguments: str
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(
            max(1, int(bits or 8) // 8) * math.prod(int(n) for n in sizes.split(",") if n)
            for bits, sizes in _ARRAY.findall(_WORKSPACE.sub("", self.shape))
        )

    def called(self, *keys: str) -> list[str]:
        found = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*|[%\w.-]+)", self.attributes)
        return re.findall(r"[\w.-]+", " ".join(found))


Computation = dict[str, Instruction]


@dataclass(frozen=True)
class Kernel:
    instruction: Instruction
    bytes: int
    products: list[str]
    """The operand type of each matrix product in it."""


class Traffic(NamedTuple):
    kernels: int
    bytes: int
    products: dict[str, int]
    """How many matrix products there are, by their operands' type."""


class Program:
    def __init__(self, text: str) -> None:
        self._computations: dict[str, Computation] = {}
        for is_entry, name, body in _COMPUTATION.findall(text):
            self._computations[name] = {
                own: Instruction(own, shape, op, re.findall(r"%([\w.-]+)", given), given, rest)
                for own, shape, op, given, rest in _INSTRUCTION.findall(body)
            }
            if is_entry:
                self._entry = name

    def step_kernels(self) -> list[Kernel]:
        """Of one pass through the loop over steps, and so of every pass of the loops inside it."""
        [steps] = (
            at
            for at in self._computations[self._entry].values()
            if at.operation == "while" and _passes(at) is None
        )
        return [at for name in steps.called("body", "condition") for at in self._kernels(name)]

    def step_traffic(self) -> Traffic:
        kernels = self.step_kernels()
        products = Counter(kind for kernel in kernels for kind in kernel.products)
        return Traffic(len(kernels), sum(kernel.bytes for kernel in kernels), dict(products))

    def _kernels(self, name: str) -> Iterator[Kernel]:
        computation = self._computations[name]
        for at in computation.values():
            if at.operation == "while":
                if (passes := _passes(at)) is None:
                    raise ValueError(f"The compiler does not know how often {at.name} goes round.")
                yield from passes * list(self._kernels(*at.called("body")))
            elif at.operation == "conditional":
                names = at.called("branch_computations", "true_computation", "false_computation")
                branches = (list(self._kernels(branch)) for branch in names)
                yield from max(branches, key=lambda own: sum(kernel.bytes for kernel in own))
            elif at.operation in ("call", "async-start"):
                yield from self._kernels(*at.called("to_apply", "calls"))
            elif at.operation in ("fusion", "fusion-start"):
                [fused] = (self._computations[name] for name in at.called("calls"))
                yield Kernel(at, self._fusion_bytes(at, fused), self._products(fused))
            elif at.operation not in _NO_KERNEL and not at.operation.endswith("-done"):
                read = sum(computation[operand].bytes for operand in set(at.operands))
                yield Kernel(at, read + at.bytes, _product(at, computation))

    def _fusion_bytes(self, fusion: Instruction, fused: Computation) -> int:
        parameters = {
            fusion.operands[int(at.arguments)]: at
            for at in fused.values()
            if at.operation == "parameter"
        }
        root = _root(fused)
        results = [fused[at] for at in root.operands] if root.operation == "tuple" else [root]
        read = sum(_read(parameter, fused) for parameter in parameters.values())
        return read + sum(_written(result, fused) for result in results)

    def _products(self, fused: Computation) -> list[str]:
        return [kind for at in fused.values() for kind in _product(at, fused)]


def _root(computation: Computation) -> Instruction:
    return next(reversed(computation.values()))


def _passes(loop: Instruction) -> int | None:
    found = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)
    return int(found[1]) if found else None


def _read(array: Instruction, fused: Computation) -> int:
    """All of it, unless the kernel only takes parts out of it, or updates it in place."""
    total = 0
    for user in (at for at in fused.values() if array.name in at.operands):
        is_first = array.name not in user.operands[1:]
        if user.operation == "bitcast":
            total += _read(user, fused)
        elif is_first and user.operation in _READS_A_PART:
            total += user.bytes
        elif is_first and user.operation in _WRITES_A_PART:
            total += _written(user, fused) * (user.operation == "scatter")
        else:
            return array.bytes
    return array.bytes if array is _root(fused) else min(total, array.bytes)


def _written(result: Instruction, fused: Computation) -> int:
    if result.operation == "bitcast":
        return _written(fused[result.operands[0]], fused)
    if result.operation in _WRITES_A_PART:
        return fused[result.operands[_WRITES_A_PART[result.operation]]].bytes
    return result.bytes


def _product(instruction: Instruction, computation: Computation) -> list[str]:
    if instruction.operation != "dot" and '"__cublas' not in instruction.attributes:
        return []
    kinds = {computation[at].shape.partition("[")[0] for at in instruction.operands[:2]}
    return ["f32" if "f32" in kinds else min(kinds)]
