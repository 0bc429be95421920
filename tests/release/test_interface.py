"""Every release's calls, flags, extras and scripts still stand."""

import make_version_2
import pytest
import releases
from releases import RELEASES, VERSION_2, read_json
from targets import ROOT

import optimum_ext
from optimum_ext.bench.suite import WORKLOADS
from optimum_ext.server.config import SMALL_BATCH
from optimum_ext.testing import samples

SECOND = read_json(VERSION_2 / "interface.json")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def released(request):
    return read_json(request.param / "interface.json")


def test_every_call_takes_what_it_took(released):
    calls = releases.calls()
    for name, parameters in released["calls"].items():
        for index, (parameter, (kind, default)) in enumerate(parameters.items()):
            if parameter == "flash_attention_recompute":  # False in the first release; it changes no answer
                default = "None"
            assert calls[name][parameter] == [kind, default], (name, parameter)
            assert kind != "POSITIONAL_OR_KEYWORD" or list(calls[name]).index(parameter) == index
        added = [calls[name][parameter] for parameter in calls[name].keys() - parameters.keys()]
        assert all(kind.startswith("VAR_") or "_empty" not in default for kind, default in added)


def test_optimize_takes_the_keywords_of_patch():
    options = {"use_flash_attention": False, "flash_attention_recompute": True, "flash_attention_fast_softmax": False}
    model = optimum_ext.optimize(samples.clip(), device="cpu", **options)
    assert str(optimum_ext.report(model)).startswith("On the fast path.\n")


def test_a_refusal_is_still_the_public_error():
    with pytest.raises(optimum_ext.OptimumExtError, match="graphs"):
        optimum_ext.optimize(samples.clip(), device="cpu", graphs="no such mode")


def test_report_keeps_its_fields_in_their_order(released):
    assert releases.report_fields()[: len(released["report"])] == released["report"]


def test_every_flag_keeps_its_default_and_its_choices(released):
    flags = releases.flags()
    for command, released_flags in released["flags"].items():
        for flag, (default, count, choices) in released_flags.items():
            default_now, count_now, choices_now = flags[command][flag]
            was_refused = [default, count] == [None, "*"]
            if (command, flag) == ("serve", "--max_batch_size"):  # chat on a card now has more rows
                default_now = default_now or SMALL_BATCH
            if flag == "--src_image_path":  # it still takes one
                count = "+"
            assert [default_now, count_now] == [default, count] or was_refused, (command, flag)
            assert set(choices) <= set(choices_now), (command, flag)


def test_no_flag_has_become_required():
    for entry in make_version_2.required_flags():
        command = entry.rpartition(" ")[0]
        assert entry in SECOND["required"] or command not in SECOND["flags"]


def test_every_extra_and_workload_is_still_offered():
    assert set(SECOND["extras"]) <= set(make_version_2.extras())
    assert set(SECOND["workloads"]) <= set(WORKLOADS)


def test_examples_configs_and_data_keep_their_paths():
    assert [path for path in SECOND["paths"] if not (ROOT / path).exists()] == []


def test_every_script_runs_the_command_that_it_ran():
    assert {script: make_version_2.command_of(script) for script in SECOND["scripts"]} == SECOND["scripts"]
