"""The names that the docs show. A function may gain a keyword, and a record a last field, and must lose nothing."""

import dataclasses
import inspect
import typing

import pytest
import thunder
import torch

import thunder_contracts
import thunder_contracts.testing
from thunder_contracts import ContractTransform, explain

SIGNATURES = {
    "ContractTransform": "(*, mode='fix', rebind=True, cuda_graphs='auto', verify=False, eager_strides=False)",
    "ContractsBackend": "(**keywords)",
    "ContractsPlugin": "(**options)",
    "alias_of": "(other)",
    "aligned": "(n, *, strides=True)",
    "contract": "(op, /, *, needs=None, gives=None, writes=None, capture=None, refuses=None, versions=None, note='')",
    "dense_in": "(*order)",
    "dense_like": "(other)",
    "disjoint_from": "(other)",
    "expanded_to": "(shape_of)",
    "explain": "(compiled)",
    "flattenable": "(start=0, end=-1)",
    "indexable_with": "(dtype)",
    "no_broadcast": "(*dims)",
    "not_capturable": "(reason, *, when=None)",
    "on_device": "(device)",
    "same_device": "(other)",
    "same_dtype": "(other)",
    "same_strides": "(other)",
    "testing.check_contract": "(op, /, *args, **kwargs)",
    "testing.check_kernel": "(op, examples, /, *, reference=None, vary=None, keep=())",
    "testing.draft_contract": "(op, /, *args, **kwargs)",
    "unit_stride": "(dim)",
    "unsupported": "(reason, *, when=None, if_values=None)",
}
VALUES = ["ContractError", "capturable", "contiguous", "dense", "fresh", "inductor_ex", "non_overlapping", "pinned"]
REPORT = "fixups edges uncontracted rebinds graphs cuts audit reroutes verdict totals outside"
ENTRIES = {
    "cuts": "op reason direction source",
    "edges": "op argument producer requirement verdict direction source shape strides",
    "fixups": "op argument producer requirement kind bytes direction source shape strides hint",
    "graphs": "name direction operators captures replays failure",
    "rebinds": "op executor direction source",
    "reroutes": "op executor to reason direction source",
}


def find(path):
    package = thunder_contracts.testing if path.startswith("testing.") else thunder_contracts
    name = path.removeprefix("testing.")
    assert name in package.__all__
    return getattr(package, name)


def begins_with(record, names):
    return [field.name for field in dataclasses.fields(record)][: len(names.split())] == names.split()


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures_only_gain_optional_keywords(path):
    released = inspect.signature(eval(f"lambda {SIGNATURES[path][1:-1]}: None")).parameters
    now = [p.replace(annotation=p.empty) for p in inspect.signature(find(path)).parameters.values()]
    assert [p for p in now if p.name in released] == list(released.values())
    assert all(p.kind is p.KEYWORD_ONLY and p.default is not p.empty for p in now if p.name not in released)


@pytest.mark.parametrize("name", VALUES)
def test_each_value_is_exported(name):
    assert find(name) is not None


def test_a_report_and_its_entries_keep_their_fields_in_order():
    (compiled := thunder.jit(torch.sin, transforms=[ContractTransform()]))(torch.ones(2))
    report = explain(compiled)
    assert begins_with(report, REPORT)
    for name, fields in ENTRIES.items():
        (entry,) = typing.get_args(typing.get_type_hints(type(report))[name])
        assert begins_with(entry, fields), name
