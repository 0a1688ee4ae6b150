"""The least that a job can do: parse JSON Lines, call tokenizers 1.0, and write the ids. TOKENIZER DATA OUTPUT"""

import sys

import numpy as np
import orjson
import tokenizers

tokenizers.set_max_threads(1)  # More threads take more CPU time.
tokenizer = tokenizers.Tokenizer.from_file(sys.argv[1]).compile()
with open(sys.argv[2], "rb") as lines, open(sys.argv[3], "wb") as output:
    while batch := lines.readlines(1 << 19):
        rows = tokenizer.encode_batch([orjson.loads(line)["text"] for line in batch], add_special_tokens=False)
        ids = [np.from_dlpack(row.ids_dlpack) for row in rows if len(row)]
        output.write(np.concatenate(ids, dtype=np.uint16, casting="unsafe"))
