import re
import runpy
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoModel

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_sentence_embeddings_find_the_answers(pretrained, capsys):
    example = runpy.run_path(str(EXAMPLES / "sentence_embeddings.py"))
    pretrained(AutoModel.from_pretrained, example["NAME"])
    example["main"]()
    printed = capsys.readouterr().out
    assert "bread? -> Mix flour" in printed and "largest? -> Jupiter" in printed


def test_the_language_model_learns_from_every_token_on_two_ranks(torchrun):
    printed = torchrun(EXAMPLES / "distributed_lm.py", "--epochs=2", "--paragraphs=200")
    first, last = re.findall(r"loss (\S+) over (\d+) tokens", printed)
    paragraphs = "\n\n".join(topics.values()).split("\n\n")[:200]
    assert int(first[1]) == int(last[1]) == sum(len(p.encode()[1:256]) for p in paragraphs)
    assert float(last[0]) < 0.9 * float(first[0])


def test_the_recommender_learns_the_genres(capsys):
    runpy.run_path(str(EXAMPLES / "recommender.py"), run_name="__main__")
    assert float(re.search(r"at 10: ([\d.]+)", capsys.readouterr().out)[1]) > 0.6
