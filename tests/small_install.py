"""`make test-reading` runs this in the install for reading: python -I small_install.py CACHE DATA TOKENIZER"""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import sentencepiece

import seqio_vocabs as sv

MAX_BYTES = 500_000_000
LENGTH, BATCH_SIZE = 2048, 4


def check_the_install():
    assert Path(sv.__file__).is_relative_to(sys.prefix), f"{sv.__file__} isn't the installed package."
    heavy = [name for name in ("tensorflow", "jax", "jaxlib", "seqio") if importlib.util.find_spec(name)]
    assert not heavy, f"The install for reading holds {heavy}."
    size = sum(path.lstat().st_blocks * 512 for path in Path(sys.prefix).rglob("*"))
    assert size < MAX_BYTES, f"The install for reading takes {size:,} bytes, and the limit is {MAX_BYTES:,}."
    print(f"The install for reading takes {size / 1e6:.0f} MB.")


def check_reading(cache, data, tokenizer):
    """One epoch holds each document once, with sentencepiece's ids."""
    library = sentencepiece.SentencePieceProcessor(model_file=tokenizer)
    texts = [json.loads(line)["text"] for line in Path(data).read_text(encoding="utf-8").splitlines()]
    found = []
    for batch in sv.open_dataset(cache, {"targets": LENGTH}, batch_size=BATCH_SIZE, num_epochs=1).batches():
        assert batch["decoder_target_tokens"].shape == (BATCH_SIZE, LENGTH)
        columns = (batch[f"decoder_{name}"] for name in ("input_tokens", "target_tokens", "segment_ids"))
        for inputs, targets, segments in zip(*columns, strict=True):
            for segment in np.unique(segments[segments > 0]):
                # This tokenizer has no BOS, so a document's first token is only an input.
                found.append([inputs[segments == segment][0], *targets[segments == segment]])
    assert sorted(found) == sorted(library.encode(texts, add_eos=True))
    print(f"It read the {len(found)} documents of the cache.")


def check_reading_a_chat_cache():
    stored = Path(__file__).with_name("stored") / "caches"
    tokenizer = sv.Tokenizer.load(stored / "tokenizer.model", extra_ids=20, extra_tokens=["<|im_start|>", "<|im_end|>"])
    rows = sv.open_dataset(stored / "v2" / "chat", {"targets": 128}, tokenizer=tokenizer, batch_size=BATCH_SIZE)
    assert next(rows.batches())["decoder_loss_weights"].any()


if __name__ == "__main__":
    check_reading(*sys.argv[1:])
    check_reading_a_chat_cache()
    check_the_install()  # Last, so that the size includes the compiled kernels.
