"""Times a library on one thread, and saves its ids. LIBRARY MODEL DATA STEP OUTPUT

It takes every STEP-th document, and prints the library's version and the seconds by the clock and of CPU time.
"""

import importlib.metadata
import json
import sys
import time

import numpy as np

_BATCH = 500


def encoder(library, model):
    """Each gives NumPy arrays, which is its fastest way."""
    if library == "gigatoken":
        import awkward
        import gigatoken

        tokenizer = gigatoken.Tokenizer.from_sentencepiece(model)
        return lambda texts: awkward.flatten(tokenizer.encode_batch(texts, parallel=False)).to_numpy()
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(model_file=model)
    return lambda texts: np.concatenate(processor.encode(texts, return_type="numpy", num_threads=1))


def main(library, model, data, step, output):
    with open(data, encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in lines if line.strip()][:: int(step)]
    encode = encoder(library, model)
    encode(["Kelpwrack drifts ashore."] * 100)
    wall, cpu = time.perf_counter(), time.process_time()
    ids = [encode(texts[start : start + _BATCH]) for start in range(0, len(texts), _BATCH)]
    seconds = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    np.save(output, np.concatenate(ids))
    print(json.dumps([importlib.metadata.version(library), seconds]))


if __name__ == "__main__":
    main(*sys.argv[1:])
