"""Reads SentencePiece's compiled normalization rules: a Darts double array, and the texts that it points to."""

import numpy as np


def unpack(data: bytes) -> tuple[np.ndarray, np.ndarray, bytes]:
    """The array's units, where each one's children begin, and the texts. Raises ValueError if it points outside."""
    size = int.from_bytes(data[:4], "little")
    units = np.frombuffer(data, "<u4", size // 4, 4).astype(np.int64)
    texts = data[4 + size :]
    bases = np.arange(len(units)) ^ (units >> 10) << ((units & 512) >> 6)
    is_node = units < 1 << 31
    if (
        not size
        or size % 1024
        or not is_node[0]
        or bases[is_node].max() >= len(units)
        or not texts.decode().endswith("\0")
    ):
        raise ValueError("its normalization rules are cut off")
    if (units[bases[is_node & (units & 256 > 0)]] & 0x7FFFFFFF).max(initial=0) >= len(texts):
        raise ValueError("its normalization rules point past their end")
    return units, bases, texts


def shortest_rules(data: bytes, max_bytes: int) -> dict[str, str]:
    """The rules of up to `max_bytes` that begin with no other rule. Walks the array breadth first."""
    units, all_bases, texts = unpack(data)
    labels = np.arange(1, 256)
    rules = {}
    keys, bases = [b""], all_bases[:1]
    for _ in range(max_bytes):
        children = bases[:, None] ^ labels
        parents, columns = np.nonzero(units[children] & 0x800000FF == labels)
        nodes = children[parents, columns]
        keys = [keys[parent] + bytes([label]) for parent, label in zip(parents, labels[columns], strict=True)]
        bases = all_bases[nodes]
        is_leaf = units[nodes] >> 8 & 1 == 1
        for index in np.flatnonzero(is_leaf):
            start = units[bases[index]] & 0x7FFFFFFF
            rules[keys[index].decode()] = texts[start : texts.index(0, start)].decode()
        keys, bases = [key for key, leaf in zip(keys, is_leaf, strict=True) if not leaf], bases[~is_leaf]
    return rules
