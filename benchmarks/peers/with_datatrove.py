"""datatrove's tokenizing step, with a process for each file in a folder, and no shuffle. TOKENIZER FOLDER OUTPUT"""

import os
import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    tokenizer, folder, output = sys.argv[1:]
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    step = DocumentTokenizer(output, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    # The processes that it starts by default aren't its own children, so their CPU time wouldn't be counted.
    options = {"tasks": len(os.listdir(folder)), "logging_dir": f"{output}/logs", "start_method": "fork"}
    LocalPipelineExecutor([JsonlReader(folder), step], **options).run()
