"""Folded updates on two real processes on loopback, against stock TRL's in one."""

import contextlib

import pytest
import steps_on_two_ranks as scenarios
import torch
from folds import SGD, assert_same_steps, stock
from forked import python
from helpers import two_ranks
from replays import assert_same_as_with_two_models, model
from vision_models import row_by_row, seeing, sharing_images

pytestmark = pytest.mark.xdist_group("updates on ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("ranks")):
        python(*two_ranks(), scenarios.__file__)
        return [torch.load(f"rank{rank}.pt", weights_only=False) for rank in (0, 1)]


@pytest.mark.parametrize("name", scenarios.SAME_AS_STOCK | scenarios.UNDER_FSDP)
def test_the_weights_are_stocks(ranks, name):
    for results in ranks:
        assert_same_steps(results[name], stock(*name.split()[1:3]))


@pytest.mark.parametrize("name", scenarios.LOPSIDED)
def test_balanced_ranks_compute_alike_and_get_the_weights_of_one_process(ranks, name):
    expected = scenarios.lopsided(ranks=1, **scenarios.LOPSIDED[name])
    for kind in ("ddp", "fsdp"):
        runs = [results[f"{kind} {name}"] for results in ranks]
        assert min(tokens := [sum(run.tokens) for run in runs]) > 0.9 * max(tokens)
        for run in runs:
            assert_same_steps(run, expected)
            for key in ("mean_token_accuracy", "entropy"):
                assert [each[key] for each in run.logs] == pytest.approx(
                    [each[key] for each in expected.logs], abs=1e-4
                )


def test_sequences_change_ranks_in_the_runs_that_are_compared(ranks):
    compared = {"images", "images in packs", "replay", "replay under fsdp", "stopped under fsdp"}
    assert ranks[0]["balanced"] >= compared | {
        f"{kind} {name}" for kind in ("ddp", "fsdp") for name in scenarios.LOPSIDED
    }


def test_only_the_ranks_of_a_sharded_model_make_equally_many_passes(ranks):
    ddp, fsdp = ([len(results[f"{kind} llama lora uneven"].tokens) for results in ranks] for kind in ("ddp", "fsdp"))
    assert ddp[1] == 2 < ddp[0] == fsdp[0] == fsdp[1]


def test_only_the_rank_that_ran_out_of_memory_repeats(ranks):
    assert [len(results["out of memory"].tokens) > 2 for results in ranks] == [True, False]
    assert_same_steps(ranks[0]["out of memory"], ranks[0]["ddp plain"])


@pytest.mark.parametrize("name", ["joined", "joined under fsdp"])
def test_joined_batches_give_the_same_weights_in_fewer_passes(ranks, name):
    assert [len(results[name].tokens) for results in ranks] == [2, 2]
    assert_same_steps(ranks[0][name], ranks[0]["ddp weights"])


def test_all_ranks_fail_if_one_cannot_fit_an_example(ranks):
    assert all("ran out of memory" in results["hopeless"] for results in ranks)


def test_no_sampled_row_is_taken_for_a_repeat(ranks):
    assert {*ranks[0]["rebalanced"], *ranks[1]["rebalanced"]} == {*range(10, 21)}
    assert sorted(ranks[0]["oversampled"] + ranks[1]["oversampled"]) == sorted([*range(10, 21), 10, 11, 12, 13])


def test_the_probe_leaves_a_sharded_adapter_at_zero(ranks):
    assert ranks[0]["new adapter"]["lora_A"] == 0 < ranks[0]["new adapter"]["lora_B"]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("images", (0, 4, 3)),
        ("images in packs", range(6)),
        ("images in packs, unfolded", range(6)),
        ("images under fsdp", (0, 1, 3, 5)),
    ],
)
def test_with_images_the_weights_are_the_models_own(ranks, name, rows):
    losses, weights = row_by_row(*seeing(), [sharing_images()[row] for row in rows], SGD["learning_rate"])
    for results in ranks:
        assert results[name][0] == pytest.approx(losses, abs=1e-4)
        torch.testing.assert_close(results[name][1], weights, rtol=0, atol=1e-4)


def test_a_sharded_run_that_a_row_without_an_image_would_hang_is_refused(ranks):
    assert all("1 examples have no image" in results["text among images under fsdp"] for results in ranks)


def test_a_sharded_run_that_is_stopped_in_an_evaluation_resumes_to_the_unbroken_log(ranks):
    for resumed, unbroken in (results["stopped under fsdp"] for results in ranks):
        assert resumed == unbroken


@pytest.mark.parametrize("name", ["replay", "replay, unfolded", "replay under fsdp", "replay under fsdp, unfolded"])
def test_with_replay_the_weights_are_those_of_one_process_with_a_second_model(ranks, name):
    for run, samples in (results[name] for results in ranks):
        assert [len(each) for each in samples] == [3, 3]
        assert_same_as_with_two_models(run, model(), samples, scenarios.ODD_FRACTION)


def test_the_metric_during_training_is_that_of_one_process(ranks):
    expected = scenarios.metrics_during_training(size=8)
    assert len({tuple(figures) for figures in expected}) > 1
    assert [results[name] for results in ranks for name in ("metrics", "metrics under fsdp")] == [expected] * 4
