"""Adapters on a base that bitsandbytes has quantized, and other modules that save entries which they do not load."""

import pytest
import torch
from torch import nn

import keepbest
from keepbest.errors import InputError
from tests.support.commands import cli
from tests.support.projects import same_weights
from tests.support.stores import save_items

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = """
    def setup_training(self, run):
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], self.params.lr)
    def train_step(self, batch):
        self.optimizer.zero_grad(); self.eval_step(batch)["loss"].mean().backward(); self.optimizer.step()
    def eval_step(self, batch):
        return {"loss": nn.functional.cross_entropy(self.logits(batch["x"]), batch["y"], reduction="none")}
"""
OWN_MODEL = """
    def setup(self, run):
        import peft
        from tests.training.test_quantized import quantized
        base = quantized({kind!r}, int(os.environ.get("BASE", 0)))
        base.is_loaded_in_4bit, base.is_loaded_in_8bit = {kind!r} != "8 bits", {kind!r} == "8 bits"
        self.model = run.prepare(peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0", "2"])))
    def logits(self, x): return self.model(x.repeat(1, 8))[:, :3]
"""
PRETRAINED = """
    def setup(self, run):
        import peft, transformers
        bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
        base = transformers.AutoModelForCausalLM.from_pretrained({folder!r}, quantization_config=bits, device_map="cpu")
        base = peft.prepare_model_for_kbit_training(base)
        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1, target_modules="all-linear")
        for layer in base.modules(): vars(layer).update(support_avx512bf16_for_cpu=False)
        self.model = run.prepare(peft.get_peft_model(base, settings))
    def logits(self, x): return self.model(input_ids=x.argsort(1), use_cache=False).logits[:, -1, :3]
"""
KINDS = ["4 bits", "4 bits twice", "8 bits"]


def quantized(kind, seed, shape=(64, 64), **options):
    import bitsandbytes as bnb

    def layer(*sizes):
        if kind == "8 bits":
            return bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False)
        made = bnb.nn.Linear4bit(*sizes, False, compress_statistics="twice" in kind, quant_type="nf4", **options)
        made.support_avx512bf16_for_cpu = False  # Where it can, it rounds its scales in order to score.
        return made

    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return nn.Sequential(layer(*shape), nn.Tanh(), layer(*reversed(shape))).requires_grad_(False).to("cpu")


def resumed_and_evaluated(project, said, **given):
    given |= {"epochs": None}
    project.train(run="unbroken", steps=8, **given)
    project.train(steps=4, **given)
    halfway = project.weights()
    latest = project.train(steps=8, **given).latest

    assert same_weights(project.weights(), project.weights("unbroken")) and not same_weights(project.weights(), halfway)
    assert project.evaluate(latest.uri, split="val").record.metrics == pytest.approx(latest.saved.metrics, rel=1e-5)
    assert "cannot be saved" not in said()
    return latest


@pytest.mark.parametrize(
    ("kind", "workers"),
    [
        ("4 bits twice", 1),
        ("8 bits", 1),
        *(pytest.param(kind, 2, marks=pytest.mark.slow) for kind in ("4 bits", "8 bits")),
    ],
)
def test_adapters_resume_exactly_and_evaluate_with_the_stored_base(project, said, monkeypatch, kind, workers):
    latest = resumed_and_evaluated(
        project, said, recipe=project.add(STEPS + OWN_MODEL.format(kind=kind)), workers=workers
    )

    assert any(name.endswith(("absmax", "SCB")) for name in project.weights())
    monkeypatch.setenv("BASE", "1")
    assert project.evaluate(latest.uri, split="val").record.metrics == pytest.approx(latest.saved.metrics, rel=1e-5)


@pytest.mark.slow
def test_a_model_that_transformers_quantizes_is_resumed_evaluated_averaged_and_exported(project, said, tmp_path):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(tmp_path / "base")
    recipe = project.add(STEPS + PRETRAINED.format(folder=str(tmp_path / "base")))
    latest = resumed_and_evaluated(project, said, recipe=recipe)
    stored = project.weights()
    assert any(name.endswith("nested_absmax") for name in stored)

    project.train(run="other", recipe=recipe, epochs=None, steps=8, params__lr=0.01)
    project.average(latest.uri, "toy/other@latest")
    soup, other = project.weights("soup"), project.weights("other")
    for name, tensor in stored.items():
        assert torch.equal(soup[name], (tensor + other[name]) / 2 if "lora_" in name else tensor)

    assert "quantized" in cli("export", latest.uri, tmp_path / "merged", "--merge").err
    assert cli("export", latest.uri, tmp_path / "out").status == 0
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "base", quantization_config=bits, device_map="cpu"
    )
    assert same_weights(peft.PeftModel.from_pretrained(base, tmp_path / "out").state_dict(), stored)


def test_weights_that_are_packed_into_floats_are_no_divergence_and_are_not_averaged(project, monkeypatch):
    source = OWN_MODEL.format(kind="4 bits").replace("0)))", "0)), quant_storage=torch.bfloat16)")
    given = {"recipe": project.add(STEPS + source), "epochs": None, "steps": 2}
    project.train(**given)
    project.train(run="same", params__lr=0.01, **given)
    project.average("toy/first@latest", "toy/same@latest")
    packed, kept = (project.weights(run)["base_model.model.0.base_layer.weight"] for run in ("first", "soup"))
    assert packed.isnan().any() and torch.equal(packed.view(torch.uint8), kept.view(torch.uint8))

    monkeypatch.setenv("BASE", "1")
    project.train(run="other", **given)
    with pytest.raises(InputError, match="is quantized, and differs between"):
        project.average("toy/first@latest", "toy/other@latest", out="toy/mixed")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_used", [False, True])
def test_another_base_takes_the_stored_weights_with_their_scales(tmp_path, kind, is_used):
    saved, live, x = quantized(kind, 0), quantized(kind, 1), torch.linspace(-1, 1, 128).view(2, 64)
    uri = save_items(tmp_path, model=saved)
    if is_used:
        assert not torch.equal(live(x), saved(x))
    keepbest.load_checkpoint(uri, model=live)

    assert torch.equal(live(x), saved(x)) and same_weights(live.state_dict(), saved.state_dict())


@pytest.mark.parametrize(
    ("stored", "live", "cause"),
    [
        ({"kind": "4 bits twice"}, {"kind": "4 bits"}, "no place for 0.weight.nested_absmax"),
        ({"kind": "4 bits"}, {"kind": "8 bits"}, "lacks 0.bias, 0.SCB"),
        ({"kind": "4 bits", "shape": (64, 128)}, {"kind": "4 bits", "shape": (128, 64)}, r"matrix of \[128, 64\]"),
        (
            {"kind": "4 bits", "quant_storage": torch.uint8},
            {"kind": "4 bits", "quant_storage": torch.int8},
            "cannot be converted: 0.weight",
        ),
    ],
)
def test_a_base_that_is_quantized_in_another_way_is_refused(tmp_path, stored, live, cause):
    uri = save_items(tmp_path, model=quantized(seed=0, **stored))
    with pytest.raises(InputError, match=cause):
        keepbest.load_checkpoint(uri, model=quantized(seed=0, **live))


class Scaled(nn.Linear):
    """It saves a tensor of its own and a number, and loads neither."""

    def __init__(self, scale, shift):
        super().__init__(2, 2)
        self.scale, self.shift = torch.tensor(scale), shift

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({f"{prefix}scale": self.scale, f"{prefix}shift": torch.tensor(self.shift)})


def test_entries_that_a_module_saves_and_does_not_load_are_filled_in_place_or_must_be_the_same(tmp_path):
    uri = save_items(tmp_path, model=(saved := Scaled(2.0, 1)))
    keepbest.load_checkpoint(uri, model=(live := Scaled(3.0, 1)))
    assert same_weights(live.state_dict(), saved.state_dict())

    with pytest.raises(InputError, match="other values for shift than this Scaled, which saves them and does not load"):
        keepbest.load_checkpoint(uri, model=Scaled(2.0, 5))
