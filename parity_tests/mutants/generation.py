"""Generating the mutants of a module with Cosmic Ray's operators."""

import ast
import inspect
import re
from collections.abc import Iterator
from itertools import count
from types import ModuleType
from typing import NamedTuple

from cosmic_ray import plugins
from cosmic_ray.mutating import mutate_code

# The mutations that are plausible programming errors. The other operator swaps, such as + to <<, only raise exceptions.
OPERATOR_PATTERN = re.compile(
    r"BinaryOperator_(Add_Sub|Sub_Add|Mul_Div|Div_Mul|Mul_Add|Pow_Mul|Div_FloorDiv|FloorDiv_Mod|Mod_FloorDiv"
    r"|BitAnd_BitOr|BitOr_BitAnd)$"
    r"|ComparisonOperator_(Eq_NotEq|NotEq_Eq|Lt_LtE|LtE_Lt|Gt_GtE|GtE_Gt|Gt_Lt|LtE_GtE|Is_IsNot|IsNot_Is)$"
    r"|UnaryOperator_Delete|AddNot|True|False|AndWithOr|OrWithAnd|Break|NumberReplacer|ZeroIteration"
)


class Mutant(NamedTuple):
    module_name: str
    source: str  # the mutated source of the whole module
    label: str  # "module.function: mutated line", as in equivalent.txt


def generate_mutants(module: ModuleType) -> list[Mutant]:
    """Return every mutant of `module` whose mutation is inside a function body, ordered by line number."""
    source = inspect.getsource(module)
    function_names = _map_lines_to_functions(source)
    numbered_mutants = []
    for mutated_source in _apply_operators(source):
        line_number, line = _find_changed_line(source, mutated_source)
        if line_number in function_names:
            code = " ".join(line.partition("  # ")[0].split())
            label = f"{module.__name__}.{function_names[line_number]}: {code}"
            numbered_mutants.append((line_number, Mutant(module.__name__, mutated_source, label)))
    return [mutant for _, mutant in sorted(numbered_mutants)]


def _map_lines_to_functions(source: str) -> dict[int, str]:
    """Map each line number in a function body to the name of the innermost function that contains it."""
    function_names = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef):
            for line_number in range(node.body[0].lineno, node.end_lineno + 1):
                function_names[line_number] = node.name
    return function_names


def _apply_operators(source: str) -> Iterator[str]:
    """Yield a mutated copy of `source` for each occurrence of each operator that matches `OPERATOR_PATTERN`."""
    for operator_name in filter(OPERATOR_PATTERN.search, plugins.operator_names()):
        operator_class = plugins.get_operator(operator_name)
        for occurrence in count():
            mutated_source = mutate_code(source, operator_class(), occurrence)
            if mutated_source is None:
                break
            yield mutated_source


def _find_changed_line(source: str, mutated_source: str) -> tuple[int, str]:
    """Return the number and the text of the first line of `mutated_source` that differs from `source`."""
    line_pairs = zip(source.split("\n"), mutated_source.split("\n"), strict=False)
    for line_number, (original_line, mutated_line) in enumerate(line_pairs, start=1):
        if original_line != mutated_line:
            return line_number, mutated_line
    raise ValueError("mutated_source has no line that differs from source")
