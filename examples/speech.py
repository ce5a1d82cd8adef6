"""Speech to text on a batch of clips, each of which gets the transcript that it would get alone.

python examples/speech.py first.wav second.wav  # mono, 16 bits, 16 kHz

Without files it uses two tones, which have no words but show what padding does to the logits.
"""

import sys
import wave

import torch
from transformers import AutoModelForCTC, AutoProcessor

import njt

NAME = "facebook/wav2vec2-base-960h"
RATE = 16_000


def read(path):
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, RATE):
            raise SystemExit(f"{path} must be mono, with 16 bits at {RATE} Hz")
        samples = bytearray(file.readframes(file.getnframes()))
    return torch.frombuffer(samples, dtype=torch.int16) / 2**15


def hum(seconds):
    time = torch.arange(int(seconds * RATE)) / RATE
    return torch.sin(2 * torch.pi * (120 + 40 * time) * time) * torch.sin(9 * time)


@torch.no_grad()
def main(paths):
    processor, model = AutoProcessor.from_pretrained(NAME), AutoModelForCTC.from_pretrained(NAME)
    clips = {path: read(path) for path in paths} or {f"{n} s of a tone": hum(n) for n in (1, 3)}
    inputs = processor(
        [clip.numpy() for clip in clips.values()],
        sampling_rate=RATE,
        padding=True,
        return_attention_mask=True,  # this checkpoint's processor leaves it out by default
        return_tensors="pt",
    )
    with_padding = model(**inputs).logits

    logits = njt.hf.unpad(model)(**inputs).logits  # the same shape, with zeros at the padding

    texts = processor.batch_decode(logits.argmax(-1))
    for name, text, own, padded in zip(clips, texts, logits, with_padding):
        error = (padded - own)[own.any(-1)].norm() / own.norm()
        print(f"{name}: {text!r}. Padding would change its logits by {error:.0%}")
    return logits


if __name__ == "__main__":
    main(sys.argv[1:])
