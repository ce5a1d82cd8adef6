import re
import runpy
import wave
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCTC

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_sentence_embeddings_find_the_answers(pretrained, capsys):
    example = runpy.run_path(str(EXAMPLES / "sentence_embeddings.py"))
    pretrained(AutoModel.from_pretrained, example["NAME"])
    example["main"]()
    printed = capsys.readouterr().out
    assert "bread? -> Mix flour" in printed and "largest? -> Jupiter" in printed


def test_speech_gives_each_clip_its_own_transcript(pretrained, capsys, tmp_path):
    example = runpy.run_path(str(EXAMPLES / "speech.py"))
    stock = pretrained(AutoModelForCTC.from_pretrained, example["NAME"])
    paths = [tmp_path / "short.wav", tmp_path / "long.wav"]
    for path, seconds in zip(paths, (0.3, 0.7)):
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, example["RATE"], 0, "NONE", ""))
            file.writeframes((example["hum"](seconds) * 8000).short().numpy().tobytes())
    logits = example["main"](list(map(str, paths)))
    assert "short.wav" in capsys.readouterr().out
    clip = example["read"](str(paths[0]))
    with torch.no_grad():
        alone = stock(((clip - clip.mean()) / clip.std(correction=0))[None]).logits[0]
    assert_close(logits[0, : len(alone)], alone, rtol=1e-3, atol=1e-2)


def test_images_find_their_other_view(pretrained, capsys):
    example = runpy.run_path(str(EXAMPLES / "image_search.py"))
    pretrained(AutoModel.from_pretrained, example["NAME"])
    example["main"]()
    pairs = re.findall(r"(\w+) \(.*?\) -> (\w+)", capsys.readouterr().out)
    assert len(pairs) == 3 and all(query == found for query, found in pairs)


def test_the_language_model_learns_from_every_token_on_two_ranks(torchrun):
    printed = torchrun(EXAMPLES / "distributed_lm.py", "--epochs=2", "--paragraphs=200")
    first, last = re.findall(r"loss (\S+) over (\d+) tokens", printed)
    paragraphs = "\n\n".join(topics.values()).split("\n\n")[:200]
    assert int(first[1]) == int(last[1]) == sum(len(p.encode()[1:256]) for p in paragraphs)
    assert float(last[0]) < 0.9 * float(first[0])


def test_the_recommender_learns_the_genres(capsys):
    runpy.run_path(str(EXAMPLES / "recommender.py"), run_name="__main__")
    assert float(re.search(r"at 10: ([\d.]+)", capsys.readouterr().out)[1]) > 0.6
