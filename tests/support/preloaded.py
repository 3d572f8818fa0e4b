"""For a fork server: what each child would otherwise import, or go through when it collects garbage."""

import gc

import matplotlib.figure  # noqa: F401
import transformers.models.gpt2.modeling_gpt2  # noqa: F401

gc.collect()
gc.freeze()
