import random

import pytest
import torch
import transformers
from torch.testing import assert_close

import njt
from tests.support.tiny_transformers import CLOSE, LENGTHS, RowsSeen, padded, pair, random_ids

DECODERS = ["GPT2LMHeadModel", "LlamaForCausalLM", "Gemma2ForCausalLM", "GptOssForCausalLM"]


def with_a_hook(model):
    model.get_input_embeddings().register_forward_hook(lambda *_: None)
    return model


def alone(stock, prompts, **options):
    batches = [torch.as_tensor(prompt)[None] for prompt in prompts]
    return [
        stock.generate(x, attention_mask=torch.ones_like(x), **options)[0].tolist() for x in batches
    ]


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
@pytest.mark.parametrize("has_a_hook", [False, True])
@pytest.mark.parametrize("name", DECODERS)
def test_padded_prompts_give_the_stock_result_and_are_read_once(name, has_a_hook, options):
    (stock, model), inputs = pair(name), padded(random_ids(), "left")
    options = options | {
        "max_new_tokens": 5,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    found = []
    for one in stock, with_a_hook(model) if has_a_hook else model:
        torch.manual_seed(1)
        with RowsSeen(one) as rows, njt.strict():
            result = one.generate(**inputs, **options)
        found.append((result.sequences, result.logits))
    assert_close(*found, **CLOSE)
    assert rows[0] <= sum(LENGTHS) and rows[1:] == [len(result.sequences)] * 4


@pytest.mark.parametrize("name", DECODERS)
def test_the_cache_grows_past_its_first_room(name):
    (stock, model), inputs = pair(name, num_hidden_layers=2), padded(random_ids(), "left")
    assert_close(*(one.generate(**inputs, max_length=90) for one in (model, stock)))


def test_finished_sequences_leave_the_batch():
    (stock, model), ids = pair("LlamaForCausalLM"), random_ids()
    options = {"max_new_tokens": 40, "eos_token_id": list(range(3, 7))}
    new = [len(row) - len(x) for row, x in zip(alone(stock, ids, **options), ids)]
    assert len(set(new)) > 1
    with RowsSeen(model) as rows:
        got = model.generate(**padded(ids, "left"), **options)
    assert_close(got, stock.generate(**padded(ids, "left"), **options))
    assert rows[1:] == [sum(n > step for n in new) for step in range(1, max(new))]


def test_a_window_keeps_only_its_keys():
    model, ids = (
        pair("MistralForCausalLM", sliding_window=4, num_key_value_heads=2)[1],
        random_ids((300, 200)),
    )
    sizes = []

    def measure(input_ids, scores):
        layers = njt.hf.forward.generating.step.decoder.layers
        sizes.append(max(buffers[0].shape[2] for _, buffers in layers))
        return scores

    model.generate(**padded(ids, "left"), max_new_tokens=200, logits_processor=[measure])
    assert max(sizes) <= 2 * (4 + 64)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma2ForCausalLM"])
def test_the_returned_cache_goes_on_in_the_stock_model(name):
    (stock, model), inputs = pair(name), padded(random_ids(), "left")
    first = model.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1)
    kept = {name: first[name] for name in ("cache", "past_key_values") if name in first.keys()}  # noqa: SIM118
    got = stock.generate(first.sequences, attention_mask=mask, max_new_tokens=3, **kept)
    assert_close(got, stock.generate(**inputs, max_new_tokens=6))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma2ForCausalLM"])
def test_a_hook_that_comes_between_two_steps_is_followed(name):
    inputs, results = padded(random_ids(), "left"), []
    for model in pair(name):

        def add_a_hook(input_ids, scores, model=model):
            if input_ids.shape[1] == max(LENGTHS) + 2:
                model.model.norm.register_forward_hook(lambda *call: call[2].flip(-1))
            return scores

        results.append(model.generate(**inputs, max_new_tokens=6, logits_processor=[add_a_hook]))
    assert_close(*results)


def test_an_error_in_a_step_is_raised_and_no_hook_runs_twice():
    model, calls = pair("LlamaForCausalLM")[1], []

    def fail(*_):
        calls.append(None)
        raise RuntimeError("of the user's")

    model.model.norm.register_forward_hook(fail)
    with pytest.raises(RuntimeError, match="of the user's"):
        model.generate(**padded(random_ids(), "left"), max_new_tokens=2)
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 6, "eos_token_id": list(range(3, 12))},
        {"max_new_tokens": 4, "repetition_penalty": 3.0},
        {"max_new_tokens": 3, "num_beams": 2},
        {"max_new_tokens": 3, "no_repeat_ngram_size": 2},
        {"max_length": 11},
        {"max_new_tokens": 3, "stopping_criteria": [transformers.MaxLengthCriteria(6)]},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize(
    "name",
    ["LlamaForCausalLM", "BloomForCausalLM", "T5ForConditionalGeneration", "BartForCausalLM"],
)
def test_jagged_prompts_give_what_each_gives_alone(name, options):
    (stock, model), ids = pair(name), random_ids()
    expected = [stock.generate(prompt[None], **options)[0] for prompt in ids]
    assert_close(list(model.generate(njt.nested_tensor(ids), **options)), expected)


def test_a_prompt_needs_a_token():
    with pytest.raises(RuntimeError, match="sequence 1 has length 0"):
        pair("LlamaForCausalLM")[1].generate(njt.nested_tensor([[3], []]), max_new_tokens=1)


LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN"


def letter_tokenizer():
    import tokenizers

    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(LETTERS)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def random_options(draw):
    choices = {
        "eos_token_id": lambda: draw.sample(range(3, 40), draw.randint(1, 6)),
        "pad_token_id": lambda: draw.randrange(40),
        "stop_strings": lambda: draw.sample(LETTERS, 4),
        "repetition_penalty": lambda: 2.0,
        "min_new_tokens": lambda: 2,
        "no_repeat_ngram_size": lambda: 2,
        "suppress_tokens": lambda: draw.sample(range(40), 5),
        "num_beams": lambda: 2,
    }
    options = {name: make() for name, make in choices.items() if draw.random() < 0.3}
    if "stop_strings" in options:
        options.pop("num_beams", None)
        options["tokenizer"] = letter_tokenizer()
    return options | {"max_new_tokens": draw.choice([1, 4, 12])}


@pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")
@pytest.mark.parametrize("seed", range(40))
def test_random_options_give_what_each_prompt_gives_alone_over_two_turns(seed):
    draw = random.Random(seed)
    stock, model = pair(draw.choice(DECODERS[:3]))
    model = with_a_hook(model) if draw.random() < 0.25 else model
    stem, options = draw.choices(range(3, 40), k=draw.choice([0, 12])), random_options(draw)
    prompts = [
        stem + draw.choices(range(3, 40), k=draw.randint(1, 6)) for _ in range(draw.randint(1, 4))
    ]
    cache = transformers.DynamicCache(config=model.config)
    for _ in range(2):
        got = model.generate(njt.nested_tensor(prompts), past_key_values=cache, **options).tolist()
        assert got == alone(stock, prompts, **options)
        prompts = [row + draw.choices(range(3, 40), k=draw.randint(0, 5)) for row in got]
        cache = transformers.DynamicCache(config=model.config) if "num_beams" in options else cache


@pytest.mark.parametrize("rows", [1, 3])
def test_a_cached_system_prompt_is_not_read_again(rows):
    stock, model = pair("LlamaForCausalLM")
    system = list(range(10, 30))
    prompts = [system + x.tolist() for x in random_ids((3, 1, 5))]
    with torch.no_grad():
        cache = stock(torch.tensor([system] * rows), use_cache=True).past_key_values
    with RowsSeen(model) as seen:
        got = model.generate(njt.nested_tensor(prompts), past_key_values=cache, max_new_tokens=4)
    assert got.tolist() == alone(stock, prompts, max_new_tokens=4)
    assert seen[0] == 3 * 5


@pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")
def test_prompts_that_run_one_by_one_keep_their_own_constraint_and_refuse_a_streamer():
    model, prompts = pair("LlamaForCausalLM")[1], njt.nested_tensor(random_ids())
    options = {"max_new_tokens": 1, "prefix_allowed_tokens_fn": lambda row, _: [20 + row]}
    assert model.generate(prompts, **options)[:, -1].tolist() == [20, 21, 22, 23]
    with pytest.raises(NotImplementedError, match="a streamer"):
        model.generate(prompts, **options, streamer=object())


@pytest.mark.parametrize("has_a_hook", [False, True])
def test_a_finished_row_stays_within_the_table_of_positions(has_a_hook):
    stock, model = pair("GPT2LMHeadModel", max_position_embeddings=32)
    prompts = [list(range(4, 32)), [20, 21]]
    options = {
        "max_new_tokens": 10,
        "eos_token_id": alone(stock, prompts[:1], max_new_tokens=1)[0][-1],
    }
    model = with_a_hook(model) if has_a_hook else model
    got = model.generate(njt.nested_tensor(prompts), **options).tolist()
    assert got == alone(stock, prompts, **options) and len(got[1]) > 7


def test_code_that_looks_at_the_cache_finds_it_filled():
    inputs, results = padded(random_ids(), "left"), []
    for model in pair("LlamaForCausalLM"):
        cache, lengths = transformers.DynamicCache(config=model.config), []

        def from_the_third_step(input_ids, scores, cache=cache, lengths=lengths):
            if input_ids.shape[1] > max(LENGTHS) + 1:
                lengths.append(cache.get_seq_length())
            return scores

        options = {"max_new_tokens": 5, "logits_processor": [from_the_third_step]}
        results.append(
            (model.generate(**inputs, past_key_values=cache, **options).tolist(), lengths)
        )
    assert results[0] == results[1]


def test_a_hook_may_change_the_mask_of_a_step():
    def hide(_, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[:, max(LENGTHS) - 1] = mask.shape[1] < max(LENGTHS) + 2
        return args, kwargs | {"attention_mask": mask}

    inputs, models = padded(random_ids(), "left"), pair("LlamaForCausalLM")
    for model in models:
        model.register_forward_pre_hook(hide, with_kwargs=True)
    assert_close(*(model.generate(**inputs, max_new_tokens=6) for model in models))


def filled_with_positions(model, inputs):
    positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return model(**inputs, position_ids=positions, use_cache=True).past_key_values


def filled_and_reordered(model, inputs):
    cache = model(**{name: x.flip(0) for name, x in inputs.items()}, use_cache=True).past_key_values
    cache.batch_select_indices(torch.arange(len(LENGTHS)).flip(0))
    return cache


def filled_by_generate(model, inputs):
    cache = transformers.DynamicCache()  # whose layers keep all keys, even beyond a window
    model.generate(**inputs, past_key_values=cache, max_new_tokens=5, eos_token_id=[*range(3, 20)])
    return cache


@pytest.mark.parametrize("fill", [filled_with_positions, filled_and_reordered, filled_by_generate])
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Gemma2ForCausalLM"])
def test_jagged_prompts_take_only_what_is_theirs_from_a_cache(name, fill):
    (stock, model), ids = pair(name), random_ids()
    with torch.no_grad():
        cache = fill(model, padded(ids, "left"))
    prompts = [torch.cat(parts) for parts in zip(ids, random_ids((3, 6, 1, 2)))]
    got = model.generate(njt.nested_tensor(prompts), past_key_values=cache, max_new_tokens=4)
    assert got.tolist() == alone(stock, prompts, max_new_tokens=4)


def test_a_second_turn_reads_only_its_new_tokens():
    model, cache = pair("LlamaForCausalLM")[1], transformers.DynamicCache()
    first = model.generate(njt.nested_tensor(random_ids()), past_key_values=cache, max_new_tokens=3)
    with RowsSeen(model) as rows:
        model.generate(torch.cat([first, first[:, :2]], 1), past_key_values=cache, max_new_tokens=1)
    assert rows == [3 * len(LENGTHS)]


@pytest.mark.filterwarnings("ignore::njt.PerformanceWarning")
def test_a_stop_string_does_not_match_the_padding():
    stock, model = pair("LlamaForCausalLM")
    prompts = [[5], [6, 7, 8, 9]]
    new = alone(stock, prompts[:1], max_new_tokens=1)[0][-1]
    options = {"stop_strings": [LETTERS[5] * 2 + LETTERS[new]], "tokenizer": letter_tokenizer()}
    got = model.generate(njt.nested_tensor(prompts), max_new_tokens=4, **options)
    assert got.tolist() == alone(stock, prompts, max_new_tokens=4, **options)
