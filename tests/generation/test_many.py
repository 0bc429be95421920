"""`generate_many`."""

import gc
import itertools
import random

import pytest
import torch
from helpers import assert_generates_as_stock, optimized
from targets import GRAPHS, KERNELS

import optimum_ext
from optimum_ext import OptimumExtError, generate_many
from optimum_ext.doctor import samples

pytestmark = pytest.mark.on(*KERNELS)


@pytest.fixture
def stock():
    return samples.vlm("llava_next")


def requests(stock, lengths, text=lambda n: 4 + n % 7):
    for number, length in enumerate(lengths):
        images = [[(17, 45)], [], [(33, 32)]][number % 3]
        yield {**samples.vlm_inputs(stock, [(text(number), images)], number), "max_new_tokens": length}


def alone(stock, work, **options):
    return {n: stock.generate(**one, **options)[0, one["input_ids"].shape[1] :].tolist() for n, one in enumerate(work)}


def answers(*arguments, **options):
    return {index: tokens.tolist() for index, tokens in generate_many(*arguments, **options)}


@pytest.mark.parametrize(
    "options", [{}, {"eos_token_id": [*range(5, 15)], "repetition_penalty": 1.5, "min_new_tokens": 2}]
)
def test_each_answer_equals_the_request_alone(options, stock, device):
    work = list(
        requests(stock, [3, 20, 1, 9, 14, 2, 30, 5], text=lambda n: 300 if n == 5 else 6)
    )  # one outgrows the cache
    fast = optimized(stock, device)
    assert answers(fast, work, batch_size=3, **options) == alone(stock, work, **options)
    assert optimum_ext.report(fast).fast_calls == 8


@pytest.mark.on("cpu")
def test_it_takes_far_fewer_steps_than_fixed_batches(stock):
    chance = random.Random(0)
    lengths = [chance.choice([2, 4, 8, 16, 32]) for _ in range(64)]
    fast = optimized(stock, "cpu")
    found = answers(fast, requests(stock, lengths), batch_size=8, ignore_eos=True)
    assert [len(found[number]) for number in range(64)] == lengths
    assert optimum_ext.report(fast).decode_steps <= 0.6 * sum(max(lengths[at : at + 8]) - 1 for at in range(0, 64, 8))


@pytest.mark.on(*GRAPHS)
def test_refills_build_no_graph_and_ten_times_the_rows_take_no_more_memory(stock, device):
    fast, seen = optimized(stock, device, prefix_cache=False), []
    for count in (6, 60):
        assert len(answers(fast, requests(stock, [1 + n % 4 for n in range(count)]), batch_size=2)) == count
        gc.collect()
        seen.append((optimum_ext.report(fast).graphs_built, getattr(torch, device).memory_allocated()))
    assert seen[0] == seen[1]


def test_requests_are_read_lazily_and_the_model_stays_free(stock, device):
    fast, read = optimized(stock, device), []
    endless = (read.append(one) or one for one in requests(stock, itertools.cycle([2, 9])))
    running = generate_many(fast, endless, batch_size=2)
    assert not read
    found = dict([next(running)])
    assert len(read) == 2
    assert_generates_as_stock(fast, stock, samples.vlm_inputs(stock, [(5, [(45, 17)])] * 2))
    found.update(itertools.islice(running, 5))
    running.close()
    expected = alone(stock, read)
    assert all(tokens.tolist() == expected[index] for index, tokens in found.items())


def test_a_bad_request_is_named_after_the_earlier_ones_are_answered(stock, device):
    work, found = list(requests(stock, [9, 9, 9])), {}
    work[2]["input_ids"][0, 0] = samples.IMAGE_TOKEN
    with pytest.raises(OptimumExtError, match=r"Request 2: .* image tokens"):
        found.update(generate_many(optimized(stock, device), work))
    assert sorted(found) == [0, 1]
    for limit in (0, "5", 2.5):
        with pytest.raises(OptimumExtError, match="Request 0: max_new_tokens must be"):
            list(generate_many(optimized(stock, device), [{**work[0], "max_new_tokens": limit}]))
    with pytest.raises(OptimumExtError, match="through optimize"):
        generate_many(stock, work)


def test_beam_search_takes_the_stock_loop(stock, device):
    work = list(requests(stock, [3, 4]))
    with pytest.warns(UserWarning, match="beam search"):
        assert answers(optimized(stock, device), work, num_beams=2) == alone(stock, work, num_beams=2)
