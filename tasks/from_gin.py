"""Registers the Task of the Gin files in SEQIO_VOCABS_GIN_FILES (a comma list), for tools that only import modules.

SEQIO_VOCABS_GIN_FILES=my.gin seqio_cache_tasks --module_import=seqio_vocabs.tasks.from_gin ...
"""

import os

import gin

import seqio_vocabs as sv

if not os.environ.get("SEQIO_VOCABS_GIN_FILES"):
    raise sv.DataError("SEQIO_VOCABS_GIN_FILES isn't set.", "Set it to the Gin file that defines TASK.")

with gin.unlock_config():
    gin.parse_config_files_and_bindings(os.environ["SEQIO_VOCABS_GIN_FILES"].split(","), [], finalize_config=False)
TASK = gin.get_bindings("TASK/gin.macro").get("value")
if TASK is None:
    raise sv.DataError("The Gin files define no TASK.", "Include one of seqio_vocabs/configs/objectives.")
