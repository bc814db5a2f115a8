"""What programs have been written against. A name may gain a keyword or a last field, and must lose nothing."""

import dataclasses
import importlib
import inspect

import pytest

import thunder_contracts

pytestmark = pytest.mark.versions

SIGNATURES = {
    "frontend.ContractsBackend": "(**keywords)",
    "requirements.disjoint_from": "(other)",
    "requirements.flattenable": "(start=0, end=-1)",
    "requirements.indexable_with": "(dtype)",
    "requirements.same_dtype": "(other)",
    "requirements.same_strides": "(other)",
    "testing.kernel.check_kernel": "(op, examples, /, *, reference=None, vary=None, keep=())",
    "contracts.not_capturable": "(reason, *, when=None)",
    "contracts.unsupported": "(reason, *, when=None, if_values=None)",
    "plugin.ContractsPlugin": "(**options)",
    "registry.contract": (
        "(op, /, *, needs=None, gives=None, writes=None, capture=None, refuses=None, versions=None, note='')"
    ),
    "report.explain": "(compiled)",
    "requirements.alias_of": "(other)",
    "requirements.aligned": "(n, *, strides=True)",
    "requirements.dense_in": "(*order)",
    "requirements.dense_like": "(other)",
    "requirements.expanded_to": "(shape_of)",
    "requirements.no_broadcast": "(*dims)",
    "requirements.on_device": "(device)",
    "requirements.same_device": "(other)",
    "requirements.unit_stride": "(dim)",
    "testing.check.check_contract": "(op, /, *args, **kwargs)",
    "testing.draft.draft_contract": "(op, /, *args, **kwargs)",
    "transform.ContractTransform": (
        "(*, mode='fix', rebind=True, cuda_graphs='auto', verify=False, eager_strides=False)"
    ),
}
VALUES = """
    contracts.capturable errors.ContractError requirements.contiguous requirements.dense requirements.fresh
    requirements.non_overlapping requirements.pinned fusion.executor.inductor_ex
"""
FIELDS = {
    "contracts.Capture": "reason when",
    "contracts.Contract": "executor operator needs gives writes note capture refuses versions",
    "contracts.Refusal": "reason when if_values",
    "record.CheckedEdge": "op argument producer requirement verdict direction source shape strides",
    "record.Cut": "op reason direction source",
    "record.Fixup": "op argument producer requirement kind bytes direction source shape strides hint",
    "record.GraphCounts": "name direction operators captures replays failure",
    "record.Operator": "op executor direction source",
    "record.Reroute": "op executor to reason direction source",
    "report.Report": "fixups edges uncontracted rebinds graphs cuts audit reroutes verdict totals outside",
    "requirements.Requirement": "terms",
}


def find(path):
    module, _, name = f"thunder_contracts.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures_only_gain_optional_keywords(path):
    released = inspect.signature(eval(f"lambda {SIGNATURES[path][1:-1]}: None")).parameters
    now = [p.replace(annotation=p.empty) for p in inspect.signature(find(path)).parameters.values()]
    assert [p for p in now if p.name in released] == list(released.values())
    assert all(p.kind is p.KEYWORD_ONLY and p.default is not p.empty for p in now if p.name not in released)


@pytest.mark.parametrize("path", [*SIGNATURES, *VALUES.split()])
def test_each_name_is_exported(path):
    package = importlib.import_module("thunder_contracts.testing") if "testing" in path else thunder_contracts
    name = path.rpartition(".")[2]
    assert name in package.__all__
    assert getattr(package, name) is find(path)


@pytest.mark.parametrize("path", FIELDS)
def test_returned_classes_keep_their_fields_in_order(path):
    released = FIELDS[path].split()
    assert [field.name for field in dataclasses.fields(find(path))][: len(released)] == released
