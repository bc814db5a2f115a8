"""When graphs may share memory, and how results are rebuilt. The rules read only storages, so the CPU serves."""

import gc
import weakref

import pytest
import torch

from thunder_contracts._compat import torch as _torch
from thunder_contracts.fixups.keep_alive import keep_alive, kept_alive
from thunder_contracts.graphs.buffers import View, moved_to
from thunder_contracts.graphs.sharing import GraphOutputs, Growth, Usage

pytestmark = pytest.mark.versions

MB = 1 << 20


def replayed(usage):
    """Return the results of a new graph, and a tensor that a replay has handed out."""
    tensor = torch.arange(4.0)
    storage = _torch.unowned(tensor.untyped_storage(), keeping=tensor)
    outputs = GraphOutputs([storage], {tensor.data_ptr(): tensor.untyped_storage()})
    usage.add(outputs)
    usage.hand_out(outputs)
    return outputs, moved_to(storage, tensor)


def test_a_graph_replays_only_over_results_that_it_spared_or_that_are_gone():
    usage = Usage()
    first, saved = replayed(usage)
    view = saved[1:]
    assert usage.allows({first}, {})
    del saved
    assert not usage.allows(set(), {})
    del view
    assert usage.allows(set(), {})


def test_memory_is_donated_only_if_no_other_tensor_lies_in_it():
    usage = Usage()
    outputs, saved = replayed(usage)
    assert usage.allows(set(), {outputs: 1})
    other = saved.detach()
    assert not usage.allows(set(), {outputs: 1})
    assert torch.equal(other, torch.arange(4.0))


def test_a_pool_takes_no_capture_while_a_result_that_it_has_freed_is_in_use():
    usage = Usage()
    (first, saved), (second, kept) = replayed(usage), replayed(usage)
    del saved
    assert (usage.free_unused(), first.owners, usage.can_spare()) == ({second}, None, True)
    usage.hand_out(first)
    again = moved_to(first.storages[0], kept)
    assert not usage.can_spare()
    del again
    assert usage.can_spare()


def test_a_tensor_that_was_handed_out_keeps_its_memory_reserved():
    owner = torch.arange(4.0)
    alive, tensor = weakref.ref(owner), moved_to(_torch.unowned(owner.untyped_storage(), keeping=owner), owner)
    del owner
    gc.collect()
    assert alive() is not None
    assert torch.equal(tensor, torch.arange(4.0))
    del tensor
    assert alive() is None


@pytest.mark.parametrize(
    ("steps", "wasteful"),
    [
        ([[100, 300], [300, 300], [300, 320]], False),
        ([[100, 300], [410, 630]], True),
        ([[100, 300], [400, 1300]], False),
        ([[4], [8], [12], [16]], False),
    ],
)
def test_a_pool_is_wasteful_once_it_is_far_larger_than_its_largest_step(steps, wasteful):
    growth = Growth()
    for sizes in steps:
        for index, size in enumerate(sizes):
            growth.note(size * MB, begins_step=index == 0)
    assert growth.is_wasteful == wasteful
    assert not wasteful or 330 * MB < growth.enough < 630 * MB


VIEWS = [lambda x: x[1:, ::2].t(), lambda x: x.conj()[1], lambda x: x.conj().imag, torch.view_as_real]


@pytest.mark.parametrize("look", VIEWS)
@pytest.mark.parametrize("inference", [False, True])
def test_a_rebuilt_view_has_the_values_and_the_version_counter_of_its_base(look, inference):
    captured, base = torch.randn(3, 4, dtype=torch.cfloat), torch.randn(5, 4, dtype=torch.cfloat)[2:]
    with torch.inference_mode(inference):
        view = View(look(captured), captured.data_ptr()).of(base)
    assert torch.equal(view, look(base))
    base.mul_(2)
    assert torch.equal(view, look(base))
    assert inference or view._version == base._version == 1


def test_what_a_kernel_needs_goes_to_the_graph_that_is_being_captured():
    with kept_alive() as first:
        keep_alive("plan")
    with kept_alive() as second:
        keep_alive("other plan")
    assert (first, second) == ({"plan"}, {"other plan"})


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.backends.cuda.matmul, "allow_tf32"),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        (torch.backends.cudnn, "allow_tf32"),
        (torch.backends.cudnn, "benchmark"),
        (torch.backends.cudnn, "deterministic"),
        (torch.backends.cudnn, "enabled"),
    ],
)
def test_each_switch_of_a_kernel_library_is_among_the_settings(owner, name, monkeypatch):
    before = _torch.kernel_settings()
    monkeypatch.setattr(owner, name, not getattr(owner, name))
    assert hash(_torch.kernel_settings()) != hash(before)


def test_only_later_graphs_outdate_one_that_they_hold_up():
    usage = Usage()
    first, own = replayed(usage)
    second, later = replayed(usage)
    assert not usage.outdates(first, set())  # Its own results are in use, so a second capture must lie apart.
    assert not usage.outdates(second, {second})
    del own
    assert usage.outdates(first, set())
    assert not usage.outdates(first, {second})
    assert later.numel()
