"""Where `cuda_graphs="auto"` captures. The GPU tests replay the graphs."""

import gc
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import pytest
import thunder
import torch
from support import built, fake_cuda
from thunder.distributed import prims as collectives
from thunder.transforms.cudagraph import CUDAGraphTransform

from thunder_contracts import ContractError, ContractTransform, explain
from thunder_contracts.graphs import policy
from thunder_contracts.options import Options

MS, GIB = 1e-3, 1 << 30


@pytest.mark.parametrize(
    ("host", "gpu", "copied", "expected"),
    [
        (2 * MS, 2 * MS, 0, True),
        (2 * MS, 20 * MS, 0, False),
        (2 * MS, float("inf"), 0, False),
        (0.03 * MS, 0.03 * MS, 0, False),
        (2 * MS, 2 * MS, 4 * GIB, False),
    ],
    ids=["host", "kernels", "GPU far behind", "one launch", "large results"],
)
def test_graphs_pay_only_where_the_host_is_the_limit(host, gpu, copied, expected):
    assert policy.pays(host, gpu, copied) == expected


@pytest.mark.parametrize(("count", "expected"), [(1, 1), (3, 3), (8, 8), (40, 0), (400, 0)])
def test_sizes_get_graphs_only_if_a_few_make_up_most_calls(count, expected):
    recent, rng = policy.RecentSizes(), random.Random(0)
    assert len({size for _ in range(500) for size in recent.repeating_after(rng.randrange(count))}) == expected


def test_graphs_need_ample_memory():
    assert [policy.has_headroom(GIB, unused * GIB) for unused in (2, 5, 70)] == [False, False, True]
    assert not policy.has_headroom(0, GIB // 2)


def test_only_threads_that_cannot_use_the_gpu_are_harmless():
    def at_risk():
        return set(policy.threads_at_risk(threading.get_ident()))

    before, stop = at_risk(), threading.Event()
    own, timer = threading.Thread(target=lambda: stop.wait()), threading.Timer(100, torch.rand, [1])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        time.sleep(0.1)  # The worker goes back to waiting.
        for thread in (own, timer):
            thread.start()
        found = at_risk() - before
        stop.set()
        timer.cancel()
    assert found == {own.ident, timer.ident}
    assert policy.is_harmless(["threading", "tqdm._monitor", "threading"])
    assert not policy.is_harmless(["my_loader", "ipykernel.ipkernel", "threading"])


def test_a_pool_is_harmless_only_while_it_has_nothing_to_do():
    with ThreadPoolExecutor(1) as pool:
        worker, lock = pool.submit(threading.get_ident).result(), threading.Lock()
        with lock:
            pool.submit(lock.acquire)
            assert worker in policy.threads_at_risk(0)


@pytest.mark.parametrize(("first", "second", "expected"), [("auto", False, False), (False, True, True), ("auto",) * 3])
def test_given_twice_true_wins_over_false_and_that_over_auto(first, second, expected):
    one, other = (Options("fix", True, graphs, False, False) for graphs in (first, second))
    assert (one & other).cuda_graphs == (other & one).cuda_graphs == expected


def test_any_other_word_is_refused():
    with pytest.raises(ContractError, match='"auto"'):
        ContractTransform(cuda_graphs="always")


def may_capture(function, *more, cache=None, **options):
    compiled = thunder.jit(function, executors=[], transforms=[ContractTransform(**options), *more], cache=cache)
    trace = built(compiled, fake_cuda(4, 4))
    assert explain(compiled).graphs == []
    return "choose_graphs" in trace.python()


def test_the_trace_stays_as_it_is_and_may_hand_over_to_graphs():
    def function(x):
        return (x @ x).sin()

    assert may_capture(function)
    assert not may_capture(function, CUDAGraphTransform())
    assert may_capture(function, cache="symbolic values")
    for options in ({"cuda_graphs": False}, {"mode": "audit"}, {"verify": True}):
        assert not may_capture(function, **options)


def test_a_function_with_a_collective_gets_no_automatic_graphs(tmp_path):
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        group, total = torch.distributed.group.WORLD, collectives.DistributedReduceOps.SUM
        assert not may_capture(lambda x: collectives.all_reduce(x @ x, total, group, False).sin())
    finally:
        torch.distributed.destroy_process_group()


def test_looking_at_threads_leaves_no_cycle_that_holds_the_callers_tensors():
    policy.threads_at_risk(threading.get_ident())
    assert "busy_threads" not in [each.f_code.co_name for each in gc.get_objects() if type(each) is FrameType]
