"""Semantic search with a pretrained model, with no padding and no masks.

python examples/sentence_embeddings.py
"""

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import njt

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ["How do I bake bread?", "Which planet is the largest?"]
PASSAGES = [
    "Jupiter is more than twice as massive as all the other planets together.",
    "The train leaves at noon.",
    "Mix flour, water, salt and yeast, let the dough rise overnight, and put it in a hot oven.",
]


@torch.no_grad()
def embed(model, tokenizer, texts):
    ids = njt.nested_tensor(tokenizer(texts, truncation=True)["input_ids"])  # (B, j)
    hidden = model(ids).last_hidden_state  # (B, j, 384)
    return F.normalize(hidden.mean(1))  # each mean is over that text's own tokens


def main():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = njt.hf.unpad(AutoModel.from_pretrained(NAME))
    similarity = embed(model, tokenizer, QUESTIONS) @ embed(model, tokenizer, PASSAGES).T
    for question, best in zip(QUESTIONS, similarity.argmax(1)):
        print(f"{question} -> {PASSAGES[best]}")


if __name__ == "__main__":
    main()
