"""The recipe for a design matrix as a record, and back."""

from _modelkit.design.matrix import Block, Design
from _modelkit.design.variable import Variable
from _modelkit.saving.values import Record


def variable_record(variable: Variable) -> Record:
    return {
        "term": variable.expression,
        "levels": None if variable.levels is None else list(variable.levels),
        "suffixes": list(variable.suffixes),
        "row_by_row": variable.row_by_row,
    }


def read_variable(record: Record) -> Variable:
    levels = None if record["levels"] is None else tuple(record["levels"])
    return Variable(record["term"], levels, tuple(record["suffixes"]), record["row_by_row"])


def design_record(design: Design) -> Record:
    return {
        "variables": {code: variable_record(one) for code, one in design.variables.items()},
        "blocks": [
            {"factors": list(block.term), "contrasts": block.contrasts, "names": block.names}
            for block in design.blocks
        ],
    }


def read_design(record: Record) -> Design:
    return Design(
        {code: read_variable(one) for code, one in record["variables"].items()},
        [Block(tuple(one["factors"]), one["contrasts"], one["names"]) for one in record["blocks"]],
    )
