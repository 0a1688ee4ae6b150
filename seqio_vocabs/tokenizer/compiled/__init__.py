"""The compiled engine: SentencePiece's Unigram and BPE models, with the ids of sentencepiece 0.2.1.

A batch goes through normalizer.py, words.py, and then unigram.py or bpe.py. From the normalizer on, the space mark is
the one byte of a space. Only engine.py and model.py can be imported without Numba.
"""
