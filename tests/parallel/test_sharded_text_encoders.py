"""T5 and UMT5 under tensor parallel. The checks that each rank makes are in `ranks/`."""

import forks
import pytest
from targets import TESTS


def assert_ranks_pass(*arguments):
    assert forks.ranks(2, TESTS / "ranks" / "text_encoders.py", *arguments).stdout.count("passed") == 2


@pytest.mark.oldest
def test_two_ranks_equal_stock(device, tmp_path):
    assert_ranks_pass(device, tmp_path, "shares", "fp16_keeps_wo_in_fp32", "an_adapter_keeps_it_whole")


@pytest.mark.slow
@pytest.mark.on("gaudi-lazy", "gaudi-eager")
def test_inside_gaudis_graphs(device, tmp_path):
    assert_ranks_pass(device, tmp_path, "shares")


@pytest.mark.slow
@pytest.mark.on("cpu", "gaudi-lazy")
def test_beside_a_denoiser_in_fp8(device, tmp_path):
    assert_ranks_pass(device, tmp_path, "fp8_and_saved_graphs")
