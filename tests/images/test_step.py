"""An update on rows with images is the model's own, row by row."""

import copy
import warnings
from functools import cache

import pytest
import torch
from folds import ON_GPU, SGD
from helpers import trainer
from peft import LoraConfig
from vision_models import FAMILIES, asking, row_by_row, saved, seeing, sharing_images

from trl_ext import load_data
from trl_ext.errors import DataWarning, ModelError
from trl_ext.fold import Splitter
from trl_ext.training import AtTrainBegin

ONE_UPDATE = SGD | {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3, "bf16": False}
ONE_UPDATE["use_cpu"] = not ON_GPU
PACKED = {"packing": True, "max_length": 400}


@cache
def expected(family):
    return row_by_row(*seeing(family), sharing_images(), SGD["learning_rate"])


def trained(processor, model, rows=None, given=None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        built = trainer(load_data(rows or sharing_images()), processor, model, given=given, **ONE_UPDATE | options)
        built.train()
    return built, [str(w.message) for w in caught if w.category is DataWarning and "sharing" in str(w.message)]


def assert_is_the_models_own(built, reference):
    losses = [entry["loss"] for entry in built.state.log_history if "loss" in entry]
    assert losses == pytest.approx(reference[0], abs=1e-4) and losses[0] - losses[1] > 0.01
    torch.testing.assert_close(dict(built.model.cpu().named_parameters()), reference[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", [{}, PACKED], ids=["padded", "packed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_two_folded_steps_are_the_models_own(family, layout):
    built, unfolded = trained(*seeing(family), **layout)
    assert not unfolded
    assert_is_the_models_own(built, expected(family))


@pytest.mark.parametrize(("family", "layout"), list(zip(FAMILIES, [{}, PACKED, PACKED, {}], strict=True)))
def test_so_are_those_that_are_not_folded(family, layout):
    assert_is_the_models_own(trained(*seeing(family), share_prefixes=False, **layout)[0], expected(family))


def counting(model, calls):
    """Count the images that reach the tower from step 1 on, and the tokens that reach the layers."""

    def start():
        model.model.vision_model.register_forward_hook(lambda *_: calls["images"].append(1))
        model.get_input_embeddings().register_forward_hook(lambda _, ids, __: calls["tokens"].append(ids[0].numel()))

    return {"callbacks": [AtTrainBegin(start)]}


def test_an_image_is_encoded_once_an_update_and_its_tokens_are_shared():
    (processor, model), calls = seeing(), {"images": [], "tokens": []}
    rows = [asking([saved(image), f"{n}?"], "Yes.") for image in (0, 1) for n in range(4)]
    built, _ = trained(processor, model, rows, counting(model, calls), max_steps=1)
    report = built.data_reports["train"]
    assert len(calls["images"]) == 2 and sum(calls["tokens"]) < report.tokens - 0.75 * report.image_tokens


def test_passes_that_share_an_image_add_up_its_gradients(monkeypatch):
    monkeypatch.setattr(Splitter, "largest", lambda self, longest: longest)
    (processor, model), calls = seeing(), {"images": [], "tokens": []}
    built, _ = trained(processor, model, given=counting(model, calls))
    assert len(calls["tokens"]) >= 6 and len(calls["images"]) < 2 * built.data_reports["train"].images
    assert_is_the_models_own(built, expected("idefics3"))


def test_a_model_whose_images_the_fold_would_get_wrong_is_not_folded_and_says_why():
    processor, model = seeing("llava")

    def by_place_in_the_row(_, args, kwargs):
        return args, kwargs | {"inputs_embeds": kwargs["inputs_embeds"] + 0.01 * is_image[-1].cumsum(1)[..., None]}

    is_image = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: is_image.append(ids[0] == processor.image_token_id)
    )
    model.model.language_model.register_forward_pre_hook(by_place_in_the_row, with_kwargs=True)
    reference = row_by_row(processor, copy.deepcopy(model), sharing_images(), SGD["learning_rate"])
    built, unfolded = trained(processor, model, **PACKED)
    assert "with images, the model's outputs would differ" in unfolded[0]
    assert_is_the_models_own(built, reference)


def test_a_model_that_ignores_its_images_is_refused():
    processor, model = seeing()
    torch.nn.init.zeros_(model.model.connector.requires_grad_(False).modality_projection.proj.weight)
    with pytest.raises(ModelError, match="same outputs for two different images"):
        trained(processor, model)


@pytest.mark.parametrize(("more", "adapts_the_tower"), [({}, False), ({"exclude_modules": []}, True)])
def test_loras_default_targets_leave_the_tower_frozen_and_say_so(more, adapts_the_tower):
    lora = {"peft_config": LoraConfig(target_modules="all-linear", **more)}
    built, _ = trained(*seeing(), given=lora)
    names = [name for name, weight in built.model.named_parameters() if "lora_B" in name and weight.any()]
    assert names and any("text_model" not in name for name in names) == adapts_the_tower
    assert ("tower and its projector frozen" in str(built.data_reports["train"].notes)) != adapts_the_tower


def test_the_memory_plan_counts_the_tower():
    def needed(layers):
        processor, model = seeing()
        tower = model.model.vision_model.encoder
        tower.layers = torch.nn.ModuleList(copy.deepcopy(tower.layers[0]) for _ in range(layers))
        plan = trained(processor, model, max_steps=1)[0]._step.plan
        return plan.activations(plan.levels[0]).peak(1000, 0)

    # A token is 4 patches, of which each layer keeps at least 6 vectors of 16 floats.
    assert needed(12) - needed(2) > 10 * 1000 * 2 * 6 * 16 * 4


def test_workers_decode_the_images_and_evaluation_is_the_same_folded_or_not():
    rows = load_data(sharing_images())
    losses = [
        trainer(rows, *seeing(), rows, **options).evaluate()["eval_loss"]
        for options in ({"dataloader_num_workers": 1}, {"share_prefixes": False}, PACKED)
    ]
    assert losses == pytest.approx([expected("idefics3")[0][0]] * 3, abs=1e-4)


def test_a_batch_outside_the_trainers_loop_is_one_that_the_model_takes():
    built = trainer(load_data(sharing_images()), *seeing(), **PACKED)
    batch = next(iter(built.get_train_dataloader()))
    assert built.model(**batch).loss.item() == pytest.approx(expected("idefics3")[0][0], abs=1e-4)


def test_a_stream_takes_the_same_steps():
    rows = load_data(sharing_images()).to_iterable_dataset()
    built = trainer(rows, *seeing(), **SGD, per_device_train_batch_size=6)
    built.train()
    assert_is_the_models_own(built, expected("idefics3"))


def test_rows_can_be_grouped_by_length():
    assert_is_the_models_own(trained(*seeing(), train_sampling_strategy="group_by_length")[0], expected("idefics3"))
