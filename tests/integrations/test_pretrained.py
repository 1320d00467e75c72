"""An export loads as the model that was trained, and an import drops no weights."""

import json
import shutil
import socket
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM

import keepbest
from keepbest.checkpoint.items import Detached, Files
from tests.support import frameworks
from tests.support.commands import cli
from tests.support.projects import same_weights

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.arange(3, 9)[None]
SIZES = {"vocab_size": 30, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


@pytest.fixture(autouse=True)
def default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)


def gpt():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2))


def named_base(kind=AutoModelForCausalLM, **options):
    if not Path("base").exists():
        gpt().save_pretrained("base")
    return kind.from_pretrained("base", **options)


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["c_attn"], "task_type": "CAUSAL_LM"} | options)


def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter) / 4)
    return model.eval()


def exported(model, **others):
    with keepbest.open_run("toy/first") as run:
        run.save(1, model=model, **others)
    return cli("export", "toy@latest", "out", "--json").json["files"]


def assert_alike(first, second):
    torch.testing.assert_close(first.eval()(input_ids=TOKENS).logits, second.eval()(input_ids=TOKENS).logits)


def imported(source):
    return keepbest.resolve(cli("import", source, "toy/first", "--json").json["latest"]["uri"])


@pytest.mark.parametrize(
    "settings",
    [
        lora(),
        lora(modules_to_save=["lm_head", "ln_f"]),
        lora(use_dora=True, task_type=None),
        lora(target_modules=["wte", "c_fc"], bias="all"),
        lora(init_lora_weights="pissa"),
        peft.IA3Config(task_type="CAUSAL_LM"),
    ],
    ids=["plain", "modules_to_save", "dora", "biases", "pissa", "ia3"],
)
def test_an_adapter_loads_by_both_libraries(settings):
    files = exported(model := trained(peft.get_peft_model(named_base(), settings)))
    is_changed = getattr(settings, "bias", "") == "all" or getattr(settings, "init_lora_weights", "") == "pissa"
    assert ("model.safetensors" in files) == is_changed and "adapter_model.safetensors" in files
    assert_alike(AutoModelForCausalLM.from_pretrained("out"), model)
    assert_alike(peft.PeftModel.from_pretrained(named_base(), "out"), model)


@pytest.mark.parametrize("base", ["nameless", "gone", "thawed", "resized"])
def test_a_base_that_cannot_be_found_as_it_was_comes_along(base):
    model = gpt() if base == "nameless" else named_base()
    if base == "resized":
        model.resize_token_embeddings(40)
    model = peft.get_peft_model(model, lora())
    model.transformer.ln_f.requires_grad_(base == "thawed")
    if base == "gone":
        shutil.rmtree("base")
    exported(trained(model))
    assert_alike(peft.AutoPeftModelForCausalLM.from_pretrained("out"), model)
    if base == "thawed":
        assert_alike(peft.PeftModel.from_pretrained(named_base(), "out"), model)
    assert_alike(AutoModelForCausalLM.from_pretrained(shutil.move("out", "moved")), model)


@pytest.mark.parametrize("cached", [True, False])
def test_a_base_from_the_hub_is_looked_for_in_the_cache_alone(cached, monkeypatch):
    asked, model = [], trained(peft.get_peft_model(named_base(), lora()))
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **options: asked.append(address) or [])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cache").absolute()))
    model.peft_config["default"].base_model_name_or_path = "someone/model"
    if cached:
        shutil.copytree("base", "cache/models--someone--model/snapshots/main")
    assert ("model.safetensors" in exported(model)) != cached
    assert cli("import", "out", "toy/second").status == 0 and not asked


def test_a_classifiers_adapter_brings_its_labels():
    kind = transformers.AutoModelForSequenceClassification
    exported(model := trained(peft.get_peft_model(named_base(kind, num_labels=3), lora(task_type="SEQ_CLS"))))
    assert_alike(kind.from_pretrained("out"), model)
    assert_alike(peft.PeftModel.from_pretrained(named_base(kind, num_labels=3), "out"), model)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PromptEncoderConfig, peft.PrefixTuningConfig])
def test_a_learned_prompt(kind):
    exported(model := trained(peft.get_peft_model(named_base(), kind(task_type="CAUSAL_LM", num_virtual_tokens=2))))
    assert_alike(peft.PeftModel.from_pretrained(named_base(), "out"), model)


def test_the_active_adapter_is_the_one_that_loads():
    (model := peft.get_peft_model(named_base(), lora(), "one")).add_adapter("two", lora(r=1))
    model.set_adapter("two")
    assert "one/adapter_config.json" in exported(trained(model), settings=lora(r=7))
    assert_alike(AutoModelForCausalLM.from_pretrained("out"), model)


@pytest.mark.parametrize("way", ["injected", "merged"])
def test_an_adapter_without_pefts_wrapper(way):
    if way == "injected":
        (model := named_base()).add_adapter(lora())
    else:
        model = trained(peft.get_peft_model(named_base(), lora())).merge_and_unload()
    exported(trained(model))
    assert_alike(AutoModelForCausalLM.from_pretrained("out"), model)


def test_an_adapter_on_a_model_of_ones_own():
    def base():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 3), nn.Linear(3, 2))

    settings = peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["1"], use_dora=True)
    exported(model := trained(peft.get_peft_model(base(), settings)))
    assert peft.PeftModel.from_pretrained(base(), "out")(TOKENS.float()).equal(model(TOKENS.float()))
    assert same_weights(safetensors.torch.load_file("out/model.safetensors"), model.state_dict())


def test_a_peft_model_that_was_stored_without_its_settings_is_refused():
    model = peft.get_peft_model(gpt(), lora())
    files = Files.of({"config.json": json.dumps({"architectures": ["PeftModelForCausalLM"]}).encode()})
    with keepbest.open_run("toy/first") as run:
        run.save_items(1, {"model": Detached("module", model.state_dict()), "model-files": files})
    outcome = cli("export", "toy@latest", "out")
    assert outcome.status == 2 and "load_checkpoint" in outcome.err and not Path("out").exists()


def test_models_inside_a_wrapper_get_folders_of_their_own():
    wrapper = nn.ModuleDict({"plain": gpt(), "tuned": trained(peft.get_peft_model(named_base(), lora()))})
    exported(wrapper)
    wrapper.load_state_dict(safetensors.torch.load_file("out/model.safetensors"))
    for name, model in wrapper.items():
        assert_alike(AutoModelForCausalLM.from_pretrained(f"out/{name}"), model)


def test_a_config_is_stored_as_it_is_at_each_save():
    with keepbest.open_run("toy/first") as run:
        run.save(1, model=(model := gpt()))
        model.resize_token_embeddings(40)
        run.save(2, model=model)
    for step, size in [(1, 30), (2, 40)]:
        cli("export", f"toy/first@step={step}", f"out{step}")
        assert AutoModelForCausalLM.from_pretrained(f"out{step}").config.vocab_size == size


@pytest.mark.parametrize(
    ("path", "layer"),
    [
        ("transformer.ln_f", lambda: nn.Sequential(nn.LayerNorm(8))),
        ("transformer.h.0.mlp.act", nn.Tanh),
        ("x", nn.PReLU),
    ],
)
def test_a_model_that_its_config_no_longer_describes_is_exported_without_it(path, layer):
    (model := gpt()).set_submodule(path, layer())
    with keepbest.open_run("toy/first") as run:
        run.save(1, model=model)
    assert f"any more, in {path}" in " ".join(cli("export", "toy@latest", "out").err.split())
    model.load_state_dict(safetensors.torch.load_file("out/model.safetensors"))
    with pytest.raises((ValueError, OSError)):
        AutoModelForCausalLM.from_pretrained("out")


@pytest.mark.parametrize("is_tied", [True, False])
def test_tied_weights_are_written_once_and_untied_ones_stay_apart(is_tied):
    model = gpt()
    if not is_tied:
        model.lm_head.weight = nn.Parameter(torch.randn(30, 8))
    assert exported(model) == ["config.json", "generation_config.json", "model.safetensors"]
    assert ("lm_head.weight" in safetensors.torch.load_file("out/model.safetensors")) != is_tied
    assert_alike(AutoModelForCausalLM.from_pretrained("out"), model)


@pytest.mark.parametrize("way", ["imported", "saved"])
def test_a_model_whose_files_have_other_keys(way):
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(num_key_value_heads=1, **SIZES))
    if way == "imported":
        model.save_pretrained("source")
        assert imported("source").items == ("model",)
        cli("export", "toy@latest", "out")
    else:
        exported(model)
    assert_alike(AutoModelForCausalLM.from_pretrained("out"), model)


def edit_config(**changes):
    file = Path("source/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_weights_that_the_architecture_does_not_use_are_kept_unrounded():
    model = transformers.BertForPreTraining(transformers.BertConfig(**SIZES))
    model.bert.encoder.bfloat16()
    model.save_pretrained("source", max_shard_size="2KB")
    edit_config(architectures=["BertForMaskedLM"], dtype="float16")
    checkpoint = imported("source")
    keepbest.load_checkpoint(checkpoint, model=transformers.BertForMaskedLM(model.config))
    cli("export", checkpoint.uri, "out")
    state = safetensors.torch.load_file("out/model.safetensors")
    untied = {key: tensor for key, tensor in model.state_dict().items() if key not in model.all_tied_weights_keys}
    assert same_weights(state, untied) and all(state[key].dtype == tensor.dtype for key, tensor in untied.items())


def test_further_files_of_a_folder_come_along_or_are_named(said):
    (model := gpt()).save_pretrained("source")
    torch.save(safetensors.torch.load_file("source/model.safetensors"), "source/pytorch_model.bin")
    safetensors.torch.save_file(average := nn.Linear(2, 2).state_dict(), "source/model_ema.safetensors")
    Path("source/2_Dense").mkdir()
    torch.save(head := nn.Linear(2, 2).state_dict(), "source/2_Dense/pytorch_model.bin")
    for name in ("2_Dense/config.json", "model.onnx"):
        Path("source", name).write_text("{}")
    assert "model.onnx" in cli("import", "source", "toy/first").err + said()
    checkpoint = keepbest.resolve("toy@latest")
    assert set(checkpoint.items) == {"model", "model_ema", "2_Dense"}
    for name, state in [("model", model.state_dict()), ("model_ema", average), ("2_Dense", head)]:
        assert same_weights(checkpoint.state_dict(name), state)


@pytest.mark.parametrize("base", [named_base, gpt])
def test_an_adapters_folder_comes_in_and_goes_out_again(base):
    exported(model := trained(peft.get_peft_model(base(), lora())))
    assert cli("import", "out", "toy/second").status == cli("export", "toy/second@latest", "again").status == 0
    assert_alike(AutoModelForCausalLM.from_pretrained("again"), model)


def test_a_final_model_beside_a_trainers_checkpoints():
    options = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    (trainer := frameworks.hugging_face_trainer("source", [], max_steps=8, **options)).train()
    trainer.save_model()
    trainer.save_state()
    assert imported("source").step == 8
    trained(trainer.model).save_pretrained("source")
    assert cli("import", "source", "toy/changed", "--json").json["latest"]["step"] == 9
    for folder in Path("source").glob("checkpoint-*"):
        shutil.rmtree(folder)
    assert cli("import", "source", "toy/alone", "--json").json["latest"]["metrics"] == {}


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for one in inner for tensor in tensors_in(one)]


A, B, C = (nn.Linear(2, 2).state_dict() for _ in range(3))


@pytest.mark.parametrize(
    "contents",
    [
        {**A, "epoch": 3},
        {**A, "ema": B},
        {"model": {**A, "version": 2}, "ema": B},
        {"model": A, "ema": B, "ema_state_dict": C},
        {"teacher": {"model": B}, "model": A},
        {"state_dict": A, "extra": B, "note": "text"},
        {"model": A, "one": {"net": B, "mean": torch.rand(2)}, "mean": torch.rand(2)},
        {"model": A, "optimizer": {"state": {}, "param_groups": [], "master": B}},
        {**A, "_orig_mod.weight": B["weight"]},
    ],
)
def test_no_tensor_of_a_file_is_dropped(contents):
    torch.save(contents, "old.pt")
    checkpoint = imported("old.pt")
    kept = tensors_in([checkpoint.state_dict(name) for name in checkpoint.items])
    assert all(any(tensor.equal(other) for other in kept) for tensor in tensors_in(contents))
    assert checkpoint.state_dict()["weight"].equal(A["weight"])


@pytest.mark.parametrize(
    "options",
    [{}, {"use_dora": True}, {"target_modules": ["c_attn", "lm_head"]}, {"modules_to_save": ["wte"]}],
    ids=["lora", "dora", "on a tied head", "with a trained copy"],
)
def test_a_merged_export_is_the_trained_model_without_peft(options):
    model = trained(peft.get_peft_model(named_base(), lora(**options)))
    exported(model)
    shutil.rmtree("base")
    files = cli("export", "toy@latest", "merged", "--merge", "--json").json["files"]
    assert not any("adapter" in name for name in files)
    assert_alike(model, AutoModelForCausalLM.from_pretrained("merged"))


def test_export_says_which_of_several_modules_it_wrote_and_how_to_get_the_other():
    model, ema = (trained(peft.get_peft_model(named_base(), lora())) for _ in range(2))
    exported(model, ema=ema)
    for folder, words, told in (("a", [], '"ema" is in ema.safetensors'), ("b", ["--merge"], '"ema" is left out')):
        said = " ".join(cli("export", "toy@latest", folder, *words).err.split())
        assert 'model is "model"' in said and told in said and "--item ema" in said
    assert cli("export", "toy@latest", "c", "--merge", "--item", "ema").status == 0
    assert_alike(ema, AutoModelForCausalLM.from_pretrained("c"))


@pytest.mark.parametrize("prompt", [False, True])
def test_what_cannot_be_merged_is_refused_and_leaves_no_folder(prompt):
    tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    exported(peft.get_peft_model(named_base(), tuning) if prompt else gpt())
    outcome = cli("export", "toy@latest", "merged", "--merge")
    assert outcome.status == 2 and "without --merge" in outcome.err and not Path("merged").exists()


@pytest.mark.parametrize(
    ("metric", "value"), [("best_val_loss", 1.5), ("top1", 0.75), ("stats.val.loss", 2), ("lr", 0.5)]
)
def test_any_number_in_a_file_is_the_metric_when_it_is_named(metric, value):
    stats = {"val": {"top1": torch.tensor([0.75]), "loss": 2}, "train": {"loss": 1}}
    file = {"model": nn.Linear(2, 2).state_dict(), "best_val_loss": torch.tensor(1.5), "lr": 0.5, "stats": stats}
    torch.save(file, "ckpt.pt")
    assert (
        "stats.val.loss, stats.train.loss" in cli("import", "ckpt.pt", "a/b", "--metric", "loss", "--mode", "min").err
    )
    assert cli("import", "ckpt.pt", "a/b", "--metric", metric, "--mode", "min", "--json").json["best"]["metrics"] == {
        metric: value
    }
