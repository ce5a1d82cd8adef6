"""TRL's trainers and transformers' pipelines on tiny random models, unpadded against stock."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import njt
from njt.hf import explanation
from tests.support.tiny_transformers import pair

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["<pad>", "<bos>", "<eos>", *(f"w{n}" for n in range(37))]
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.1}  # TRL then asks for the logits
MODELS = {
    "Llama": {},
    "Mixtral": EXPERTS,
    "Qwen3Moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 8, "num_key_value_heads": 2},
}


def new_tokenizer():
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<bos>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def texts(*lengths):
    return [" ".join(WORDS[3 + (7 * n + 5 * at) % 37] for at in range(n)) + " " for n in lengths]


def new_model(name):
    return njt.hf.restore(pair(f"{name}ForCausalLM", eos_token_id=2, **MODELS[name])[1])


def sft(model, settings, **options):
    data = {"prompt": texts(2, 7, 3, 1), "completion": texts(5, 1, 9, 3)}
    data = datasets.Dataset.from_dict(data)
    config = trl.SFTConfig(**settings)
    return trl.SFTTrainer(
        model, config, train_dataset=data, processing_class=new_tokenizer(), **options
    )


def dpo(model, settings):
    data = {"prompt": texts(2, 7, 3, 1), "chosen": texts(5, 1, 9, 3), "rejected": texts(1, 4, 2, 6)}
    data = datasets.Dataset.from_dict(data)
    config, reference = trl.DPOConfig(**settings), copy.deepcopy(model)
    return trl.DPOTrainer(
        model, reference, config, train_dataset=data, processing_class=new_tokenizer()
    )


def reward(completion_ids, **_):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def grpo(model, settings):
    data = datasets.Dataset.from_dict({"prompt": texts(2, 7, 3, 1)})
    config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=4, beta=0.1)
    return trl.GRPOTrainer(
        model, reward, config, train_dataset=data, processing_class=new_tokenizer()
    )


def new_trainer(make, model, folder, **options):
    model.save_pretrained(folder)  # GRPO loads its reference model from there
    model.config.name_or_path = str(folder)
    settings = {"output_dir": str(folder), "use_cpu": True, "bf16": False, "report_to": "none"}
    settings |= {"max_steps": 2, "per_device_train_batch_size": 4, "logging_steps": 1}
    settings |= {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "disable_tqdm": True}
    torch.manual_seed(0)
    return make(model, settings, **options)


def trained(trainer):
    """The figures of each step, and the weights. Plain SGD keeps those linear in the gradients."""
    assert trainer.args.gradient_checkpointing
    trainer.train()
    steps = [step for step in trainer.state.log_history if "loss" in step]
    assert len(steps) == 2 and all(step["grad_norm"] > 0 for step in steps)
    names = "loss", "grad_norm", "aux_loss", "kl", "entropy", "reward"
    figures = [{name: step[name] for name in names if name in step} for step in steps]
    return figures, trainer.model.state_dict()


def is_unpadded(model):
    return type(model) is not getattr(transformers, type(model).__name__)


@pytest.mark.parametrize("after", [False, True], ids=["unpad(model)", "unpad(trainer)"])
@pytest.mark.parametrize("make", [sft, dpo, grpo])
@pytest.mark.parametrize("name", MODELS)
def test_training_is_that_of_the_stock_model(name, make, after, tmp_path):
    expected = trained(new_trainer(make, new_model(name), tmp_path))
    model = new_model(name)
    trainer = new_trainer(make, model if after else njt.hf.unpad(model), tmp_path)
    reference = getattr(trainer, "ref_model", None)
    if after:
        assert njt.hf.unpad(trainer) is trainer
        assert make is sft or is_unpadded(reference)
    with njt.strict():
        assert_close(trained(trainer), expected, rtol=1e-4, atol=1e-5)
    assert name == "Llama" or expected[0][0]["aux_loss"] > 0

    njt.hf.restore(trainer)
    assert not is_unpadded(model) and (reference is None or not is_unpadded(reference))
    batch = new_tokenizer()(texts(5, 2), padding=True, return_tensors="pt")
    assert model(**batch).logits[1, -1].any()  # the padding is computed again


def test_lora(tmp_path):
    peft = pytest.importorskip("peft")
    results = []
    for prepare in (lambda trainer: trainer), njt.hf.unpad:
        lora = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = prepare(new_trainer(sft, new_model("Llama"), tmp_path, peft_config=lora))
        with njt.strict():
            results.append(trained(trainer))
    assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("make", [sft, dpo, grpo])
def test_the_layers_see_no_padding(make, tmp_path):
    trainer = njt.hf.unpad(new_trainer(make, new_model("Llama"), tmp_path))
    seen = explanation.listen_to(trainer.train)  # as `njt.hf.explain` does for one call
    routes = {route for name, route, _ in seen.steps if name == "LlamaModel"}
    assert "packed" in routes and "padded" not in routes and seen.tokens < seen.slots

    batch = new_tokenizer()(texts(5, 2), padding=True, return_tensors="pt")
    seen = njt.hf.explain(trainer.model, **batch, fused_lm_head=True, labels=batch["input_ids"])
    assert (seen.route, seen.slots, seen.tokens) == ("packed", 10, 7)


@pytest.mark.parametrize("task", ["text-generation", "text-classification", "feature-extraction"])
def test_a_pipeline(task):
    name, options = {
        "text-generation": ("LlamaForCausalLM", {"max_new_tokens": 3, "do_sample": False}),
        "text-classification": ("BertForSequenceClassification", {}),
        "feature-extraction": ("BertModel", {}),
    }[task]
    tokenizer = new_tokenizer()
    tokenizer.padding_side = "left" if task == "text-generation" else "right"
    pipeline = transformers.pipeline(task, pair(name)[0], tokenizer=tokenizer, device="cpu")
    expected = pipeline(texts(5, 2, 7), batch_size=3, **options)
    with njt.strict():
        got = njt.hf.unpad(pipeline)(texts(5, 2, 7), batch_size=3, **options)
    assert is_unpadded(pipeline.model) and not is_unpadded(njt.hf.restore(pipeline).model)
    if task == "feature-extraction":
        got, expected = ([x[0][:n] for x, n in zip(y, (5, 2, 7))] for y in (got, expected))
        assert_close(got, expected, rtol=1e-4, atol=1e-4)
    else:
        assert got == [x if "score" not in x else pytest.approx(x, abs=1e-4) for x in expected]
